"""Raw storages, which the tape tracks in place of tensors, and ways to hold one until backward.

A storage is held where it is, or offloaded to the host. Offloaded inputs start for the host as the
region begins, so the copies overlap its work, and the device frees them as it ends. When backward
reaches a region, it prefetches the one that ran before.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import errors, internals
from halfstep.containers import tensors_in
from halfstep.devices.streams import Link, link_to

Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]  # offset, sizes, strides

PLAIN = (Tensor, nn.Parameter)
RECOMPUTED, OFFLOADED = "recomputed", "offloaded"  # what the report calls bytes that are not kept
_MARK, _OF_A_WEIGHT = "halfstep.offload", "halfstep.weight"
_SEARCH = 256  # backward nodes between two regions, at most

is_plain = internals.has_own_memory  # a storage and a layout then say all there is to say


def is_plain_view(tensor: Tensor) -> bool:
    """A quicker `is_plain`, for a tensor on a storage that a plain one has had."""
    return type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)


def has_storage(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided


def is_weight(tensor: Tensor) -> bool:
    base = internals.view_base(tensor)
    return type(base) is not Tensor and isinstance(base, nn.Parameter)  # the second is slow


def ids_of(tensors: Iterable[Tensor]) -> set[int]:
    """Of their storages."""
    return {id(tensor.untyped_storage()) for tensor in tensors if has_storage(tensor)}


def count_as_weight(storage: UntypedStorage) -> None:
    """A weight has it only while its block runs, so a list of the model's tensors would miss it."""
    vars(storage)[_OF_A_WEIGHT] = True


def counts_as_weight(storage: UntypedStorage) -> bool:
    return _OF_A_WEIGHT in vars(storage)


def layout_of(tensor: Tensor) -> Layout:
    return _shared(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.lru_cache(1024)
def _shared(dtype: torch.dtype, offset: int, sizes: torch.Size, strides: tuple[int, ...]) -> Layout:
    """Most layouts are equal, and copies that live until backward burden the garbage collector."""
    return dtype, offset, tuple(sizes), strides


def view(storage: UntypedStorage, layout: Layout) -> Tensor:
    dtype, offset, sizes, strides = layout
    return _blank(dtype, storage.device).new().set_(storage, offset, sizes, strides)


@functools.cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its `new` takes half the time of `torch.empty`."""
    with unobserved():
        return torch.empty(0, dtype=dtype, device=device)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return view(storage, (torch.uint8, 0, (storage.nbytes(),), (1,)))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return as_bytes(storage).clone().untyped_storage()


def private_copy(storage: UntypedStorage, tensor: Tensor) -> "Resident":
    """Of the storage, by way of a tensor that may well be all of it."""
    is_all = is_plain(tensor) and tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
    if not is_all or tensor.untyped_storage() is not storage:
        return Resident(copy_of(storage))
    return Resident(tensor.detach().clone().untyped_storage())


def same_bytes(first: UntypedStorage, second: UntypedStorage) -> bool:
    words, rest = divmod(first.nbytes(), 8)  # whole words compare faster
    parts = (torch.int64, 0, (words,), (1,)), (torch.uint8, 8 * words, (rest,), (1,))
    same_size = first.nbytes() == second.nbytes()
    return same_size and all(torch.equal(view(first, part), view(second, part)) for part in parts)


def is_zero(storage: UntypedStorage) -> bool:
    """Whether it has bytes, and all are 0 or a float's sign."""
    data = as_bytes(storage)
    # Only 0 and 128 are at most 128 without a sign and at most 0 with one. Neither test allocates.
    return bool(len(data) and data.amax() <= 128 and data.view(torch.int8).amax() <= 0)


class unobserved:
    """For our own work, which no cast policy, autocast or enclosing tape may see."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = guards = (
            internals.disable_function_modes(),
            internals.disable_dispatch_modes(),
            internals.disable_autocast(),
        )
        for guard in guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


class Holder(Protocol):
    """Has a storage ready for backward."""

    def load(self) -> UntypedStorage:
        """The storage, on the device and as forward left it."""

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        """The memory that it takes, and why. `reason` is why its region needs it."""


class Resident:
    """Holds the storage itself.

    Autograd does not check tensors under saved-tensor hooks for in-place edits, so this does, by
    the version counter of `tensor`. A private copy has no such tensor.
    """

    __slots__ = ("nbytes", "region", "storage", "tensor", "version", "weight")

    def __init__(
        self,
        storage: UntypedStorage,
        tensor: Tensor | None = None,
        region: str = "",
        version: int = 0,
    ) -> None:
        """Give a detached tensor and its version, or else call `seal` when the region ends."""
        self.storage, self.tensor, self.weight = storage, tensor, False
        self.region, self.version, self.nbytes = region, version, storage.nbytes()

    def seal(self, region: str) -> None:
        """Make later edits an error."""
        self.region, self.nbytes = region, self.storage.nbytes()
        if self.tensor is not None:
            self.weight = is_weight(self.tensor)
            self.tensor = self.tensor.detach()  # its graph may come to hold us
            self.version = internals.version(self.tensor)

    def load(self) -> UntypedStorage:
        """The storage, unless it has been edited."""
        if self.tensor is not None and (
            internals.version(self.tensor) != self.version or self.storage.nbytes() != self.nbytes
        ):
            raise errors.edited(self.region, self.tensor.shape)
        return self.storage

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        """A weight takes nothing, since it is there anyway."""
        return [] if self.weight else [(self.storage, reason)]


class _HostCopy:
    """One storage on the host, shared by all the regions that keep it."""

    def __init__(self, link: Link, storage: UntypedStorage, version: int) -> None:
        self.version, self.link = version, link
        self.host, self.sent = link.to_host(as_bytes(storage))
        self._coming: tuple[Tensor, Any] | None = None
        self._back: Callable[[], UntypedStorage | None] = lambda: None

    def prefetch(self) -> None:
        """Start the copy back, unless it is under way or done."""
        if self._coming is None and self._back() is None:
            self._coming = self.link.to_device(self.host)

    def load(self) -> UntypedStorage:
        """The storage on the device, where it stays for as long as somebody uses it."""
        if (storage := self._back()) is None:
            data, ticket = self._coming or self.link.to_device(self.host)
            self.link.wait(ticket)
            storage = data.untyped_storage()
            self._coming, self._back = None, weakref.ref(storage)
        return storage

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        """Its pieces on the host."""
        return [(piece.untyped_storage(), OFFLOADED) for piece in tensors_in(self.host)]


class Offload:
    """The copies of one call of one region."""

    def __init__(self, links: "Links", weights: set[int], inputs: list[Tensor]) -> None:
        self._links, self._weights = links, weights
        self._early = [self._send(t.untyped_storage(), t) for t in inputs if is_plain(t)]
        self._copies: list[_HostCopy] = []
        self._here: list[UntypedStorage] = []
        self._previous = _offload_before(inputs)

    def take(self, storage: UntypedStorage, tensor: Tensor | None) -> Holder | None:
        """A holder for the storage, unless it stays where it is."""
        copy = self._send(storage, tensor)
        if copy is None:
            return None
        copy.link.wait(copy.sent)  # before the original may be freed or overwritten
        self._copies.append(copy)
        return _Offloaded(self, copy)

    def finish(self, outputs: list[Tensor]) -> None:
        """Mark the region's outputs, by which the next region finds this one."""
        self._early.clear()
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[_MARK] = weakref.ref(self)  # type: ignore[index]

    def arrive(self) -> None:
        """Bring the copies back as backward reaches the region, until it is done with them."""
        if not self._here:
            previous = None if self._previous is None else self._previous()
            for copy in self._copies + ([] if previous is None else previous._copies):
                copy.prefetch()
            self._here = [copy.load() for copy in self._copies]
            if internals.in_backward():
                internals.after_backward(functools.partial(_leave, weakref.ref(self)))

    def _send(self, storage: UntypedStorage, tensor: Tensor | None) -> _HostCopy | None:
        if id(storage) in self._weights or (tensor is not None and is_weight(tensor)):
            return None
        link = self._links[storage.device]
        if link is None or not storage.nbytes():
            return None
        version = 0 if tensor is None else internals.version(tensor)
        # Noted on the storage itself, which is all that separately wrapped modules have in common.
        copy = vars(storage).get(_MARK, lambda: None)()
        if copy is None or copy.version != version:
            copy = _HostCopy(link, storage, version)
            vars(storage)[_MARK] = weakref.ref(copy)
        return copy


class _Offloaded(NamedTuple):
    """Holds a storage on the host."""

    offload: Offload
    copy: _HostCopy

    def load(self) -> UntypedStorage:
        self.offload.arrive()
        return self.copy.load()

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        return self.copy.usage(reason)


class Links(dict[torch.device, Link | None]):
    """Each device's link to the host, made at first use."""

    def __missing__(self, device: torch.device) -> Link | None:
        self[device] = link_to(device)
        return self[device]


def forget_copy(storage: UntypedStorage) -> None:
    """The storage is about to be written, perhaps in a way that its version will not show."""
    vars(storage).pop(_MARK, None)


def _leave(offload: "weakref.ref[Offload]") -> None:
    if (alive := offload()) is not None:
        alive._here = []


def _offload_before(inputs: Iterable[Tensor]) -> "weakref.ref[Offload] | None":
    nodes: list[Any] = [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]
    for node in nodes:
        if _MARK in node.metadata:
            return node.metadata[_MARK]
        if len(nodes) < _SEARCH:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return None
