"""The fused Muon against its definition in fp64, and against torch's own step."""

import importlib.util

import pytest
import torch
from muon.jobs import in_fp64, optimizers_for, start, train, train_stock
from problem import Net, joined_loss, movement
from support import Calls, assert_same, dot, prepare, relative_error, unchanged
from torch import nn
from torch.optim import Muon

SETTINGS = {
    "default": {},
    "plain momentum": {"nesterov": False, "momentum": 0.7, "weight_decay": 3.0},
    "little momentum": {"momentum": 0.3, "weight_decay": 0},
    "no momentum": {"momentum": 0},
    "cubic": {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 3},
    "no iteration": {"ns_steps": 0, "adjust_lr_fn": "original"},
    "like AdamW": {"adjust_lr_fn": "match_rms_adamw"},
    "large eps": {"eps": 200.0, "ns_steps": 2},
}
BACK_ENDS = ["reference", "numba", *["triton"] * bool(importlib.util.find_spec("triton"))]


@pytest.fixture(params=["native", "our kernel", "torch's fp32"])
def product(request, monkeypatch):
    """Each runs on any CPU."""
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "native" if request.param == "native" else "wide")
    suits = request.param == "our kernel"
    monkeypatch.setattr("halfstep.internals.cpu_suits_our_kernels", lambda: suits)


def problem(shape, steps=3):
    """Values that every format holds, so that only the update is compared."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-64, 65, (1 + steps, *shape), generator=generator) / 64
    return values[0] / 8, values[1:]


def ours(weight, grads, precision="bf16", state="exact", **settings):
    model = Calls(dot().function, w=weight.clone())
    optimizer = Muon(model.parameters(), **{"lr": 0.02, **settings})
    run = prepare(model, optimizer, precision, state=state)
    for grad in grads:
        run.backward(model(grad))
        assert run.step().applied
    assert run.report().kernels[0][1] != "its own code"
    return run.export()["w"], optimizer.state[model.w]


def stock(weight, grads, **settings):
    weight = nn.Parameter(weight.clone())
    optimizer = Muon([weight], **{"lr": 0.02, **settings})
    for weight.grad in grads:
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("shape", [(24, 70), (70, 24)])
@pytest.mark.sampled
def test_every_setting_is_as_near_to_fp64_as_torchs(name, shape, product):
    (weight, grads), settings = problem(shape), SETTINGS[name]
    (found, entry), theirs = ours(weight, grads, **settings), stock(weight, grads, **settings)
    expected, mean = in_fp64(weight, grads, 0.02, **settings)
    error, torchs = (relative_error(each - weight, expected - weight) for each in (found, theirs))
    assert error < min(0.03, 1.25 * torchs)
    assert relative_error(found - weight, theirs - weight) < 0.02
    assert entry.keys() == {"momentum_buffer"}
    assert relative_error(entry["momentum_buffer"], mean) < 1e-6


@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.sampled
def test_every_precision_and_state(precision, state, product):
    weight, grads = problem((40, 131))
    found, entry = ours(weight, grads, precision, state)
    assert ("momentum_codes" in entry) == (state == "compact")
    assert relative_error(found - weight, in_fp64(weight, grads, 0.02)[0] - weight) < 0.04


@pytest.mark.parametrize(
    "layout",
    [
        lambda w: w[:1].clone(),
        lambda w: w[:, :1].clone(),
        lambda w: w.T,
        lambda w: w[:, :40].T.contiguous().T,
        lambda w: w[:, ::2],
    ],
)
@pytest.mark.parametrize("state", ["exact", "compact"])
def test_rows_columns_transposes_and_slices(layout, state):
    weight, grads = problem((40, 231))
    model = Calls(lambda m, x: (m.w * x).sum() + m.empty.sum(), empty=torch.ones(0, 3))
    model.w, grads = nn.Parameter(layout(weight.clone())), torch.stack(list(map(layout, grads)))
    run = prepare(model, Muon(model.parameters(), torch.tensor(0.02)), "fp32", state=state)
    for grad in grads:
        run.backward(model(grad))
        run.step()
    weight = layout(weight)
    assert relative_error(model.w - weight, in_fp64(weight, grads, 0.02)[0] - weight) < 0.05


@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize(("precision", "nesterov"), [("bf16", True), ("fp16", False)])
@pytest.mark.sampled
def test_every_back_end_stores_the_same_bits(
    precision, nesterov, state, arithmetic, our_products, monkeypatch
):
    results = []
    for name in BACK_ENDS[: 2 if torch.cuda.is_available() else 3]:  # else Triton needs the GPU
        monkeypatch.setenv("HALFSTEP_KERNELS", name)
        results.append(ours(*problem((300, 17), 2), precision, state, nesterov=nesterov))
    assert_same(results[1:], results[:-1])


def test_a_zero_gradient_only_decays_the_weight(product):
    weight, grads = problem((8, 9), 1)
    torch.testing.assert_close(ours(weight, grads * 0)[0], weight * (1 - 0.02 * 0.1))


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_clipping_loss_scaling_skipped_steps_and_a_scheduler(state):
    def schedule(optimizers):  # it moves the momentum too
        return torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.02, total_steps=5)

    weight, grads = problem((40, 131), 4)
    grads = grads * torch.tensor([16, 1, 4, 1 / 8])[:, None, None]
    model, plain = Calls(dot().function, w=weight.clone()), nn.Parameter(weight.clone())
    optimizer, theirs = Muon(model.parameters()), Muon([plain])
    scheduler = schedule([theirs])
    run = prepare(
        model, optimizer, "fp16", state=state, clip_norm=20, scheduler=schedule([optimizer])
    )
    for grad in grads:
        before = run.export(), run.state_dict()["optimizers"]
        run.backward(model(grad * torch.inf))
        assert not run.step().applied
        assert_same((run.export(), run.state_dict()["optimizers"]), before)
        run.backward(model(grad))
        assert run.step().applied
        plain.grad = grad.clone()
        nn.utils.clip_grad_norm_([plain], 20)
        theirs.step()
        scheduler.step()
    assert relative_error(run.export()["w"] - weight, plain - weight) < 0.04
    run.detach()
    found, expected = optimizer.state[model.w], theirs.state[plain]
    assert relative_error(found["momentum_buffer"], expected["momentum_buffer"]) < 0.03


def test_beside_adamw_it_moves_a_model_as_stock_does():
    run, model, _ = start("fp32")
    train(run, model, range(3))
    plain = Net()
    train_stock(plain, optimizers_for(plain), range(3))
    assert relative_error(movement(run.export()), movement(plain.state_dict())) < 0.1


def test_a_loop_with_the_runs_scaler_takes_the_same_steps():
    runs, models = [], [Net(), Net()]
    for model in models:
        optimizers = optimizers_for(model)
        runs.append(prepare(model, optimizers, "fp16", state="compact"))
    train(runs[0], models[0], range(3))
    scaler = runs[1].scaler
    for seed in range(3):
        scaler.scale(joined_loss(model, seed)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    assert_same(runs[1].export(), runs[0].export())


@pytest.mark.parametrize("way", ["hook", "subclass"])
def test_hooks_and_subclasses_get_torchs_own_step_and_no_compact_state(way):
    seen = []

    class Looking(Muon):
        def step(self):
            seen.append(self.param_groups[0]["params"][0].dtype)
            super().step()

    def build(state):
        model = Calls(dot().function, w=weight.clone())
        optimizer = (Muon if way == "hook" else Looking)(model.parameters(), 0.02)
        if way == "hook":
            optimizer.register_step_post_hook(lambda *_: seen.append(model.w.dtype))
        return prepare(model, optimizer, state=state), model

    weight, grads = problem((8, 9))
    with pytest.raises(ValueError, match="cannot be compact"):
        build("compact")
    run, model = build("exact")
    for grad in grads:
        run.backward(model(grad))
        run.step()
    assert seen == [torch.float32] * 3
    assert_same(run.export()["w"], stock(weight, grads))


def test_an_fp64_matrix_is_left_to_torch():
    weight, grads = (each.double() for each in problem((8, 9)))
    assert_same(ours(weight, grads)[0], stock(weight, grads))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": torch.nan}, "not finite"),
        ({"ns_coefficients": (1, torch.inf, 1)}, "not finite"),
        ({"ns_steps": 100}, "whole number up to 99"),
        ({"ns_steps": 2.5}, "whole number up to 99"),
        ({"ns_coefficients": (1, 2)}, "three coefficients"),
    ],
)
def test_a_bad_setting_changes_nothing(change, words):
    run, model, optimizer = start(state="compact")
    train(run, model, range(2))
    run.backward(joined_loss(model, 2))
    group = optimizer.param_groups[0]
    with unchanged(run):
        before = dict(group)
        group.update(change)
        with pytest.raises(ValueError, match=words):
            run.step()
        group.update(before)
    assert run.step().applied


def test_a_vector_in_a_later_group_is_refused():
    model = nn.Linear(3, 3)
    optimizer = Muon([model.weight])
    optimizer.add_param_group({"params": [model.bias]})
    run = prepare(model, optimizer)
    run.backward(model(torch.ones(3)).sum())
    with unchanged(run), pytest.raises(ValueError, match=r"only matrices.*\[3\].*AdamW"):
        run.step()


@pytest.mark.parametrize("change", [{"eps": 0}, {"ns_coefficients": (1e9, 1e9, 1e9)}])
def test_settings_that_ruin_a_weight_are_noticed(change):
    weight, grads = problem((8, 9), 1)
    model = Calls(dot().function, w=weight)
    optimizer = Muon(model.parameters(), momentum=0)
    run = prepare(model, optimizer)
    run.backward(model(grads[0]))
    run.step()
    optimizer.param_groups[0].update(change)
    run.backward(model(grads[0] * ("eps" not in change)))
    with pytest.raises(FloatingPointError, match="Muon made weights"):
        run.step()
