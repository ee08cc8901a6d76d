"""When to move what a region keeps to the host, and back. `Link` makes the device calls.

Inputs start for the host as the region begins, so the copies overlap its work, and the device lets
go of them as it ends. When backward reaches a region, it sends for the one that ran before.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.devices import Link, link_to
from halfstep.memory import storages

_MARK = "halfstep.offload"
_SEARCH = 256  # backward nodes between two regions, at most


class HostCopy:
    """The `Holder` of one storage, shared by all the regions that keep it."""

    def __init__(self, link: Link, storage: UntypedStorage, version: int) -> None:
        self.version, self._link, self.nbytes = version, link, storage.nbytes()
        self._host, self._sent = link.to_host(storages.as_bytes(storage))
        self._coming: tuple[Tensor, Any] | None = None
        self._back: weakref.ref[UntypedStorage] | None = None

    def settle(self) -> None:
        """After this the original may be freed or overwritten."""
        self._link.wait(self._sent)

    def prefetch(self) -> None:
        if self._coming is None and (self._back is None or self._back() is None):
            self._coming = self._link.to_device(self._host)

    def load(self) -> UntypedStorage:
        storage = None if self._back is None else self._back()
        if storage is None:
            data, ticket = self._coming or self._link.to_device(self._host)
            self._link.wait(ticket)
            storage = data.untyped_storage()
            self._coming, self._back = None, weakref.ref(storage)
        return storage


class Shipment:
    """The copies of one call of one region."""

    def __init__(self, links: "Links", weights: set[int], inputs: list[Tensor]) -> None:
        self._links, self._weights = links, weights
        self._early = [self._send(t.untyped_storage(), t) for t in inputs if storages.is_plain(t)]
        self._copies: list[HostCopy] = []
        self._here: list[UntypedStorage] = []
        self._previous = _shipment_before(inputs)

    def take(self, storage: UntypedStorage, witness: Tensor | None) -> "Parcel | None":
        """A holder for the storage, unless it stays where it is."""
        copy = self._send(storage, witness)
        if copy is None:
            return None
        copy.settle()
        self._copies.append(copy)
        return Parcel(self, copy)

    def finish(self, outputs: list[Tensor]) -> None:
        self._early.clear()
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[_MARK] = weakref.ref(self)  # type: ignore[index]

    def prefetch(self) -> None:
        for copy in self._copies:
            copy.prefetch()

    def arrive(self) -> None:
        """Backward is here. What comes back stays until the region is done with it."""
        if not self._here:
            self.prefetch()
            previous = None if self._previous is None else self._previous()
            if previous is not None:
                previous.prefetch()
            self._here = [copy.load() for copy in self._copies]
            if internals.in_backward():
                internals.after_backward(weakref_call(self, Shipment._leave))

    def _leave(self) -> None:
        self._here = []

    def _send(self, storage: UntypedStorage, witness: Tensor | None) -> HostCopy | None:
        if id(storage) in self._weights or (witness is not None and storages.is_weight(witness)):
            return None
        link = self._links[storage.device]
        if link is None or not storage.nbytes():
            return None
        version = 0 if witness is None else internals.version(witness)
        # Noted on the storage itself, which is all that separately wrapped modules have in common.
        copy = vars(storage).get(_MARK, lambda: None)()
        if copy is None or copy.version != version:
            copy = HostCopy(link, storage, version)
            vars(storage)[_MARK] = weakref.ref(copy)
        return copy


class Parcel:
    def __init__(self, shipment: Shipment, copy: HostCopy) -> None:
        self._shipment, self.copy = shipment, copy

    def load(self) -> UntypedStorage:
        self._shipment.arrive()
        return self.copy.load()


class Links(dict[torch.device, Link | None]):
    def __missing__(self, device: torch.device) -> Link | None:
        self[device] = link_to(device)
        return self[device]


def forget_copy(storage: UntypedStorage) -> None:
    """The storage is about to be written, perhaps in a way that its version will not show."""
    vars(storage).pop(_MARK, None)


def weakref_call(target: Any, method: Any) -> Any:
    """A callback that does not keep its target alive."""
    reference = weakref.ref(target)
    return lambda: None if (alive := reference()) is None else method(alive)


def _shipment_before(inputs: Iterable[Tensor]) -> "weakref.ref[Shipment] | None":
    nodes: list[Any] = [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]
    for node in nodes:
        if _MARK in node.metadata:
            return node.metadata[_MARK]
        if len(nodes) < _SEARCH:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return None
