"""Learn that too many steps in a row were skipped, without making the host wait for a GPU."""

import torch
from torch import Tensor


class Reading:
    """The value of a scalar tensor as it is now. From CUDA it arrives later."""

    def __init__(self, value: Tensor) -> None:
        self._value, self._copied = value, None
        if value.is_cuda:
            self._value = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
            self._value.copy_(value, non_blocking=True)
            self._copied = torch.cuda.current_stream(value.device).record_event()

    def result(self) -> int | None:
        return int(self._value) if self._copied is None or self._copied.query() else None


class SkipWatch:
    """Keeps a bound on the device's count, and reads the count only when that meets the limit."""

    def __init__(self, skips: int) -> None:
        self._most = skips
        self._reading: Reading | None = None
        self._steps_since = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return SkipWatch, (self._most,)  # an event cannot be copied

    def reached(self, skips: Tensor, limit: int) -> bool:
        """Call it once a step. On CUDA the answer is late by the steps that the GPU is behind."""
        self._most += 1
        self._steps_since += 1
        if self._most < limit:
            return False
        if self._reading is None:
            self._reading, self._steps_since = Reading(skips), 0
        count = self._reading.result()
        if count is None:
            return False
        self._reading, self._most = None, count + self._steps_since
        return count >= limit and int(skips) >= limit  # the end of a run is worth one wait
