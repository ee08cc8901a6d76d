"""A folder behind a GPU's host, for the optimizer's moments and for frozen blocks.

No kernel can address a file, so what waits there is a CPU tensor. The moments pass through the
device in the update, and `visits.py` brings the weights. What is trained stays in pinned memory.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from halfstep.kernels import Kernels, Slot
from halfstep.kernels.rules import Rule
from halfstep.offload.mapped import MappedStore
from halfstep.offload.pinned import PinnedStore
from halfstep.offload.placement import Kind, Placement
from halfstep.offload.store import Store
from halfstep.offload.streaming import StreamedKernels, cut


class ShelvedStore(PinnedStore):
    """A `Store` that passes the CPU's tensors on to its shelf."""

    shelf: Store

    def __init__(self, device: torch.device, path: str | os.PathLike[str]) -> None:
        super().__init__(device)
        self.shelf = MappedStore(path)
        self.borrowed = self.shelf.borrowed

    def open(self, weights: Sequence[Tensor], most: Callable[[], Placement]) -> None:
        self.shelf.open(weights, lambda: _on_the_shelf(most()))

    def reserve(self, placement: Placement) -> None:
        self.shelf.reserve(shelved := _on_the_shelf(placement))
        pinned = Counter(placement.stored) - Counter(shelved.stored)
        super().reserve(placement._replace(stored=pinned))

    def adopt(self, tensor: Tensor, kind: Kind, *, final: bool = False) -> None:
        if not tensor.is_cpu:
            super().adopt(tensor, kind)
        elif kind is Kind.STATE:
            self.shelf.adopt(tensor, kind)

    def prefetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        super().prefetch(tensors := list(tensors), write=write)
        self.shelf.prefetch(tensors)

    def fetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        super().fetch(tensors := list(tensors), write=write)
        self.shelf.fetch(tensors)

    def release(self, tensors: Iterable[Tensor]) -> None:
        super().release(tensors := list(tensors))
        self.shelf.release(tensors)

    def settle(self) -> None:
        super().settle()
        self.shelf.settle()

    def check(self) -> None:
        super().check()
        self.shelf.check()

    def check_can_write(self) -> None:
        self.shelf.check_can_write()

    def close(self) -> None:
        super().close()
        self.shelf.close()


def _on_the_shelf(placement: Placement) -> Placement:
    state, frozen = placement.stored.get(Kind.STATE, 0), placement.shelved
    sizes = Counter({Kind.STATE: state, Kind.FROZEN: sum(frozen.values())})
    away = frozenset(key for key in placement.away if key[1] is Kind.STATE or key[0] in frozen)
    return Placement(away, sizes, sizes)


class StagedKernels(StreamedKernels):
    """A GPU's. They use pinned memory where it is, and copy only the moments of a shelf."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.shelf or store)

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        return Kernels.sum_squares(self, tensors)

    def launch(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        if not any(map(_is_shelved, slots)):
            return Kernels.launch(self, rule, slots, multiplier, applied)
        if not applied:  # the host has to wait anyway, and the disk is spared
            return
        if direct := [slot for slot in slots if not _is_shelved(slot)]:
            Kernels.launch(self, rule, direct, multiplier, applied)
        parts = [part for slot in filter(_is_shelved, slots) for part in cut(slot, self._piece)]
        for some in self._stream([(part, list(part.moments)) for part in parts], slice(None)):
            self._stage(rule, some, multiplier, applied)

    def _stage(self, rule: Rule, slots: list[Slot], multiplier: Tensor, applied: Tensor) -> None:
        near = [s._replace(moments=[each.to(s.weight.device) for each in s.moments]) for s in slots]
        Kernels.launch(self, rule, near, multiplier, applied)
        for slot, stepped in zip(slots, near, strict=True):
            for moment, new in zip(slot.moments, stepped.moments, strict=True):
                moment.copy_(new)


def _is_shelved(slot: Slot) -> bool:
    return any(moment.is_cpu for moment in slot.moments) and not slot.weight.is_cpu
