"""The rule of a moving average rounds to a neighbour of the true value, with no bias."""

import importlib.util

import pytest
import torch
from support import assert_same

from halfstep.kernels import Kernels, Slot
from halfstep.kernels.rules.average import Blend

BACK_ENDS = ["reference", "numba", *["triton"] * bool(importlib.util.find_spec("triton"))]


def blended(start, target, steps, decay=0.9999, device="cpu"):
    value, kernels = start.to(device, copy=True), Kernels()
    slot, one = Slot(value, None, target.to(device), (), None), torch.ones((), device=device)
    for step in range(steps):
        kernels.update(Blend.at(step, decay), [slot], one, one.bool())
    return value.cpu()


def problem():
    """Powers of two have a nearer neighbour on one side."""
    start = torch.cat([torch.tensor([1.0, -1.0, 0.5, 2.0**-20]).repeat(64), torch.randn(300)])
    return start, start * (1 + 1e-3 * torch.randn(len(start)))


def test_increments_below_the_last_bit_add_up():
    start, target = problem()
    exact = torch.lerp(start.double(), target.double(), 1 - 0.9999**2000)
    bits = (blended(start, target, 2000) - exact).abs() / (start.abs() * 2.0**-23)
    assert bits.max() < 8  # random thresholds would leave about 20 in a typical one


@pytest.mark.parametrize("decay", [0, 0.9999])
def test_every_back_end_stores_the_same_bits(decay, monkeypatch):
    start, target = problem()
    start[:3] = target[1:4] = torch.tensor([torch.inf, -torch.inf, -torch.inf])
    results = []
    for back_end in BACK_ENDS:
        monkeypatch.setenv("HALFSTEP_KERNELS", back_end)
        device = "cuda" if back_end == "triton" and torch.cuda.is_available() else "cpu"
        results.append(blended(start, target, 3, decay, device))
    assert_same(results[1:], results[:-1])
    assert_same(results[0][:4], target[:4])
    assert_same(blended(start, start, 3, decay), start)
