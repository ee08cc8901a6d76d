"""Optimizers that collect gradients of their own, differentiate ours, or ruin the weights."""

import copy

import pytest
import torch
from support import (
    dot,
    loss_of,
    mlp,
    prepare,
    relative_error,
    tolerance,
    train,
    train_plain,
    unchanged,
)
from torch import nn

import halfstep

pytestmark = pytest.mark.filterwarnings("ignore:Using backward", "ignore:Full backward hook")


class Curvature(torch.optim.Optimizer):
    """Keeps the product of the Hessian with a fixed vector, as AdaHessian and Sophia find it."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        weights = self.param_groups[0]["params"]
        vectors = [torch.arange(w.numel()).view(w.shape) % 2 * 2.0 - 1 for w in weights]
        self.product = torch.autograd.grad([w.grad for w in weights], weights, vectors)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_second_order_optimizer_gets_the_true_hessian(precision, unscales):
    model, plain = mlp(), mlp()
    ours, theirs = Curvature(model.parameters()), Curvature(plain.parameters())
    scaler = halfstep.LossScaler(init_scale=2.0**14, enabled="fp16" in precision)
    run = prepare(model, ours, precision, scaler=scaler, clip_norm=0.01)
    for seed in range(2):
        run.backward(loss_of(model, seed), create_graph=True)
        loss_of(plain, seed).backward(create_graph=True)
    if unscales:
        run.unscale()
    assert run.step().applied
    theirs.step()
    assert relative_error(ours.product, theirs.product) < tolerance(precision)


def private(model):
    opacus = pytest.importorskip("opacus")
    wrapped = opacus.GradSampleModule(model)
    plain = torch.optim.SGD(model.parameters(), 0.1)
    options = {"noise_multiplier": 0.0, "max_grad_norm": 2.0, "expected_batch_size": 12}
    return wrapped, opacus.optimizers.DPOptimizer(plain, **options)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_opacus_clips_each_sample_as_in_fp32(precision):
    model, plain = mlp(), mlp()
    start = copy.deepcopy(plain.state_dict())
    (wrapped, ours), (_, theirs) = private(model), private(plain)
    run = prepare(wrapped, ours, precision)
    train(run, wrapped, [0, 1])
    train_plain(plain, theirs, [0, 1])
    moves = [
        [new - old for new, old in zip(state.values(), start.values(), strict=True)]
        for state in (run.export(), plain.state_dict())
    ]
    assert relative_error(*moves) < tolerance(precision)


@pytest.mark.parametrize("precision", ["fp16", "fp16-mixed"])
def test_opacus_under_loss_scaling_is_refused_before_anything_changes(precision):
    wrapped, optimizer = private(mlp())
    run = prepare(wrapped, optimizer, precision)
    run.backward(loss_of(wrapped))
    with unchanged(run), pytest.raises(RuntimeError, match=r"grad_sample.*bf16"):
        run.step()


def test_gradients_that_hooks_keep_elsewhere_get_one_warning():
    class Replaces(torch.optim.SGD):
        def step(self):
            model[4].bias.grad = slopes.pop().float().sum(0)
            super().step()

    model, slopes = mlp(), []
    model[4].register_full_backward_hook(lambda _, __, grads: slopes.append(grads[0]))
    run = prepare(model, Replaces(model.parameters(), 0.01), "fp16")
    with pytest.warns(UserWarning, match="carries the loss scale") as told:
        train(run, model, range(3))
    assert len([each for each in told if "loss scale" in str(each.message)]) == 1


@pytest.mark.parametrize(
    "hook", [lambda g: g.clamp(-0.1, 0.1), lambda g: g / g.norm(), lambda g: g + 1e-3, None]
)
def test_a_hook_that_clips_a_scaled_gradient_gets_one_warning(hook):
    model = mlp()
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.01), "fp16")
    model[0].weight.register_hook(lambda grad: grad * (torch.arange(8) > 3))  # a mask is linear
    train(run, model, [0])
    if hook is None:
        model[4].weight.register_post_accumulate_grad_hook(
            lambda w: nn.utils.clip_grad_value_(w, 0.1)
        )
    else:
        model[4].weight.register_hook(hook)
    with pytest.warns(UserWarning, match=r"'4\.weight'.*run\.unscale") as told:
        train(run, model, range(4))
    assert len(told) == 1


def test_an_auxiliary_loss_that_lacks_the_scale_gets_a_warning():
    class AddsLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, loss):
            return hidden.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, torch.ones(())

    model = mlp()
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.01), "fp16")
    output = model(torch.ones(2, 8))
    with pytest.warns(UserWarning, match="AddsLoss.*lacks the loss scale"):
        run.backward(AddsLoss.apply(output, output.var()).sum())


def test_a_grad_scaler_that_is_left_in_the_loop_gets_a_warning():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))  # one that serves another model is no fault
    model, other = mlp(), mlp()
    prepare(other, torch.optim.SGD(other.parameters())).backward(loss_of(other) * torch.tensor(8.0))
    run = prepare(model, torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="GradScaler"):
        run.backward(scaler.scale(loss_of(model)) / 4)


class Divides(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        if closure is not None:
            closure()
        for weight in self.param_groups[0]["params"]:
            weight.data -= 1 / weight.grad


@pytest.mark.parametrize(
    ("make", "slopes"),
    [
        (Divides, [1, 0]),
        (lambda weights: torch.optim.Adam(weights, eps=0, betas=(0.0, 0.0)), [1, 0]),
        (lambda weights: torch.optim.SGD(weights, lr=1e10), [1, 1e30]),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_step_that_ruins_a_weight_returns(make, slopes, precision):
    model = dot()
    run = prepare(model, make(model.parameters()), precision)
    run.backward(model(slopes[0]))
    assert run.step().applied
    run.backward(model(slopes[1]))
    with pytest.raises(FloatingPointError, match="'w'"):
        run.step()
    with pytest.raises(RuntimeError, match=r"run\.load"):
        run.state_dict()


def test_a_step_by_closure_that_ruins_a_weight_is_taken_back():
    model = dot()
    run = prepare(model, Divides(model.parameters()))
    with pytest.raises(FloatingPointError, match="'w'"):
        run.step(lambda: run.backward(model(0)))
    assert run.export()["w"] == 1


def test_loaded_moments_that_are_not_finite_are_noticed():
    model = dot()
    run = prepare(model, optimizer := torch.optim.Adam(model.parameters()))
    run.step(lambda: run.backward(model(1)))
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["exp_avg"].fill_(torch.nan)
    optimizer.load_state_dict(state)
    with pytest.raises(FloatingPointError):
        run.step(lambda: run.backward(model(1)))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_weight_that_was_infinite_all_along_trains(kind):
    model = nn.ParameterList([torch.tensor([0.0, 0.0, -torch.inf])])
    run = halfstep.prepare(model, kind(model.parameters()), precision="fp32")
    run.backward(model[0].softmax(0)[0])
    assert run.step().applied and model[0][0] < 0
