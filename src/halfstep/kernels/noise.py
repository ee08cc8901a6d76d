"""The random bits of stochastic rounding, in plain torch.

They are a hash of counters, so every back end, rank and resumed run draws the same ones. Each
element gets 32 bits a step: its second moment uses them from the top, its first moment bits 19 to
4, and its master those at the bottom.
"""

import torch
from torch import Tensor

# The multipliers of Chris Wellons's "lowbias32" hash, as int32.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B - 2**32


def draw(seed: int, step: Tensor, start: int, stop: int) -> Tensor:
    """As int32, for the elements [start, stop) of the tensor that `seed` stands for."""
    key = _mix(_mix(step.to(torch.int32)) + seed)
    return _mix(torch.arange(start, stop, device=step.device).to(torch.int32) + key)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16) & 0xFFFF) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * SECOND_MULTIPLIER
    return bits ^ (bits >> 16) & 0xFFFF
