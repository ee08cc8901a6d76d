"""Pinned host memory in the shape of a device's storages, and copies to and from it.

Under unified addressing a CUDA kernel reads and writes pinned memory by its host address, across
the bus. So a tensor on such a storage is as valid as any other, and only slower.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep.devices.streams import synchronize
from halfstep.internals.addresses import storage_at
from halfstep.internals.swaps import swap_memory

_OWNER = "halfstep.owner"  # on a storage, so that its memory lasts as long as it does
_ALIGNMENT = 512  # as the device's allocator has it: kernels, and so bits, depend on alignment
_GROWTH = 16  # beyond what was expected, a new slab has this share of all so far, inverted
_LARGEST_SLAB = 1 << 32  # unless one tensor needs more


def can_address_host(device: torch.device) -> bool:
    return device.type == "cuda"


class Lease:
    """A stretch of a pool. It goes back when this object ends, and keeps the pool until then.

    Attributes:
        on_host: The same bytes as a CPU tensor, for a `Lane`. The host itself must not use them.
    """

    def __init__(self, pool: "Pool", on_host: Tensor) -> None:
        self._pool, self.on_host = pool, on_host

    def storage(self) -> UntypedStorage:
        """One of the device. It must not outlive the lease."""
        return storage_at(self.on_host.data_ptr(), len(self.on_host), self._pool.device)


class Pool:
    """Cuts leases from a few large slabs of pinned memory.

    Torch rounds each pinned allocation up to a power of two. It would also hand a freed one to the
    host while kernels still use it, since it knows only of copies. Here a freed stretch goes to the
    device alone, in the order of its stream.

    Attributes:
        expected: The bytes that will be leased at once. It chooses the sizes of the slabs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.expected = device, 0
        self._slabs: list[Tensor] = []
        self._unused: list[Tensor] = []  # the end of each slab
        self._freed: dict[int, list[Tensor]] = defaultdict(list)  # by size
        weakref.finalize(self, _free, device, self._slabs).atexit = False

    def lease(self, size: int) -> Lease:
        """Of so many bytes, which hold anything."""
        rounded = size + -size % _ALIGNMENT
        freed = self._freed[rounded]
        stretch = freed.pop() if freed else self._cut(rounded)
        lease = Lease(self, stretch[:size])
        weakref.finalize(lease, freed.append, stretch).atexit = False
        return lease

    def _cut(self, size: int) -> Tensor:
        while not (fitting := [i for i, rest in enumerate(self._unused) if len(rest) >= size]):
            self._grow(size + _ALIGNMENT)
        index = min(fitting, key=lambda each: len(self._unused[each]))
        stretch, self._unused[index] = self._unused[index].tensor_split([size])
        return stretch

    def _grow(self, least: int) -> None:
        held = sum(map(len, self._slabs))
        wanted = min(max(self.expected - held, held // _GROWTH, 1), _LARGEST_SLAB)
        size = 1 << max(wanted.bit_length() - 1, (least - 1).bit_length())
        with torch.cuda.device(self.device):  # or another device might get a context
            slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._slabs.append(slab)
        self._unused.append(slab[-slab.data_ptr() % _ALIGNMENT :])


def _free(device: torch.device, slabs: list[Tensor]) -> None:
    if slabs:
        synchronize(device)
        slabs.clear()


class Lane:
    """A side stream for copies in one direction."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Once the work queued so far is done. Keep both alive until `wait` has the result."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, ticket: Any) -> None:
        """Hold back the device's later work, not the host, until that copy is complete."""
        torch.cuda.current_stream(self._device).wait_event(ticket)


class Feed:
    """Brings pageable tensors to the device, while it still works on the last ones.

    The copies are allocated on a side stream, so they need not wait for the current one. The host
    waits instead, until the device is at most one call behind: that bounds the memory of both.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._before_last: Any = None  # the event for all that came before the last call
        self._nothing: Lease | None = None

    def bring(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies of dense tensors, for the current stream. They have the same strides."""
        current = torch.cuda.current_stream(self._device)
        if self._before_last is not None:
            self._before_last.synchronize()
        self._before_last, copies = current.record_event(), []
        if not all(tensor.is_cpu for tensor in tensors):
            self._stream.wait_stream(current)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for tensor in tensors:
                if tensor.is_cpu:  # torch keeps pinned memory until its copy is complete
                    tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
                copy = torch.empty_like(tensor, device=self._device)
                copies.append(copy.copy_(tensor, non_blocking=True))
                copy.record_stream(current)
        current.wait_stream(self._stream)
        return copies

    def free(self, storage: UntypedStorage) -> None:
        """It keeps its size, and reads as NaN in every dtype, from host memory that many share."""
        size = storage.nbytes()
        if self._nothing is None or len(self._nothing.on_host) < size:
            self._nothing = Pool(self._device).lease(size)
            self._nothing.on_host.fill_(0xFF)  # no kernel has had it yet
        vars(storage)[_OWNER] = lease = self._nothing
        swap_memory(storage, storage_at(lease.on_host.data_ptr(), size, self._device))


class Relay:
    """Keeps a store's work in one order, though a model may run its blocks on several streams."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, torch.cuda.current_stream(device)
        self._has_switched = False

    def take_over(self) -> None:
        """The current stream goes on from where the last one is."""
        if (current := torch.cuda.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last, self._has_switched = current, True

    def retire(self, data: Tensor) -> None:
        """It is about to be freed, and may have been allocated on another stream than this."""
        if self._has_switched:
            data.record_stream(self._last)
