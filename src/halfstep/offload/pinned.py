"""The store of a GPU: tensors wait in pinned host memory, and come to the device to be used.

A tensor keeps its device, and only the memory under its storage is swapped. That memory is always
valid for the current stream: a swap comes after the wait for the copy that it needs. So a use that
the schedule has not foreseen reads or writes across the bus, and gets the same result. The update
does just that, since it touches each byte once.

A device copy is freed only once the current stream has waited for every copy that uses it.
`record_stream` would leave that to the allocator, and memory would pile up while the host is ahead.
"""

import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from halfstep import devices, internals
from halfstep.devices.late import Readings
from halfstep.devices.pinned import Lane, Lease, Pool, Relay
from halfstep.kernels import checksums
from halfstep.memory import storages
from halfstep.memory.storages import as_bytes
from halfstep.offload.placement import Kind, Placement
from halfstep.offload.store import Store
from halfstep.tensors import size_name

_HOME = "halfstep.home"  # on the storage, so that the lease lasts as long as any view does
_TRIALS = 4  # early copies of each storage that are made twice, and compared
_SAMPLE = 512  # bytes of each later one that are compared


class _Home:
    """A storage's place on the host.

    Attributes:
        trials: How many of its early copies must still show that nothing writes it meanwhile.
        is_written_early: Whether one has shown otherwise. It is then copied only as it is used.
    """

    def __init__(self, lease: Lease, kind: Kind) -> None:
        self.lease, self.is_written_early = lease, False
        self.trials = 0 if kind is Kind.GRADIENT else _TRIALS  # a gradient is new at each step

    @property
    def needs_trial(self) -> bool:
        return self.trials > 0 or self.is_written_early

    def note_trial(self, differed: Tensor) -> None:
        self.trials -= 1
        self.is_written_early |= bool(differed)


class _Arrival(NamedTuple):
    """A copy to the device that is under way. Its storage is still at home."""

    copy: Tensor
    ticket: Any
    tensor: Tensor
    version: int


class PinnedStore:
    """A `Store`. A storage that it holds is at home, arriving, here or leaving."""

    in_flight = 2  # one block arrives, and one leaves
    borrowed: Container[Tensor] = frozenset()
    shelf: Store | None = None

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool, self._relay = device, Pool(device), Relay(device)
        self._inward, self._outward = Lane(device), Lane(device)
        self._arriving: dict[UntypedStorage, _Arrival] = {}
        self._here: dict[UntypedStorage, None] = {}
        self._leaving: dict[UntypedStorage, Any] = {}  # with their tickets, the oldest first
        self._window = 0
        self._room = 0  # for those that are leaving
        self._trials, self._was_overtaken = Readings(), False
        self._lock = threading.RLock()  # backward runs on the device's thread and on the caller's

    def open(self, weights: Sequence[Tensor], most: Callable[[], Placement]) -> None:
        """Nothing: `reserve` knows how much really leaves."""

    def reserve(self, placement: Placement) -> None:
        needed = sum(placement.stored.values())
        if needed > self._pool.expected:
            if needed > (capacity := devices.capacity(torch.device("cpu"))):
                raise MemoryError(
                    f"offload= needs {size_name(needed, round_up=True)} of the host's memory, "
                    f"which has {size_name(capacity)}. Raise memory=, use state='compact', or give "
                    "offload= a folder, which then takes frozen blocks and the optimizer's moments."
                )
            self._pool.expected = needed
        self._window = placement.window

    def zeros(
        self, kind: Kind, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor:
        with self._working():
            form = torch.empty_like(like, dtype=dtype, device="meta")
            form = form if shape is None else form.new_empty(shape)
            # A sum that is widened in its block's backward leaves with the block.
            is_in_use = kind is Kind.GRADIENT and like.untyped_storage() in self._here
            if is_in_use or not form.numel():
                return torch.zeros_like(form, device=self.device)
            home = _Home(self._pool.lease(form.nbytes), kind)
            storage = home.lease.storage()
            vars(storage)[_HOME] = home
            return storages.view(storage, storages.layout_of(form)).zero_()

    def adopt(self, tensor: Tensor, kind: Kind, *, final: bool = False) -> None:
        if tensor.device != self.device or not internals.has_own_memory(tensor):
            return
        storage = tensor.untyped_storage()
        # Memory that cannot be resized is not torch's own, and has other users.
        if _HOME not in vars(storage) and storage.resizable() and storage.nbytes():
            with self._working():
                home = _Home(self._pool.lease(storage.nbytes()), kind)
                self._send(storage, home)
                vars(storage)[_HOME] = home
                self._complete_departures(self._room)

    def restore(self, tensor: Tensor, kind: Kind | None = None) -> bool:
        if self.holds(tensor):
            with self._working():
                self.arrive()
                self._bring(self._held([tensor]))
                storage = tensor.untyped_storage()
                _was_written(storage)  # takes the mark off
                del self._here[storage], vars(storage)[_HOME]
        return True

    def holds(self, tensor: Tensor) -> bool:
        return internals.has_own_memory(tensor) and _HOME in vars(tensor.untyped_storage())

    def is_unwritten(self, tensor: Tensor) -> bool:
        return False  # nothing shows a kernel's write to the host's memory

    def prefetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        with self._working():
            for storage, tensor in self._held(tensors).items():
                if not _home_of(storage).is_written_early:
                    self._call(storage, tensor)

    def fetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        with self._working():
            self.arrive()
            held = self._held(tensors)
            used = sum(storage.nbytes() for storage in {*self._here, *held})
            # A block that fills the window with its gradients has it to itself.
            self._room = max(0, min(self._window // (self.in_flight + 1), self._window - 2 * used))
            self._bring(held)

    def _bring(self, held: dict[UntypedStorage, Tensor]) -> None:
        for storage in [storage for storage in held if storage in self._leaving]:
            self._outward.wait(self._leaving[storage])
            self._here[storage] = None
            del self._leaving[storage]
        self._complete_departures(self._room)
        for storage, tensor in held.items():
            self._call(storage, tensor)
        self._complete_arrivals(early=False)

    def arrive(self) -> None:
        with self._working():
            self._trials.poll()
            self._complete_arrivals(early=True)

    def release(self, tensors: Iterable[Tensor]) -> None:
        with self._working():
            self.arrive()
            self._dismiss([storage for storage in self._held(tensors) if storage in self._here])
            self._complete_departures(self._room)

    def settle(self) -> None:
        """All goes home. Until the next pass, addresses last, as the update's tables need."""
        with self._working():
            self._room = 0
            self.arrive()
            self._dismiss(list(self._here))
            self._complete_departures(0)

    def check(self) -> None:
        if self._was_overtaken:
            self._was_overtaken = False
            raise RuntimeError(
                "A block wrote through `.data` to a weight or gradient of another block while "
                "offload= was copying it to the device, so a recent pass used the old values. "
                "Write under torch.no_grad() without `.data`, and go back to the last checkpoint."
            )

    def _note_samples(self, differed: Tensor) -> None:
        self._was_overtaken |= bool(differed)

    def check_can_write(self) -> None:
        """Pinned memory is there once it is allocated."""

    def close(self) -> None:
        """What is at home stays valid, and its memory is freed with the last of it."""
        self.settle()
        self._pool = Pool(self.device)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, storages.unobserved(), torch.inference_mode(False):
            self._relay.take_over()
            yield

    def _held(self, tensors: Iterable[Tensor]) -> dict[UntypedStorage, Tensor]:
        return {tensor.untyped_storage(): tensor for tensor in tensors if self.holds(tensor)}

    def _call(self, storage: UntypedStorage, tensor: Tensor) -> None:
        """Start it on its way, if it is at home."""
        if not (storage in self._here or storage in self._arriving or storage in self._leaving):
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device=self.device)
            ticket = self._inward.copy(copy, _home_of(storage).lease.on_host)
            self._arriving[storage] = _Arrival(copy, ticket, tensor, internals.version(tensor))

    def _complete_arrivals(self, *, early: bool) -> None:
        """`early`: a block has run beside these copies, and may have written their originals.

        A write through `.data` moves no version counter, so the first copies are made again and
        compared, and the later ones are sampled.
        """
        samples: list[tuple[Tensor, Tensor]] = []
        for storage, (copy, ticket, tensor, version) in self._arriving.items() if early else ():
            home = _home_of(storage)
            if not home.needs_trial and internals.version(tensor) == version:
                self._inward.wait(ticket)
                samples.append((_sample_of(copy), _sample_of(as_bytes(storage))))
        if samples:
            copied, original = map(torch.cat, zip(*samples, strict=True))
            self._trials.add((copied != original).any(), self._note_samples)
        for storage, (copy, ticket, tensor, version) in list(self._arriving.items()):
            self._inward.wait(ticket)
            home = _home_of(storage)
            if early and home.needs_trial:
                before = checksums.of_dense(copy)
                copy.copy_(home.lease.on_host, non_blocking=True)
                self._trials.add((checksums.of_dense(copy) != before).any(), home.note_trial)
            elif internals.version(tensor) != version:
                copy.copy_(home.lease.on_host, non_blocking=True)
            self._here[storage] = None
            internals.swap_memory(storage, copy.untyped_storage())
            del self._arriving[storage]
            internals.mark_unwritten(as_bytes(storage))

    def _dismiss(self, present: list[UntypedStorage]) -> None:
        for storage in present:
            if _was_written(storage):
                self._send(storage, _home_of(storage))
            else:
                self._leave(storage)
            del self._here[storage]

    def _send(self, storage: UntypedStorage, home: _Home) -> None:
        data = as_bytes(storage)
        self._leaving[storage] = self._outward.copy(home.lease.on_host, data)
        internals.mark_unwritten(data)

    def _complete_departures(self, room: int) -> None:
        """Until those that are left fit into so many bytes."""
        size = sum(storage.nbytes() for storage in self._leaving)
        for storage, ticket in list(self._leaving.items()):
            if size <= room:
                return
            self._outward.wait(ticket)
            if _was_written(storage):
                _home_of(storage).lease.on_host.copy_(as_bytes(storage), non_blocking=True)
            self._leave(storage)
            del self._leaving[storage]
            size -= storage.nbytes()

    def _leave(self, storage: UntypedStorage) -> None:
        self._relay.retire(as_bytes(storage))
        internals.swap_memory(storage, _home_of(storage).lease.storage())


def _home_of(storage: UntypedStorage) -> _Home:
    return vars(storage)[_HOME]


def _sample_of(data: Tensor) -> Tensor:
    return data[:: len(data) // _SAMPLE | 1]  # an odd step meets every byte of a value


def _was_written(storage: UntypedStorage) -> bool:
    """Since it was marked, or it may have been. This sees writes through `.data` too."""
    return internals.was_written(as_bytes(storage))
