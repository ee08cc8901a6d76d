"""Learn that too many steps in a row were skipped, without making the host wait for a GPU."""

from torch import Tensor

from halfstep.devices.streams import Reading


class SkipWatch:
    """Keeps a bound on the device's count, and reads the count only when that meets the limit.

    Pickles of version 1 name this class.
    """

    def __init__(self, skips: int) -> None:
        self._most = skips
        self._reading: Reading | None = None
        self._steps_since = 0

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
