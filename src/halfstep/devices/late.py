"""Act on a result of the device when it has reached the host, and do not wait for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.devices.streams import Reading


def moved_to(device: torch.device, value: Tensor) -> Tensor:
    """A small tensor on that device. Only a copy to the host waits."""
    return value.to(device, non_blocking=device.type != "cpu")


class Readings:
    """Tensors that are on their way to the host, each with what is then to be done."""

    def __init__(self) -> None:
        self._waiting: dict[Reading, Callable[[Tensor], object]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, value: Tensor, act: Callable[[Tensor], object]) -> None:
        """`act` gets the value on the host: at once if that needs no waiting, as on a CPU."""
        if (reading := Reading(value.detach())).has_arrived():
            act(reading.tensor())
        else:
            self._waiting[reading] = act

    def poll(self) -> None:
        """Act on those that have arrived."""
        for reading in [each for each in self._waiting if each.has_arrived()]:
            self._waiting.pop(reading)(reading.tensor())

    def finish(self) -> None:
        """Act on all. This may wait for them, but not for the work that was queued after them."""
        while self._waiting:
            reading = next(iter(self._waiting))
            value = reading.tensor()
            self._waiting.pop(reading)(value)
