"""A resumed run is the run that was never stopped."""

import copy
import io
from pathlib import Path

import pytest
import torch
from support import (
    PRECISIONS,
    assert_same,
    dot,
    full_run,
    loss_of,
    mlp,
    prepare,
    python,
    train,
    train_plain,
    with_sgd,
)
from torch import nn

import halfstep


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, halfstep.optim.SGD, torch.optim.NAdam])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.sampled
def test_resuming_is_bit_identical(kind, steps, precision, arithmetic):
    run, model = full_run(precision, kind=kind)
    train(run, model, range(steps))
    state = run.state_dict()
    train(run, model, [7, 8])
    expected = run.state_dict()
    for resumed, twin in (full_run(precision, 1, kind), (run, model)):
        resumed.load_state_dict(state)
        train(resumed, twin, [7, 8])
        assert_same(resumed.state_dict(), expected)


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("then", ["backward", "overflow", "unscaled step"])
@pytest.mark.sampled
def test_resuming_halfway_through_a_step(calls, then, precision):
    def finish(run, model):
        if then != "unscaled step":
            run.backward(loss_of(model, 9) * (torch.nan if then == "overflow" else 1))
        assert run.step().applied is (then != "overflow")
        return run.state_dict()

    run, model = full_run(precision)
    train(run, model, range(2))
    for seed in range(calls):
        run.backward(loss_of(model, seed))
    if then == "unscaled step":
        run.unscale()
    state = through_a_file(run.state_dict())
    expected = finish(run, model)
    resumed, twin = full_run(precision, 1)
    resumed.load_state_dict(state)
    assert_same(finish(resumed, twin), expected)


@pytest.mark.slow
def test_resuming_in_a_new_process(tmp_path):
    expected = {}
    for precision in PRECISIONS:
        run, model = full_run(precision)
        train(run, model, range(3))
        run.save(tmp_path / precision, extra={"next": [3, 4]})
        train(run, model, [3, 4])
        expected[precision] = {**run.state_dict(), "extra": None}
    code = """
        import pathlib, sys
        from support import full_run, train

        for path in list(pathlib.Path(sys.argv[1]).iterdir()):
            run, model = full_run(path.name, seed=1)
            train(run, model, run.load(path)["next"])
            run.save(path)
    """
    python(code, tmp_path)
    assert_same({name: torch.load(tmp_path / name) for name in PRECISIONS}, expected)


@pytest.mark.parametrize("other", PRECISIONS)
def test_a_run_resumes_in_another_precision(other, stored):
    run, model = full_run(stored)
    train(run, model, range(2))
    resumed, twin = full_run(other, 1)
    resumed.load_state_dict(run.state_dict())
    assert_same(resumed.export(), run.export())
    assert train(resumed, twin, [2])[0].applied


def test_parameters_outside_the_model_and_lbfgs_resume(stored):
    def start():
        model, factor = mlp(), nn.Parameter(torch.ones(()))
        run = prepare(model, torch.optim.LBFGS([*model.parameters(), factor], max_iter=2), stored)

        def closure():
            run.backward(loss := loss_of(model) + (factor - 2) ** 2)
            return loss.detach()

        return run, closure

    (run, closure), (resumed, twin) = start(), start()
    run.step(closure)
    resumed.load_state_dict(through_a_file(run.state_dict()))
    run.step(closure)
    resumed.step(twin)
    assert_same(resumed.state_dict(), run.state_dict())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
@pytest.mark.parametrize(
    "order",
    [
        "prepare model optimizer",
        "prepare optimizer model",
        "model optimizer prepare",
        "optimizer model prepare",
        "model prepare optimizer",
        "optimizer prepare model",
    ],
)
@pytest.mark.sampled
def test_stock_saving_restores_masters_and_moments(order, kind, precision):
    model, twin = mlp(), mlp(1)
    ours, theirs = (kind(m.parameters(), lr=0.01) for m in (model, twin))
    run = prepare(model, ours, precision)
    train(run, model, range(2))
    saved = through_a_file({"model": model.state_dict(), "optimizer": ours.state_dict()})
    for action in order.split():
        if action == "prepare":
            resumed = prepare(twin, theirs, precision)
        else:
            (twin if action == "model" else theirs).load_state_dict(saved[action])
    assert_same(resumed.export(), run.export())
    train(run, model, [2])
    train(resumed, twin, [2])
    assert_same((resumed.export(), theirs.state_dict()), (run.export(), ours.state_dict()))


def test_weights_loaded_after_prepare_reach_the_masters(precision):
    model, other = mlp(), mlp(1).state_dict()
    run = with_sgd(model, precision)
    model.load_state_dict(other)
    assert_same(run.export(), other)
    model[0].load_state_dict({"bias": torch.ones(16).bfloat16()}, strict=False)
    assert_same(run.export(), {**other, "0.bias": torch.ones(16)})


def test_remainders_of_other_weights_are_not_applied(stored):
    model = dot(1.0001)
    optimizer = torch.optim.SGD(model.parameters())
    run = prepare(model, optimizer, stored)
    saved = copy.deepcopy(optimizer.state_dict())
    model.load_state_dict({"w": torch.tensor([2.0]).to(model.w.dtype)})
    optimizer.load_state_dict(saved)
    assert run.export()["w"] == 2


def test_export_and_state_dict_are_copies(precision):
    run, model = full_run(precision)
    train(run, model, [0])
    taken = (run.export(), run.state_dict())
    expected = copy.deepcopy(taken)
    train(run, model, [1])
    assert_same(taken, expected)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_file_that_names_the_owner_of_its_random_state_still_loads(rank, monkeypatch):
    """Rank 0 of a run with seed 5 saved it, with its next draw as `extra`. Never write it again."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    path, run = Path(__file__).parent / "data" / "version_1_random.pt", prepare(dot())
    assert torch.load(path)["random"].keys() == {"cpu", "cuda", "rank", "devices"}
    for seed in (5, 6):
        torch.manual_seed(seed)
        following = run.load(path)
        assert torch.equal(torch.rand(4, device="cpu"), following) == (rank == 0 or seed == 5)


def test_a_file_of_format_version_1_still_loads_and_trains():
    """It holds three bf16 steps of the run that is built here. Never write it again."""

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 4))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    path = Path(__file__).parent / "data" / "version_1.pt"
    model, optimizer, scheduler = build(1)
    run = halfstep.prepare(model, optimizer, precision="bf16", scheduler=scheduler)
    assert run.load(path) == {"steps": 3}
    assert torch.load(path)["version"] == 1
    assert_same(run.export(), torch.load(path)["models"][0])
    train(run, model, [3, 4])
    plain, optimizer, scheduler = build(0)
    for seed in range(5):
        train_plain(plain, optimizer, [seed])
        scheduler.step()
    torch.testing.assert_close(run.export(), plain.state_dict(), rtol=0, atol=3e-3)
