"""The loss scale and the skipped steps of a whole run, in bounded memory.

A step only puts two scalars aside. Now and then they are folded into a fixed number of bins, on
their own device, so nothing waits for it. When the bins are full, neighbours merge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.devices.late import moved_to

_BINS = 512
_PENDING = 256


class Bin(NamedTuple):
    """The scales and the skips of a stretch of steps."""

    first: int  # counted from 1
    last: int
    lowest: float
    highest: float
    skipped: int


class ScaleHistory:
    """The bins, and the steps that are not yet in them."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Tensor | None]] = []
        self._folded, self._width = 0, 1  # in steps
        # The lowest scale is negated, so that one maximum serves both.
        self._extremes = torch.full((2, _BINS), -torch.inf, dtype=torch.float32, device="cpu")
        self._skipped = torch.zeros(_BINS, dtype=torch.int64, device="cpu")

    def note(self, applied: Tensor, scale: Tensor | None) -> None:
        self._pending.append((applied, scale))
        if len(self._pending) >= _PENDING:
            self._fold()

    def bins(self) -> list[Bin]:
        """This does wait for the device."""
        self._fold()
        (negated, highest), skipped = self._extremes.tolist(), self._skipped.tolist()
        steps, width = self._folded, self._width
        return [
            Bin(start + 1, min(start + width, steps), -negated[i], highest[i], skipped[i])
            for i, start in enumerate(range(0, steps, width))
        ]

    def _fold(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        device = pending[-1][0].device
        extremes, skipped = moved_to(device, self._extremes), moved_to(device, self._skipped)
        end = self._folded + len(pending)
        while end > _BINS * self._width:
            self._width *= 2
            extremes, skipped = extremes.view(2, -1, 2).amax(2), skipped.view(-1, 2).sum(1)
            extremes = torch.cat([extremes, torch.full_like(extremes, -torch.inf)], 1)
            skipped = torch.cat([skipped, torch.zeros_like(skipped)])
        one = extremes.new_ones(())
        applied = torch.stack([moved_to(device, flag) for flag, _ in pending])
        scales = torch.stack(
            [one if s is None else moved_to(device, s).float() for _, s in pending]
        )
        places = torch.arange(self._folded, end, device=device) // self._width
        both = torch.stack([-scales, scales])
        self._extremes = extremes.scatter_reduce(1, places.expand(2, -1), both, "amax")
        self._skipped = skipped.index_add(0, places, (~applied).long())
        self._folded = end
