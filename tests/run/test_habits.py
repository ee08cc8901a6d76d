"""Things that training loops do beside training, none of which may cost precision or updates."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    Calls,
    assert_learns_like_fp32,
    assert_same,
    dot,
    loss_of,
    mlp,
    prepare,
    relative_error,
    tolerance,
    train,
    train_plain,
    with_sgd,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import halfstep


def test_trying_other_weights_and_loading_the_old_ones_back_keeps_the_masters(stored):
    model = mlp()
    run = with_sgd(model, stored)
    train(run, model, range(2))
    masters, backup = run.export(), copy.deepcopy(model.state_dict())
    model.load_state_dict(mlp(1).state_dict())
    model.load_state_dict(backup)
    assert_same(run.export(), masters)


def test_rewinding_to_16_bit_weights_leaves_no_later_bits(stored):
    model = dot()
    run = with_sgd(model, stored, lr=1e-5)
    backup = copy.deepcopy(model.state_dict())
    run.backward(model(torch.ones(1)))
    run.step()
    model.load_state_dict(backup)
    assert run.export()["w"] == 1


@pytest.mark.parametrize("cast", [nn.Module.float, nn.Module.double])
def test_casting_a_prepared_model_starts_from_the_masters(stored, cast):
    model = mlp()
    run = with_sgd(model, stored)
    dtype, masters = model[0].weight.dtype, run.export()
    assert torch.equal(cast(model)[0].weight.float(), masters["0.weight"])
    model.to(dtype)
    assert_same(run.export(), masters)
    assert train(run, model, [0])[0].applied


@pytest.mark.parametrize(
    "window",
    [
        lambda x: F.pad(x, (300,) * 4, mode="replicate"),
        lambda x: F.max_pool2d(x, 23, 1, 11),
        lambda x: F.max_pool2d(x, (23, 23), (1, 1), 11, return_indices=True)[0],
        lambda x: F.max_pool3d(x[None], (1, 23, 23), 1, (0, 11, 11)),
        lambda x: F.unfold(x, 23, padding=22),
        lambda x: F.avg_pool2d(F.pad(x, (40,) * 4), 41, 1),
        lambda x: F.avg_pool1d(F.pad(x[0], (800, 800)), kernel_size=801, stride=[1]),
        lambda x: F.adaptive_avg_pool2d(x, (None, 24 * 700)),
        lambda x: F.avg_pool2d(input=F.pad(x, (40,) * 4), kernel_size=41, stride=1),
        lambda x: F.adaptive_max_pool1d(x[0], 24 * 700),
        lambda x: F.adaptive_max_pool2d(x, 24 * 25, return_indices=True)[0],
    ],
)
def test_gradients_of_overlapping_windows_add_up_in_fp32(window):
    image = torch.randperm(24 * 24).view(1, 1, 24, 24).div(4).floor()
    assert_learns_like_fp32(Calls(lambda m: window(m.w), w=image), lambda m: m().sum(), "bf16", 0.1)


def test_a_returned_distribution_is_widened(narrow):
    policy = Calls(lambda m, x: torch.distributions.Normal(m.net(x), 1.0), net=mlp())
    prepare(policy, None, narrow)
    actions = policy(torch.randn(3, 8))
    assert actions.log_prob(actions.sample()).dtype is torch.float32


def test_a_method_that_reads_a_childs_weight_gets_the_policy(narrow):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(10, 8)

        def logits(self, ids):
            return self.tokens(ids) @ self.tokens.weight.T

    assert_learns_like_fp32(Tied(), lambda m: m.logits(torch.arange(4)).square().mean(), narrow)


def test_a_parametrization_can_be_removed(stored):
    layer = parametrizations.spectral_norm(nn.Linear(8, 8)).eval()
    expected = layer.weight.clone()
    with_sgd(layer, stored)
    parametrize.remove_parametrizations(layer, "weight")
    assert relative_error(layer.weight, expected) < tolerance(stored)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_unscaled_gradients_keep_their_graph_and_take_fp32_edits(precision):
    model = Calls(lambda m: (m.w**3).sum(), w=torch.full((1,), 2.0))
    run = with_sgd(model, precision, lr=1.0)
    run.backward(model(), create_graph=True)
    run.unscale()
    assert torch.autograd.grad(model.w.grad.sum(), model.w)[0] == 12
    model.w.grad = model.w.grad.detach() + torch.full((1,), 2.0**-10)
    run.step()
    assert run.export()["w"] == 2 - 12 - 2.0**-10


def test_a_loss_that_is_already_scaled_is_refused():
    model = mlp()
    run = with_sgd(model, "fp16")
    with pytest.raises(ValueError, match="second time"):
        run.backward(run.scaler.scale(loss_of(model)))


def test_a_leftover_scheduler_step_is_noticed():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = prepare(model, optimizer, scheduler=scheduler)
    with pytest.warns(UserWarning, match="moves twice"):
        for seed in range(3):
            train(run, model, [seed])
            scheduler.step()


class Halving(torch.optim.Optimizer):
    """Wraps another as Lookahead does, without calling `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict
        self.zero_grad = inner.zero_grad

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def step(self):
        weights = self.param_groups[0]["params"]
        before = [weight.detach().clone() for weight in weights]
        self.inner.step()
        for weight, old in zip(weights, before, strict=True):
            weight.data.lerp_(old, 0.5)


def test_a_wrapper_that_takes_no_hooks_steps_and_resumes(precision):
    def build():
        model = mlp()
        return model, Halving(torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9))

    start, (plain, reference) = mlp().state_dict(), build()
    train_plain(plain, reference, range(4))
    (model, optimizer), (resumed, second) = build(), build()
    run, later = prepare(model, optimizer, precision), prepare(resumed, second, precision)
    train(run, model, range(2))
    later.load_state_dict(run.state_dict())
    train(run, model, range(2, 4)), train(later, resumed, range(2, 4))
    assert_same(later.export(), run.export())
    moved = [{k: v - start[k] for k, v in s.items()} for s in (run.export(), plain.state_dict())]
    assert relative_error(*moved) < max(tolerance(precision), 1e-3)


def test_an_optimizer_with_views_of_the_weights_is_refused_unchanged():
    model = mlp()
    optimizer = torch.optim.RMSprop(model.parameters())
    optimizer.views = [weight.data.view(-1) for weight in model.parameters()]
    with pytest.raises(ValueError, match="-mixed"):
        halfstep.prepare(model, optimizer, precision="bf16")
    halfstep.prepare(model, optimizer, precision="bf16-mixed")
    assert optimizer.views[0].data_ptr() == model[0].weight.data_ptr()
