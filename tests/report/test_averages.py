"""A moving average is counted by the report, the budget and a plan."""

import pytest
import torch
from memory.watching import allocator_peak
from torch import nn

import halfstep

WIDTH = 1024
IN_FP32 = 4 * 3 * WIDTH**2


def start(precision="bf16", **options):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters())
    run = halfstep.prepare(model, optimizer, precision=precision, **options)
    return run, (model, lambda: model(torch.ones(2, WIDTH)).float().sum(), optimizer)


@pytest.mark.parametrize(("precision", "state"), [("bf16", "exact"), ("fp16", "compact")])
def test_the_report_and_a_plan_give_the_allocators_peak(precision, state, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    found = []

    def train():
        run, job = start(precision, state=state, scaler=halfstep.LossScaler(init_scale=1.0))
        run.average(0.9)
        for _ in range(2):
            run.backward(job[1]())
            assert run.step().applied
        found.extend((run, job))

    peak, (run, job) = allocator_peak(train), found
    report, plan = run.report(), halfstep.plan(*job, precision=precision, state=state)
    assert report.bytes.averages == plan.bytes.averages == IN_FP32
    assert 0.98 * peak < report.measured_peak < 1.12 * peak
    assert 0.98 * peak < plan.peak < 1.12 * peak
    assert "averages" in str(report) and "averages" in str(plan)
    assert "averages" not in str(start()[0].report())


def test_a_budget_counts_it():
    run, (_, closure, _) = start(memory=2 * IN_FP32)
    run.backward(closure())
    run.step()
    with pytest.warns(UserWarning, match="cannot be met with any batch"):
        run.average(0.9)
    with pytest.raises(torch.OutOfMemoryError, match="cannot be met"):
        run.backward(closure())


def test_a_plan_offloads_it_as_the_run_does(tmp_path):
    run, job = start(offload=tmp_path)
    run.average(0.9)
    run.backward(job[1]())
    plan = halfstep.plan(*job, precision="bf16", offload=tmp_path)
    assert plan.offloaded.state == run.report().offloaded.state == IN_FP32 * 3 // 2
