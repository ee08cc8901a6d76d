"""Masters, and the many kinds of parameter."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import (
    Calls,
    assert_same,
    compute_dtype,
    dot,
    loss_of,
    mlp,
    prepare,
    train,
    train_plain,
    with_sgd,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import halfstep

ONE = torch.ones(1)


def tied():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.ones_(model[0].weight)
    return model


def test_prepare_keeps_class_objects_names_and_every_bit(precision):
    model = mlp(norm=True)
    named, state = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters())
    run = prepare(model, optimizer, precision)
    assert_same(run.export(), state)
    train(run, model, [0])
    assert type(model) is nn.Sequential
    assert list(model.state_dict()) == list(state)
    assert list(map(id, model.parameters())) == list(map(id, named.values()))
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, named.values()))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
@pytest.mark.sampled
def test_small_updates_add_up_and_a_zero_gradient_moves_nothing(kind, precision, kernels):
    model, plain = dot(1.0, 2), dot(1.0, 2)
    ours, theirs = (kind(m.parameters(), lr=1e-3, weight_decay=0) for m in (model, plain))
    run, x = prepare(model, ours, precision), torch.tensor([1.0, 0.0])
    for _ in range(200):
        run.backward(model(x))
        run.step()
        plain.w.grad = x
        theirs.step()
    assert run.export()["w"].tolist() == [pytest.approx(0.8, abs=0.005), 1]
    torch.testing.assert_close(run.export()["w"], plain.w.detach())
    torch.testing.assert_close(ours.state[model.w], theirs.state[plain.w])


def test_bf16_takes_14_bytes_a_parameter_and_12_when_saved(tmp_path):
    model = nn.Linear(500, 400, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    run = prepare(model, optimizer, "bf16")
    run.backward(model(torch.ones(500)).sum())
    held = [model.weight, model.weight.grad]
    run.step()
    held += [v for v in optimizer.state_dict()["state"][0].values() if torch.is_tensor(v)]
    run.save(tmp_path / "run.pt")
    assert sum(t.nbytes for t in held) / 200_000 == pytest.approx(14, abs=0.01)
    assert (tmp_path / "run.pt").stat().st_size / 200_000 == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.ASGD])
def test_edits_reach_the_master(kind, stored, kernels):
    model = Calls(dot().function, w=torch.tensor([1.001, -0.3003, 0.7007, 0.123]))
    run = prepare(model, kind(model.parameters(), lr=2**-12), stored)
    model.w.data[:3] = torch.tensor([0.0, -0.0, 5.0])
    run.backward(model(torch.zeros(4)))
    run.step()
    assert model.w[:3].tolist() == [0, 0, 5]
    assert run.export()["w"].tolist() == [0, 0, pytest.approx(5, rel=2**-8), pytest.approx(0.123)]


def test_a_clamp_at_every_step_does_not_freeze_a_weight(stored, kernels):
    model = dot()
    run = with_sgd(model, stored, lr=2**-13)
    for _ in range(128):
        run.backward(model(ONE))
        run.step()
        with torch.no_grad():
            model.w.clamp_(-1, 1)
    assert model.w == 1 - 2**-6


def test_fp16_weights_saturate(kernels):
    model = dot(65000.0)
    run = with_sgd(model, "fp16", lr=1000)
    run.backward(model(-ONE))
    run.step()
    assert (model.w.item(), run.export()["w"].item()) == (65504, 66000)


@pytest.mark.parametrize("assign", [False, True])
def test_tied_weights_stay_one_parameter_with_one_update(assign, precision):
    model = tied()
    weight, run = model[0].weight, with_sgd(model, precision, lr=0.125)
    model.load_state_dict({name: torch.full((1, 1), 2.0) for name in run.export()}, assign=assign)
    run.backward(model(ONE).sum())
    run.step()
    assert model[0].weight is model[1].weight is weight
    assert weight == 1.5
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight


def test_frozen_weights_have_no_master_and_can_thaw(stored):
    model = dot(1.001).requires_grad_(False)
    run = with_sgd(model, stored, lr=2**-14)
    rounded = torch.tensor([1.001]).to(compute_dtype(stored)).float()
    assert_same(run.export()["w"], rounded)
    model.requires_grad_(True)
    run.backward(model(ONE))
    run.step()
    assert_same(run.export()["w"], rounded - 2**-14)


def test_groups_are_read_at_every_step(precision):
    model = Calls(lambda m: (m.a + m.b).sum(), a=torch.ones(1), b=torch.ones(1))
    optimizer, outside = torch.optim.SGD([model.a], lr=0.25), nn.Parameter(torch.ones(1))
    run = prepare(model, optimizer, precision)
    run.backward(model())
    run.step()
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.add_param_group({"params": [model.b, outside], "lr": 2**-14})
    run.backward(model() + outside.sum())
    run.step()
    assert run.export() == {"a": 0.25, "b": 1 - 2**-14}
    assert_same(outside.detach(), ONE - 2**-14)


def test_a_layer_added_after_prepare_is_trained(precision):
    model = nn.Sequential(tied())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    run = prepare(model, optimizer, precision)
    model.append(tied())
    optimizer.add_param_group({"params": model[1].parameters()})
    run.backward(model(ONE).sum())
    run.step()
    assert {value.item() for value in run.export().values()} == {0.75}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.sampled
def test_a_parameter_of_any_dtype_is_stepped(kind, dtype, precision):
    model = Calls(lambda m: m.w.real.sum(), w=torch.ones(1, dtype=dtype))
    model.count = nn.Parameter(torch.tensor(7), requires_grad=False)
    run = prepare(model, kind(model.parameters(), lr=0.5), precision)
    run.backward(model())
    assert run.step().grad_norm == 1
    assert model.w.item() == pytest.approx(0.5)
    assert dtype.itemsize == 2 or model.w.dtype is dtype
    assert_same(model.count.data, torch.tensor(7))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients_are_summed_clipped_and_checked(kind, precision):
    model = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    run = prepare(model, kind(model.parameters(), lr=0.5), precision, clip_norm=1)
    for factor, norm in ((1, 3), (torch.inf, torch.inf)):
        run.backward(model(torch.tensor([1, 1])).sum() * factor)
        run.backward(model(torch.tensor([1])).sum())
        assert run.step().grad_norm == norm
        assert run.export()["weight"].flatten().tolist() == pytest.approx([1, 0.5, 1], rel=1e-5)


LAYOUTS = {
    "channels last": lambda w: w.contiguous(memory_format=torch.channels_last),
    "transposed": lambda w: w.transpose(0, 2),
    "with gaps": lambda w: w[..., ::2],
    "scalar": lambda w: w[0, 0, 0, 0],
    "empty": lambda w: w[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled
def test_a_parameter_of_any_layout_is_stepped(layout, precision, kernels):
    model = Calls(dot().function, w=LAYOUTS[layout](torch.randn(2, 3, 4, 5)))
    plain, x = copy.deepcopy(model), torch.randint(-8, 8, model.w.shape) / 4
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    run = prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), precision)
    for factor in (1, -2, 0.5):
        run.backward(model(x * factor))
        run.step()
        plain.w.grad = x * factor
        optimizer.step()
    torch.testing.assert_close(run.export(), plain.state_dict())


def test_a_change_of_layout_after_prepare_keeps_the_masters(stored):
    model = nn.Conv2d(3, 4, 3)
    expected = copy.deepcopy(model.state_dict())
    run = with_sgd(model, stored, lr=0)
    model.to(memory_format=torch.channels_last)
    run.backward(model(torch.ones(1, 3, 3, 3)).sum())
    run.step()
    assert_same(run.export(), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_an_unprepared_fp32_model(duplicate, precision):
    model, plain = mlp(norm=True), mlp(norm=True)
    run = with_sgd(model, precision)
    train(run, model, range(2))
    twin = duplicate(model)
    assert_same(twin.state_dict(), run.export())
    plain.load_state_dict(run.export())
    train(run, model, [2])
    for each in (twin, plain):
        train_plain(each, torch.optim.SGD(each.parameters(), lr=0.1), [3])
    assert_same(twin.state_dict(), plain.state_dict())
    assert b"halfstep" not in pickle.dumps(model)
    assert train(with_sgd(twin, precision), twin, [4])[0].applied


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.GRU(3, 3),
    ],
)
@torch.no_grad()
def test_modules_that_keep_weights_in_odd_places_are_copied_too(build, narrow):
    model, x = build().eval(), torch.randn(2, 3)
    expected = copy.deepcopy(model)(x)
    with_sgd(model, narrow)
    before = model(x)
    assert_same(copy.deepcopy(model)(x), expected)
    assert_same(model(x), before)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_moving_average_moves(foreach, precision):
    model = dot()
    with_sgd(model, precision)
    rule = {"multi_avg_fn": get_ema_multi_avg_fn()} if foreach else {"avg_fn": get_ema_avg_fn()}
    average = AveragedModel(model, **rule)
    average.update_parameters(model)
    model.w.data.fill_(2)
    source = copy.deepcopy(model) if foreach else model  # torch's foreach refuses mixed dtypes
    for _ in range(1000):
        average.update_parameters(source)
    assert average.module.w.item() == pytest.approx(1.632, abs=2e-3)


def test_the_update_draws_no_random_numbers(precision):
    results = []
    for seed in (1, 2):
        model = mlp()
        run = prepare(model, torch.optim.AdamW(model.parameters()), precision)
        generator = torch.manual_seed(seed).get_state()
        train(run, model, range(3))
        assert_same(torch.get_rng_state(), generator)
        results.append(run.export())
    assert_same(*results)


def test_detach_gives_back_a_plain_model_and_optimizer(precision):
    model, plain = mlp(norm=True), mlp(norm=True)
    ours, theirs = (torch.optim.AdamW(m.parameters()) for m in (model, plain))
    run = prepare(model, ours, precision)
    train(run, model, range(2))
    saved = run.state_dict()
    plain.load_state_dict(run.export())
    theirs.load_state_dict(saved["optimizers"][0]["state"])
    assert run.detach() == run.detach() == (model, ours)
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in plain.modules()]
    train_plain(model, ours, [2, 3])
    train_plain(plain, theirs, [2, 3])
    assert_same((model.state_dict(), ours.state_dict()), (plain.state_dict(), theirs.state_dict()))
    assert train(prepare(model, ours, precision), model, [4])[0].applied


def test_detach_leaves_pending_gradients_true(precision):
    model = dot()
    run = with_sgd(model, precision)
    run.backward(model(ONE))
    run.backward(model(ONE))
    run.detach()
    assert_same(model.w.grad, ONE * 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_detached_model_can_be_cast_and_trained(dtype, precision):
    model = dot()
    run = with_sgd(model, precision)
    run.backward(model(ONE) + model(ONE) + model(ONE))
    run.unscale()
    run.step()
    model.w.register_hook(lambda grad: grad * 2)
    model.w.register_post_accumulate_grad_hook(
        lambda weight: setattr(weight, "grad", weight.grad + 1)
    )
    run.detach()
    model.to(dtype)(ONE).backward()
    assert_same(model.w.grad, ONE.to(dtype) * 3)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.sampled
def test_a_dropped_run_is_freed(bare, precision, arithmetic):
    def use():
        model = mlp(norm=True)
        optimizer = torch.optim.AdamW(model.parameters())
        run = prepare(model, optimizer, precision)
        train(run, model, range(2))
        (torch.Tensor.backward if bare else run.backward)(loss_of(model))
        return [weakref.ref(each) for each in (run, model, optimizer, model[0].weight)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_weight_that_is_replaced_by_an_fp32_one_gets_fp32_gradients():
    model = Calls(lambda m: m.weight.float().sum() * 1e-9, weight=nn.Parameter(torch.zeros(2)))
    scaler = halfstep.LossScaler(init_scale=2.0**24)
    run = prepare(model, torch.optim.SGD(model.parameters(), 1), "fp16", scaler=scaler)
    for replace in (False, True):
        if replace:
            model.weight.data = torch.zeros(2)
        run.backward(model())
        run.backward(model())
        run.unscale()
        assert model.weight.grad.tolist() == pytest.approx([2e-9] * 2, rel=1e-3)
        run.step()
