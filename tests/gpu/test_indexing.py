"""On a device, operations by index neither wait for it nor launch more as they grow."""

import pytest
import simulated
import torch
from support import prepare
from torch import nn


def routed(hidden, rows):
    """What each expert of a mixture does."""
    return torch.zeros_like(hidden).index_add_(0, rows, hidden[rows])


def step(tokens, named):
    """A function that runs it, the leaf, and how often each row is named."""
    hidden = torch.ones(tokens, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    rows, slope = torch.randint(tokens, (named,)).cuda(), torch.ones_like(hidden)
    rows[:700] = 5
    run = prepare(nn.Linear(1, 1).cuda(), None, "bf16")

    def work():
        with run.autocast():
            total = routed(hidden, rows)
        total.backward(slope)
        return total

    return work, hidden, rows.cpu().bincount(minlength=tokens).bfloat16()


@pytest.mark.parametrize(("tokens", "named"), [(17_000, 1000), (5000, 5000), (500, 17_000)])
def test_routing_sums_in_fp32_without_waiting(tokens, named):
    work, hidden, counts = step(tokens, named)
    with simulated.never_waiting():
        total = work()
    assert torch.equal(total[:, 0].cpu(), counts)
    assert torch.equal(hidden.grad[:, -1].cpu(), counts)


@pytest.mark.parametrize(("tokens", "named"), [(17_000, 1000), (5000, 5000), (500, 17_000)])
def test_routing_takes_few_launches_and_less_memory_than_fp32(tokens, named):
    work, _, _ = step(tokens, named)
    with simulated.counting() as counted:
        work()
    assert counted.launches <= 40
    # In fp32: the total and the gradient, and the rows that were read or their gradient.
    assert counted.peak < 4 * 64 * (2 * tokens + named)
