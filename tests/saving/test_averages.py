"""Moving averages are saved and loaded with their run."""

import pytest
import torch
from averaging import snapshot
from support import assert_same, full_run, mlp, prepare, train, unchanged
from torch import nn

DECAYS = (0.9999, lambda step: step / (step + 3))


def averaged(precision="bf16", seed=0, decays=DECAYS):
    run, model = full_run(precision, seed)
    return run, model, [run.average(decay) for decay in decays]


@pytest.mark.parametrize("asked_before", [0, 1, 2])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-mixed"])
@pytest.mark.sampled
def test_they_resume_bit_for_bit_whenever_they_are_asked_for(precision, asked_before, tmp_path):
    run, model, averages = averaged(precision)
    train(run, model, range(3))
    run.save(tmp_path / "run.pt")
    saved = run.state_dict()
    train(run, model, range(3, 6))
    expected = run.state_dict(), list(map(snapshot, averages))
    run, model, averages = averaged(precision, 1, DECAYS[:asked_before])
    run.load(tmp_path / "run.pt")
    assert_same(run.state_dict(), saved)
    averages += map(run.average, DECAYS[asked_before:])
    train(run, model, range(3, 6))
    assert_same((run.state_dict(), list(map(snapshot, averages))), expected)


def test_a_file_without_them_is_as_before_and_starts_them_again():
    plain, model = full_run("bf16")
    train(plain, model, range(2))
    saved = plain.state_dict()
    assert saved["version"] == 1 and "averages" not in saved
    run, model, averages = averaged(seed=1)
    train(run, model, range(2))
    with unchanged(run), pytest.raises(UserWarning, match="start again"):
        run.load_state_dict(saved)
    with pytest.warns(UserWarning, match="start again"):
        run.load_state_dict(saved)
    assert_same(list(map(snapshot, averages)), [plain.export()] * 2)
    assert run.state_dict()["averages"][1]["steps"] == [0]


def test_one_that_nobody_asks_for_is_dropped_with_a_warning():
    saved = averaged()[0].state_dict()
    run, model = full_run("bf16")
    without = run.state_dict()
    run.load_state_dict(saved)
    run.load_state_dict(without)
    assert_same(run.state_dict(), without)
    run.load_state_dict(saved)
    with pytest.warns(UserWarning, match="is dropped"):
        train(run, model, [0])
    assert run.state_dict()["version"] == 1 and not run.report().bytes.averages


FAULTS = {
    "no list": lambda state: state.pop("averages"),
    "no steps": lambda state: state["averages"][1].update(steps=[]),
    "a shape": lambda state: state["averages"][1]["weights"].update({"4.bias": torch.ones(3)}),
    "a buffer": lambda state: state["averages"][1]["buffers"].update(other=torch.ones(3)),
    "the optimizer": lambda state: state["optimizers"][0]["state"]["param_groups"][0][
        "params"
    ].pop(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_state_that_does_not_fit_changes_nothing(fault):
    saved = averaged()[0].state_dict()
    FAULTS[fault](saved)
    run, model, _ = averaged(seed=1, decays=DECAYS[:1])
    train(run, model, [0])
    with unchanged(run), pytest.raises(ValueError):
        run.load_state_dict(saved)


def adapter(unfrozen=False):
    model = mlp()
    model.insert(0, nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 8)).requires_grad_(unfrozen))
    run = prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    return run, model, run.average(0.5)


def test_a_frozen_base_stays_out_of_the_file(tmp_path):
    run, model, average = adapter()
    train(run, model, range(2))
    run.save(path := tmp_path / "run.pt", frozen=False)
    assert path.stat().st_size < model[0][0].weight.nbytes / 2
    resumed, _, found = adapter()
    resumed.load(path)
    assert_same(snapshot(found), snapshot(average))


def test_a_weight_may_be_frozen_in_only_one_of_the_runs():
    for unfrozen in (False, True):
        run, model, average = adapter(unfrozen)
        train(run, model, range(2))
        other, _, found = adapter(not unfrozen)
        other.load_state_dict(run.state_dict())
        assert_same(snapshot(found), {k: v.float() for k, v in snapshot(average).items()})
