"""Muon on a device: it never waits, stays within its count, and can be offloaded."""

import pytest
import simulated
import torch
from muon.jobs import in_fp64, optimizers_for
from offload.jobs import Model
from support import Calls, assert_same, dot, prepare, relative_error

from halfstep import devices, internals
from halfstep.run.api import engine_of


def problem(state, precision="fp16", shape=(130, 40)):
    values = torch.randint(-64, 65, (4, *shape), generator=torch.Generator().manual_seed(0)) / 64
    model = Calls(dot().function, w=values[0] / 8).cuda()
    optimizer = torch.optim.Muon(model.parameters(), 0.02)
    return prepare(model, optimizer, precision, state=state), model, values[0] / 8, values[1:]


@pytest.mark.parametrize("has_bf16", [True, False])
@pytest.mark.parametrize("state", ["exact", "compact"])
def test_skipped_steps_never_wait_and_leave_no_trace(state, has_bf16, kernels, monkeypatch):
    monkeypatch.setattr(devices, "lacks_bf16", lambda _: not has_bf16)
    results = []
    for factors in ([1], [torch.inf, 1]):
        run, model, weight, grads = problem(state)
        for grad in grads.cuda():
            for factor in factors:
                run.backward(model(grad * factor))
                with simulated.never_waiting():
                    step = run.step()
                assert step.applied == (factor == 1)
        results.append((run.export()["w"].cpu(), run.state_dict()["optimizers"]))
    assert_same(results[1], results[0])
    assert relative_error(results[0][0] - weight, in_fp64(weight, grads, 0.02)[0] - weight) < 0.04


@pytest.mark.simulated
def test_tritons_stages_have_the_bits_of_the_other_back_ends(monkeypatch):
    pytest.importorskip("triton")

    def trained():
        run, model, _, grads = problem("compact", "bf16")
        for grad, factor in zip(grads.cuda(), (1, torch.nan, 1), strict=True):
            run.backward(model(grad * factor))
            run.step()
        return run.export(), run.state_dict()["optimizers"]

    with simulated.triton():
        found = trained()
    monkeypatch.setenv("HALFSTEP_KERNELS", "reference")
    assert_same(found, trained())


@pytest.mark.parametrize("shape", [(128, 128), (256, 64)])
def test_the_temporaries_are_counted(shape, monkeypatch):
    monkeypatch.setattr("halfstep.optim.fused._try_room", lambda *_: None)  # it takes the count
    run, model, _, grads = problem("compact", "bf16", shape)
    for grad in grads.cuda():
        run.backward(model(grad))
        with simulated.counting() as counted:
            run.step()
    assert counted.peak == pytest.approx(engine_of(run).footprint(grad.device).update, rel=0.1)


@pytest.mark.skipif(not internals.can_swap_memory(), reason="needs a newer torch")
@pytest.mark.parametrize("where", ["cpu", "folder"])
def test_offloading_changes_no_bit(where, tmp_path):
    outcomes = []
    for more in ({}, {"offload": "cpu" if where == "cpu" else tmp_path / "offload"}):
        model = Model(width=64, depth=4)
        optimizers = optimizers_for(model, ns_steps=1)
        run = prepare(model, optimizers, state="compact", device="cuda", memory="min", **more)
        torch.manual_seed(1)
        with simulated.counting() as counted:
            for factor in (1, torch.inf, 1):
                run.backward(model(torch.arange(16).cuda()).float().square().mean() * factor)
                run.step()
        assert counted.races == 0
        outcomes.append((run.export(), run.state_dict()["optimizers"]))
    assert engine_of(run).offload.placement.away
    assert_same(outcomes[1], outcomes[0])
