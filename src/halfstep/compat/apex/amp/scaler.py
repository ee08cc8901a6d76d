"""apex's view of a loss scale: Python numbers that programs assign, moved by the core's rule.

The class's path and attribute names are those in the files that `FP16_Optimizer` wrote.
"""

import math

import torch

from halfstep.scaling.schedule import Schedule, advance


def advance_numbers(
    scale: float, good: int, overflow: bool, factor: float, window: int, bounds: tuple[float, float]
) -> tuple[float, int]:
    """The scale and the count of good passes after one more, in Python's own precision."""
    schedule = Schedule(factor, 1 / factor, window, 1, *bounds)
    state = torch.tensor([scale, good, 0], dtype=torch.float64, device="cpu")
    finite = torch.tensor(not overflow, device="cpu")
    new_scale, new_good, _ = advance(schedule, state[0], state[1], state[2], finite)
    return new_scale.item(), int(new_good)


class LossScaler:
    """The static or dynamic scale of one loss."""

    _scale_factor = 2.0  # apex's files lack it

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._loss_scale = min(max_loss_scale, init_scale) if self.dynamic else float(loss_scale)
        self._unskipped = 0
        self._scale_factor, self._scale_seq_len = scale_factor, scale_window
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self.clear_overflow_state()

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        # Programs that do their own check put their flag here, and call `update_scale`.
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")

    def update_scale(self) -> bool:
        """Learn from one backward pass. Returns whether the step must be skipped."""
        if not self.dynamic:
            self._unskipped += 1
            return False
        overflow = self._has_overflow or bool(self._overflow_buf)
        factor, window = self._scale_factor, self._scale_seq_len
        bounds = self._min_loss_scale or -math.inf, self._max_loss_scale
        self._loss_scale, self._unskipped = advance_numbers(
            self._loss_scale, self._unskipped, overflow, factor, window, bounds
        )
        return overflow
