"""Work that runs beside the host: waiting for it, reading its results late, and side streams."""

from typing import Any, Protocol

import torch
from torch import Tensor


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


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


class Link(Protocol):
    """Copies between one device and the host, beside the device's other work."""

    def to_host(self, data: Tensor) -> tuple[Tensor, Any]:
        """Start once the work queued so far is done. Returns the copy, and a ticket for `wait`."""

    def to_device(self, data: Tensor) -> tuple[Tensor, Any]: ...

    def wait(self, ticket: Any) -> None:
        """Hold back the device's later work, not the host, until that copy is complete."""


class _CudaLink:
    """A `Link` on a side stream, through pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def to_host(self, data: Tensor) -> tuple[Tensor, Any]:
        return self._copy(torch.empty(data.shape, dtype=data.dtype, pin_memory=True), data)

    def to_device(self, data: Tensor) -> tuple[Tensor, Any]:
        return self._copy(torch.empty_like(data, device=self._device), data)

    def wait(self, ticket: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(ticket)

    def _copy(self, target: Tensor, source: Tensor) -> tuple[Tensor, Any]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        # In case the copy is abandoned, and its memory freed, before anybody waits.
        (target if target.is_cuda else source).record_stream(self._stream)
        return target, self._stream.record_event()


def link_to(device: torch.device) -> Link | None:
    if device.type == "cpu":
        return None  # already there
    if device.type != "cuda":
        raise RuntimeError(f"offload=True works on CUDA, not on {device.type}. Leave it out.")
    return _CudaLink(device)
