"""The plan of an offloaded run, against what such a run does."""

from dataclasses import astuple

import pytest
import torch
from torch import nn

import halfstep
from halfstep import internals

pytestmark = pytest.mark.skipif(not internals.can_swap_memory(), reason="offload= needs torch 2.13")
INPUTS = torch.ones(64, 256)


def stack():
    blocks = [nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(8)]
    model = nn.Sequential(*blocks)
    return (
        model,
        lambda: model(INPUTS).float().square().mean(),
        torch.optim.AdamW(model.parameters()),
    )


def report_of(micro_batches, **options):
    model, closure, optimizer = stack()
    run = halfstep.prepare(model, optimizer, **options)
    for _ in range(2):
        for _ in range(micro_batches):
            run.backward(closure())
        run.step()
    return run.report()


@pytest.mark.parametrize(("memory", "micro_batches"), [(None, 1), ("16MiB", 1), ("20MiB", 2)])
def test_the_plan_places_what_the_run_places(memory, micro_batches, tmp_path):
    options = {"precision": "bf16", "memory": memory, "offload": tmp_path / "state"}
    plan = halfstep.plan(*stack(), micro_batches=micro_batches, **options)
    assert not any(tmp_path.iterdir())
    report = report_of(micro_batches, **options)
    assert plan.fits and plan.offloaded.written > 0
    target, *sizes = astuple(report.offloaded)
    assert astuple(plan.offloaded) == (target, *(pytest.approx(each, rel=0.05) for each in sizes))
    assert plan.peak == pytest.approx(report.measured_peak, rel=0.08)
    assert plan.peak < 0.8 * halfstep.plan(*stack(), precision="bf16", memory="min").peak
    assert "blocks in use" in str(plan) and "blocks in use" in str(report)


@pytest.mark.filterwarnings("ignore:The memory budget of")
def test_a_budget_that_offloading_cannot_meet_gets_the_least_that_it_can(tmp_path):
    options = {"precision": "fp32", "offload": tmp_path}
    plan = halfstep.plan(*stack(), memory="1MiB", **options)
    assert not plan.fits and report_of(1, memory=plan.peak, **options).steps == 2
    with pytest.raises(torch.OutOfMemoryError):
        report_of(1, memory=int(0.97 * plan.peak), **options)


def test_nothing_leaves_a_budget_with_room_for_all(tmp_path):
    plan = halfstep.plan(*stack(), precision="fp32", memory="1GiB", offload=tmp_path)
    assert (plan.offloaded.stored, plan.offloaded.read) == (0, 0)
    assert plan.peak == pytest.approx(halfstep.plan(*stack(), precision="fp32").peak, rel=0.01)
