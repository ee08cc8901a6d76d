"""A budget and the report count what a reentrant stock checkpoint makes again in backward."""

import re

import pytest
import torch
from memory.watching import allocator_peak, assert_same
from support import Calls
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep

MIB = 2**20
WIDE = 16  # times as wide as the stream are the checkpointed blocks
SLACK = 1.4  # a product is counted with a copy of its operands, which these do not need


def model_of(calls, width):
    def forward(m, x):
        x = m.stem(x)
        for each in calls:
            block = m.blocks[abs(each)]
            x = checkpoint(block, x, use_reentrant=True) if each < 0 else block(x)
        return x.square().mean()

    def block(inner):
        return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))

    torch.manual_seed(0)
    blocks = [block(width * (WIDE if -i in calls and i else 2)) for i in range(8)]
    return Calls(forward, stem=nn.Linear(width, width), blocks=nn.ModuleList(blocks))


def train(calls, memory, rows=4096, width=32):
    """The run, and the most that a step after the first has held, with the weights."""
    model = model_of(calls, width)
    run = halfstep.prepare(
        model, torch.optim.SGD(model.parameters()), precision="fp32", memory=memory
    )

    def step():
        run.backward(model(torch.randn(rows, width)))
        run.step()

    step()
    return run, allocator_peak(step) + sum(each.nbytes for each in model.parameters())


def least_budget(calls, **sizes):
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        train(calls, "8MiB", **sizes)
    return float(re.search(r"needs at least ([\d.]+) MiB", str(refusal.value))[1]) * MIB


LAST = (0, 1, 2, 3, 4, 5, 6, -7)


def test_the_plan_leaves_room_for_the_checkpoint():
    budget = 42 * MIB
    (free, whole), (run, peak) = train(LAST, None), train(LAST, f"{budget}B")
    assert train(LAST, "min")[1] < peak <= budget < whole
    assert_same(run.export(), free.export())


@pytest.mark.parametrize(
    ("calls", "sizes"),
    [
        (LAST, {}),
        ((-1, -2, -3, -4, -5, -6, -7), {}),
        ((-1, 1, -1, -1, 2, -1), {"rows": 256, "width": 128}),
    ],
    ids=["one", "all", "shared weights"],
)
def test_the_least_budget_is_what_the_step_takes(calls, sizes):
    peak = train(calls, "min", **sizes)[1]
    assert peak <= least_budget(calls, **sizes) <= SLACK * peak


@pytest.mark.parametrize("memory", [None, "min"])
def test_the_report_has_its_peak(memory):
    run, peak = train(LAST, memory)
    assert peak <= run.report().measured_peak <= SLACK * peak
