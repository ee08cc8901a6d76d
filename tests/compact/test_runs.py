"""What training loops rely on, with `state="compact"`."""

import copy
import importlib.util
import pickle
from functools import partial
from pathlib import Path

import pytest
import simulated
import torch
from support import (
    DTYPES,
    assert_same,
    loss_of,
    prepare,
    python,
    relative_error,
    train,
    train_plain,
    unchanged,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import halfstep

KINDS = {
    "adam": partial(torch.optim.Adam, lr=1e-3, weight_decay=1e-4),
    "adamw": partial(halfstep.optim.AdamW, lr=1e-3),
    "momentum": partial(torch.optim.SGD, lr=0.02, momentum=0.9, dampening=0.1),
    "sgd": partial(halfstep.optim.SGD, lr=0.05),
}
SAMPLE = Path(__file__).parents[1] / "saving" / "data" / "version_1_compact.pt"


def network(seed=0, width=65):
    """Only the middle weight is large enough to be compact."""
    torch.manual_seed(seed)
    layers = nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 4)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def start(precision="bf16", kind="adam", state="compact", *, device=None, **options):
    model = network(**options).to(device=device)
    optimizer = KINDS[kind](model.parameters())
    return prepare(model, optimizer, precision, state=state), model, optimizer


def plainly_trained(kind, steps):
    model = network()
    optimizer = KINDS[kind](model.parameters())
    train_plain(model, optimizer, range(steps))
    return model, optimizer


def assert_moved_alike(found, expected, within=0.1):
    begin = network()[2].weight
    assert relative_error(found["2.weight"] - begin, expected["2.weight"] - begin) < within


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_it_learns_as_fp32_does(precision, kind, arithmetic):
    run, model, _ = start(precision, kind)
    train(run, model, range(12))
    assert_moved_alike(run.export(), plainly_trained(kind, 12)[0].state_dict())


@pytest.mark.parametrize("asked_of", ["prepare", "optimizer"])
def test_auto_means_16_bit_weights(asked_of):
    model, states = network(), {"prepare": "exact", "optimizer": "exact", asked_of: "compact"}
    optimizer = halfstep.optim.AdamW(model.parameters(), state=states["optimizer"])
    train(halfstep.prepare(model, optimizer, state=states["prepare"]), model, [0])
    assert model[2].weight.dtype is torch.bfloat16
    assert optimizer.state[model[2].weight]["exp_avg_codes"].dtype is torch.int8
    assert optimizer.state[model[2].bias]["exp_avg"].dtype is torch.float32


def test_the_bytes_of_a_parameter(stored, tmp_path):
    run, model, optimizer = start(stored, width=1536)
    count = sum(weight.numel() for weight in model.parameters())
    train(run, model, [0])
    run.save(tmp_path / "run.pt")
    assert (tmp_path / "run.pt").stat().st_size <= 5.3 * count
    run.backward(loss_of(model))
    held = [*model.parameters(), *(weight.grad for weight in model.parameters())]
    held += [t for entry in optimizer.state_dict()["state"].values() for t in entry.values()]
    assert 7 * count < sum(t.nbytes for t in held if torch.is_tensor(t)) <= 7.25 * count


@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_foresees_the_size_of_the_state(kind):
    run, model, _ = start(kind=kind, width=512)
    count = run._engine.footprint
    foreseen = count(torch.device("cpu")).state
    train(run, model, [0])
    assert foreseen == pytest.approx(count(torch.device("cpu")).state, rel=1e-3)


class WidestTensor(TorchDispatchMode):
    """The most bytes in any new tensor."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_new = not any(value.alias_info for value in function._schema.returns)
        if is_new and torch.is_tensor(result) and not result.is_meta:
            self.most = max(self.most, result.nbytes)
        return result


def test_nothing_is_ever_held_in_fp32_at_full_size(stored):
    model = network(width=1536)
    size = model[2].weight.numel()
    with WidestTensor() as preparing:
        run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16", state="compact")
    assert preparing.most == 2 * size
    run, model, _ = start(stored, width=1536)
    for most in (size, size // 100):  # the first step makes the codes
        run.backward(loss_of(model))
        with WidestTensor() as stepping:
            run.step()
        assert 0 < stepping.most <= most


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_a_resumed_run_is_bit_identical(precision, kind, tmp_path):
    run, model, _ = start(precision, kind)
    train(run, model, range(3))
    run.save(tmp_path / "run.pt")
    train(run, model, range(3, 6))
    expected = run.state_dict()
    resumed, twin, _ = start(precision, kind, seed=1)
    resumed.load(tmp_path / "run.pt")
    train(resumed, twin, range(3, 6))
    assert_same(resumed.state_dict(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reference", "triton"])
def test_a_run_goes_on_under_another_back_end(name, monkeypatch):
    if name == "triton" and (torch.cuda.is_available() or not importlib.util.find_spec(name)):
        pytest.skip("needs Triton's interpreter")
    run, model, _ = start()
    train(run, model, range(2))
    saved = run.state_dict()
    train(run, model, [2])
    monkeypatch.setenv("HALFSTEP_KERNELS", name)
    resumed, twin, _ = start(seed=1)
    resumed.load_state_dict(saved)
    train(resumed, twin, [2])
    assert_same(resumed.state_dict()["optimizers"], run.state_dict()["optimizers"])
    assert_same(resumed.export(), run.export())


@pytest.mark.parametrize("kind", ["adam", "momentum"])
@pytest.mark.parametrize("states", [("exact", "compact"), ("compact", "exact")])
@pytest.mark.parametrize("precisions", [("bf16", "bf16"), ("fp16", "bf16"), ("fp16", "fp32")])
@pytest.mark.sampled
def test_a_file_loads_into_the_other_state(kind, states, precisions):
    run, model, _ = start(precisions[0], kind, states[0])
    train(run, model, range(6))
    other, twin, optimizer = start(precisions[1], kind, states[1], seed=1)
    other.load_state_dict(run.state_dict())
    rounding = 2.0**-16 if states[1] == "compact" else 0
    torch.testing.assert_close(other.export(), run.export(), rtol=rounding, atol=0)
    assert ("dim_order" in optimizer.state[twin[2].weight]) == (states[1] == "compact")
    train(other, twin, range(6, 9))
    assert_moved_alike(other.export(), plainly_trained(kind, 9)[0].state_dict(), 0.05)


def test_the_first_compact_format_still_loads():
    run, model, _ = start(seed=1)
    assert run.load(SAMPLE) == {"steps": 6}
    assert_moved_alike(run.export(), plainly_trained("adam", 6)[0].state_dict(), 0.05)
    train(run, model, range(6, 9))
    assert_moved_alike(run.export(), plainly_trained("adam", 9)[0].state_dict(), 0.05)


@pytest.mark.parametrize("order", [(0, 1), (1, 0), "before prepare"])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("kind", ["adam", "momentum"])
@pytest.mark.sampled
def test_stock_saving_is_exact(stored, order, steps, kind):
    run, model, optimizer = start(stored, kind)
    train(run, model, range(steps))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    twin = network(1)
    holders = twin, KINDS[kind](twin.parameters())
    early = order == "before prepare"
    resumed = None if early else prepare(*holders, stored, state="compact")
    for index in (0, 1) if early else order:
        holders[index].load_state_dict(saved[index])
    resumed = resumed or prepare(*holders, stored, state="compact")
    train(run, model, [3, 4])
    train(resumed, twin, [3, 4])
    assert_same(resumed.export(), run.export())


@pytest.mark.parametrize("kind", KINDS)
def test_state_is_adopted_and_given_back(stored, kind):
    model, optimizer = plainly_trained(kind, 4)
    run = prepare(model, optimizer, stored, state="compact")
    assert not {"exp_avg", "momentum_buffer"} & optimizer.state[model[2].weight].keys()
    train(run, model, range(4, 8))
    exported, copied = run.export(), copy.deepcopy(model)
    run.detach()
    assert_same(model.state_dict(), exported)
    assert_same(copied.state_dict(), exported)
    assert (exported["2.weight"] != exported["2.weight"].to(DTYPES[stored])).float().mean() > 0.9
    train_plain(model, optimizer, range(8, 12))
    assert_moved_alike(model.state_dict(), plainly_trained(kind, 12)[0].state_dict(), 0.05)


@pytest.mark.filterwarnings("ignore:Something edits")  # a clamp and a mask together look lossy
def test_edits_reach_the_master(stored):
    run, model, _ = start(stored)
    weight, kept = model[2].weight, torch.rand(65, 65) < 0.5
    for seed in range(4):
        train(run, model, [seed])
        weight.data.clamp_(-0.0625, 0.0625).mul_(kept)
        master = run.export()["2.weight"]
        assert not master[~kept].any()
        limits = torch.finfo(weight.dtype)
        torch.testing.assert_close(master, weight.float(), rtol=limits.eps / 2, atol=2.0**-25)


def test_a_clamped_weight_is_not_frozen():
    model = nn.Linear(4096, 1, bias=False)
    nn.init.ones_(model.weight)
    run = prepare(model, torch.optim.SGD(model.parameters(), lr=1e-3), state="compact")
    for _ in range(100):
        run.backward(model(torch.ones(4096)).sum())
        run.step()
        model.weight.data.clamp_(max=1)
    torch.testing.assert_close(
        run.export()["weight"], torch.full((1, 4096), 0.9), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_a_parameter_that_joins_later_is_compact(stored, frozen):
    model = network()
    late = model[2].weight.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w is not late])
    run = prepare(model, optimizer, stored, state="compact")
    train(run, model, [0])
    before, outside = run.export()["2.weight"], nn.Parameter(torch.ones(5000))
    optimizer.add_param_group({"params": [late.requires_grad_(), outside]})
    run.backward(loss_of(model) + outside.sum())
    run.step()
    assert (run.export()["2.weight"] - before).abs().median() == pytest.approx(1e-3, rel=0.02)
    torch.testing.assert_close(outside, torch.full((5000,), 1 - 1e-3 - 1e-5))
    *_, of_late, of_outside = optimizer.state_dict()["state"].values()
    assert f"{stored}_remainder8" in of_late and "exp_avg_codes" in of_outside


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_skipped_steps_leave_no_trace(stored, kind, kernels):
    (run, model, _), (steady, twin, _) = start(stored, kind), start(stored, kind)
    for seed in range(2):
        run.backward(loss_of(model) * torch.inf)
        assert not run.step().applied
        run.scaler.update(steady.scaler.get_scale())
        train(run, model, [seed])
        train(steady, twin, [seed])
    assert_same(run.export(), steady.export())


def test_moments_follow_a_change_of_memory_format():
    def run_for(change):
        torch.manual_seed(0)
        model = nn.Conv2d(24, 24, 3)
        run = prepare(model, torch.optim.Adam(model.parameters()), "fp32", state="compact")
        sizes, begin = 10 ** torch.randn(model.weight.shape), run.export()["weight"]
        for step in range(6):
            if change and step == 3:
                model.to(memory_format=torch.channels_last)
            run.backward((model.weight * sizes).sum())
            run.step()
        return run.export()["weight"] - begin

    assert relative_error(run_for(True), run_for(False)) < 0.05


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_our_optimizers_alone_can_be_copied(stored, duplicate):
    weight = nn.Parameter(torch.randn(70, 70).to(DTYPES[stored]))
    pairs = [(weight, halfstep.optim.AdamW([weight], state="compact"))]
    for grad in torch.randn(3, 70, 70).to(weight.dtype):
        pairs.append(duplicate(pairs[0]))
        for each, optimizer in pairs:
            each.grad = grad
            optimizer.step()
    states = [(each, optimizer.state_dict()) for each, optimizer in pairs]
    assert "exp_avg_codes" in states[0][1]["state"][0]
    assert_same(states[1:], states[:-1])


def hooked(weights):
    optimizer = torch.optim.AdamW(weights)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (torch.optim.RMSprop, "RMSprop"),
        (type("Mine", (torch.optim.AdamW,), {}), "Mine"),
        (partial(torch.optim.Adam, amsgrad=True), "amsgrad=True"),
        (partial(torch.optim.Adam, betas=(0.9, 0.5)), r"betas=\(0.9, 0.5\)"),
        (partial(torch.optim.Adam, betas=(0.9, 0.82)), r"betas=\(0.9, 0.82\)"),
        (partial(torch.optim.SGD, differentiable=True), "differentiable=True"),
        (partial(halfstep.optim.AdamW, amsgrad=True, state="compact"), "amsgrad=True"),
        (hooked, "hooks"),
    ],
)
def test_what_cannot_be_served_is_refused(kind, cause):
    model = network()
    with pytest.raises(ValueError, match=f"{cause}.*Adam, AdamW and SGD.*state='exact'"):
        halfstep.prepare(model, kind(model.parameters()), state="compact")
    assert_same(model.state_dict(), network().state_dict())


def test_what_turns_up_later_is_refused_before_any_change():
    model = nn.Embedding(100, 64, sparse=True)
    optimizer = torch.optim.SGD(model.parameters())
    run = prepare(model, optimizer, state="compact")
    before = run.export()
    run.backward(model(torch.tensor([3])).sum())
    with pytest.raises(ValueError, match="sparse gradient"):
        run.step()
    assert_same(run.export(), before)
    run, model, optimizer = start()
    run.backward(loss_of(model))
    optimizer.param_groups[0]["amsgrad"] = True
    with unchanged(run), pytest.raises(ValueError, match="amsgrad=True"):
        run.step()


@pytest.mark.parametrize("part", ["exp_avg_codes", "exp_avg_sq_grids", "remainder"])
def test_state_that_does_not_fit_is_refused(part):
    run, model, _ = start()
    train(run, model, [0])
    saved = run.state_dict()
    train(run, model, [1])
    holder, key = saved["optimizers"][0]["state"]["state"][2], part
    if part == "remainder":
        holder, key = saved["remainders"][0], "2.weight"
    holder[key] = holder[key][:-1]
    with unchanged(run), pytest.raises(ValueError, match="does not fit"):
        run.load_state_dict(saved)


def test_state_that_torch_has_cast_is_refused():
    run, model, optimizer = start()
    train(run, model, [0])
    twin = network().bfloat16()
    other = KINDS["adam"](twin.parameters())
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"load it after halfstep\.prepare"):
        halfstep.prepare(twin, other, state="compact")


@pytest.mark.slow
def test_forcing_triton_onto_a_cpu_fails_in_prepare():
    code = """
        import torch, halfstep
        model = torch.nn.Linear(2, 2)
        halfstep.prepare(model, torch.optim.AdamW(model.parameters()))
    """
    done = python(code, check=False, HALFSTEP_KERNELS="triton", TRITON_INTERPRET="0")
    assert "HALFSTEP_KERNELS=triton cannot run on cpu" in done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_never_waits_and_its_run_resumes_on_a_cpu(stored):
    run, model, _ = start(stored, device="cuda")
    train(run, model, range(2))
    for seed in range(2, 60):  # past the step at which the scaler reads its count
        run.backward(loss_of(model, seed))
        with simulated.never_waiting():
            run.step()
    resumed, _, _ = start(stored, seed=1, device="cpu")
    resumed.load_state_dict(run.state_dict())
    assert_same(resumed.export(), {key: value.cpu() for key, value in run.export().items()})


@pytest.mark.parametrize(("kind", "key"), [("adam", "exp_avg"), ("momentum", "momentum_buffer")])
@pytest.mark.parametrize(
    "look", [lambda entry, key: key in entry, lambda entry, key: entry.get(key)]
)
def test_looking_for_a_packed_moment_warns(kind, key, look, tmp_path):
    run, model, optimizer = start(kind=kind)
    train(run, model, range(2))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    for restore in (
        lambda: None,
        lambda: optimizer.load_state_dict(torch.load(tmp_path / "state.pt")),
        lambda: run.load_state_dict(copy.deepcopy(run.state_dict())),
    ):
        restore()
        assert key in optimizer.state[model[0].weight]  # too small to be packed
        with pytest.warns(UserWarning, match=f"looks for '{key}'.*state='exact'"):
            assert not look(optimizer.state[model[2].weight], key)
    torch.save(entry := optimizer.state[model[2].weight], tmp_path / "entry.pt")
    assert_same(dict(torch.load(tmp_path / "entry.pt")), dict(entry))
    assert len(tree_leaves(entry)) == len(tree_leaves(dict(entry)))
    run.detach()
    entry = optimizer.state[model[2].weight]
    assert type(entry) is dict and key in entry


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_loading_the_optimizers_own_state_is_no_edit(state):
    (run, model, optimizer), (unbroken, twin, _) = start(state=state), start(state=state)
    for seed in range(6):
        train(run, model, [seed])
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # a warning is an error
    train(unbroken, twin, range(6))
    assert_same(run.export(), unbroken.export())
