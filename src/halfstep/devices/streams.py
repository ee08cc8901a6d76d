"""Work that runs beside the host: waiting for it, reading its results late, and side streams."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

_MOST_PINNED_PIECES = 4
_SMALLEST_PINNED_PIECE = 1 << 16  # bytes


def synchronize(device: torch.device) -> None:
    """Wait until this device has done its work, whichever is the current one."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


class Reading:
    """The value of a tensor as it is now. From CUDA it arrives later."""

    def __init__(self, value: Tensor) -> None:
        self._value, self._copied = value, None
        if value.is_cuda:
            self._value = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True)
            self._value.copy_(value, non_blocking=True)
            self._copied = torch.cuda.current_stream(value.device).record_event()

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> int | None:
        """That of a scalar, if it has arrived."""
        return int(self._value) if self.has_arrived() else None

    def tensor(self) -> Tensor:
        """On the host. If it has not arrived, this waits for it, but not for later work."""
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._value.cpu()


class Link(Protocol):
    """Copies between one device and the host, beside the device's other work."""

    def to_host(self, data: Tensor) -> tuple[Any, Any]:
        """Copy flat bytes once the work queued so far is done.

        Returns the copy, as one tensor or several, and a ticket for `wait`.
        """

    def to_device(self, copy: Any) -> tuple[Tensor, Any]: ...

    def wait(self, ticket: Any) -> None:
        """Hold back the device's later work, not the host, until that copy is complete."""


class _CudaLink:
    """A `Link` on a side stream, through pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def to_host(self, data: Tensor) -> tuple[Any, Any]:
        sizes = _pinned_pieces(len(data))
        copy = [torch.empty(n, dtype=data.dtype, device="cpu", pin_memory=True) for n in sizes]
        return copy, self._copy(copy, data.split(sizes), data)

    def to_device(self, copy: Any) -> tuple[Tensor, Any]:
        sizes = [len(piece) for piece in copy]
        data = torch.empty(sum(sizes), dtype=copy[0].dtype, device=self._device)
        return data, self._copy(data.split(sizes), copy, data)

    def wait(self, ticket: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(ticket)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], whole: Tensor) -> Any:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        # In case the copy is abandoned, and its memory freed, before anybody waits.
        whole.record_stream(self._stream)
        return self._stream.record_event()


def _pinned_pieces(size: int) -> list[int]:
    """Torch rounds a pinned block up to a power of two, so all but the last of these are one."""
    pieces: list[int] = []
    while size > _SMALLEST_PINNED_PIECE and len(pieces) < _MOST_PINNED_PIECES - 1:
        pieces.append(1 << (size.bit_length() - 1))
        size -= pieces[-1]
    return [*pieces, size] if size else pieces


def link_to(device: torch.device) -> Link | None:
    if device.type == "cpu":
        return None  # already there
    if device.type != "cuda":
        raise RuntimeError(f"offload=True works on CUDA, not on {device.type}. Leave it out.")
    return _CudaLink(device)
