"""Muon's state: its size, its files, and the room that its update takes."""

import copy
from pathlib import Path

import pytest
import torch
from memory.watching import allocator_peak
from muon.jobs import optimizers_for, start, train, train_stock
from problem import Net
from support import Calls, assert_same, dot, prepare, relative_error
from torch import nn
from torch.optim import Muon

import halfstep
from halfstep.run.api import engine_of

DATA = Path(__file__).with_name("data")


def momenta(optimizer):
    return [optimizer.state[w]["momentum_buffer"] for w in optimizer.param_groups[0]["params"]]


def stack(depth=4, width=256):
    layers = (nn.Linear(*[width, 2 * width][:: (-1) ** i], bias=False) for i in range(depth))
    model = nn.Sequential(*layers)
    return model, lambda: model(torch.ones(2, width)).float().square().mean()


def test_a_parameter_takes_at_most_six_bytes_and_a_quarter(stored):
    model, loss = stack(2, 64)
    optimizer = Muon(model.parameters())
    run = prepare(model, optimizer, stored, state="compact")
    run.backward(loss())
    run.step()
    run.backward(loss())
    held = [t for w in model.parameters() for t in (w, w.grad)]
    held += [t for entry in optimizer.state_dict()["state"].values() for t in entry.values()]
    size = sum(t.nbytes for t in held if isinstance(t, torch.Tensor))
    assert 6 < size / sum(w.numel() for w in model.parameters()) <= 6.25


@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.sampled
def test_it_resumes_bit_for_bit(state, stored, tmp_path):
    run, model, optimizer = start(stored, state=state)
    train(run, model, range(2))
    run.save(tmp_path / "run.pt")
    dicts = copy.deepcopy([each.state_dict() for each in (model, *run._given[1])])
    train(run, model, range(2, 4))
    for by_file in (True, False):
        resumed, other, its_optimizer = start(stored, seed=1, state=state)
        if by_file:
            resumed.load(tmp_path / "run.pt")
        else:
            for each, saved in zip((other, *resumed._given[1]), dicts, strict=True):
                each.load_state_dict(saved)
        train(resumed, other, range(2, 4))
        assert_same(resumed.export(), run.export())
        assert_same(its_optimizer.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_state_dicts_pass_to_stock_muon_and_back(state):
    limit = 0.02 if state == "compact" else 1e-6
    plain = Net()
    theirs = optimizers_for(plain)
    train_stock(plain, theirs, range(2))
    run, model, optimizer = start(state=state)
    optimizer.load_state_dict(copy.deepcopy(theirs[0].state_dict()))
    assert ("momentum_codes" in optimizer.state[model.blocks[0].up.weight]) == (state == "compact")
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    run.step()
    if state == "compact":
        run.detach()
    expected = [0.95 * each.double() for each in momenta(theirs[0])]
    theirs[0].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert relative_error(momenta(theirs[0]), expected) < limit
    train_stock(plain, theirs, [2])


@pytest.mark.parametrize("kind", [Muon, torch.optim.SGD])
def test_stock_raises_on_compact_momentum_and_prepare_can_still_adopt_it(kind):
    model, loss = stack(1, 64)
    optimizer = kind(model.parameters(), 0.01, momentum=0.9)
    run = prepare(model, optimizer, "bf16-mixed", state="compact")
    run.backward(loss())
    run.step()
    plain = copy.deepcopy(model)
    theirs = kind(plain.parameters(), 0.01, momentum=0.9)
    theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    plain[0].weight.grad = torch.ones_like(plain[0].weight)
    with pytest.raises(RuntimeError, match="size"):
        theirs.step()
    theirs.zero_grad()
    prepare(plain, theirs, "bf16-mixed")
    run.detach()
    assert momenta(optimizer)[0].any()
    assert_same(momenta(theirs), momenta(optimizer))


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_a_file_from_when_muon_ran_its_own_step_still_loads(state):
    """It holds two steps in bf16. The other file has their gradients, and a third step's result."""
    grads, expected = torch.load(DATA / "own_step_expected.pt")
    model = Calls(dot().function, w=torch.zeros(grads[0].shape))
    run = prepare(model, Muon(model.parameters()), state=state)
    run.load(DATA / "own_step.pt")
    before = run.export()["w"]
    run.backward(model(grads[2].float()))
    run.step()
    assert relative_error(run.export()["w"] - before, expected - before) < 0.04


@pytest.mark.parametrize("way", ["our kernel", "torch's fp32", "reference"])
def test_the_temporaries_are_those_of_one_matrix_and_are_counted(way, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")  # oneDNN's scratch space varies by CPU
    monkeypatch.setenv("HALFSTEP_KERNELS", "reference" if way == "reference" else "numba")
    monkeypatch.setattr("halfstep.internals.cpu_suits_our_kernels", lambda: way != "torch's fp32")
    monkeypatch.setattr("halfstep.optim.fused._try_room", lambda *_: None)  # it takes the count
    peaks = []
    for depth in (1, 3):
        model, loss = stack(depth, 128)
        run = prepare(model, Muon(model.parameters(), ns_steps=2), state="compact")
        for _ in range(2):
            run.backward(loss())
            peak = allocator_peak(run.step)
        counted = engine_of(run).footprint(torch.device("cpu")).update
        assert peak < 1.02 * counted
        peaks.append(peak)
    if way != "reference":  # which joins small gradients for the norm, and is counted generously
        assert 0.6 * counted < peaks[1] < 1.05 * peaks[0]


@pytest.mark.parametrize("beside", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_plan_and_a_budget_count_them(beside, our_products, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    monkeypatch.setenv("HALFSTEP_KERNELS", "numba")

    def job():
        model, loss = stack(4)
        model.gain = nn.Parameter(torch.ones(()))
        optimizers = [Muon([layer.weight for layer in model], ns_steps=2), beside([model.gain])]
        return model, lambda: loss() * model.gain, optimizers

    def two_steps(**options):
        model, loss, optimizers = job()
        run = prepare(model, optimizers, **options)
        for _ in range(2):
            run.backward(loss())
            run.step()

    peak = allocator_peak(two_steps)
    assert halfstep.plan(*job(), precision="bf16").peak == pytest.approx(peak, rel=0.03)
    with pytest.warns(UserWarning, match="and the update"), pytest.raises(torch.OutOfMemoryError):
        two_steps(memory=int(0.95 * peak))


def test_a_lack_of_room_for_them_changes_nothing(monkeypatch):
    run, model, _ = start(state="compact")
    train(run, model, range(2))
    before = run.export()
    with monkeypatch.context() as patch:
        patch.setattr("halfstep.kernels.rules.muon._STAGE_BYTES", 1 << 46)
        with pytest.raises(RuntimeError, match="allocate"):
            train(run, model, [2])
    assert_same(run.export(), before)
    assert run.step().applied
