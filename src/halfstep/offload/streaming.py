"""Take the gradients' norm and run the update a few slices at a time, with the same bits."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep.kernels import Kernels, Slot, layout, moments
from halfstep.kernels.rules import Rule
from halfstep.offload.store import Store
from halfstep.tensors import total_bytes

T = TypeVar("T")

_PIECES = 4  # in the window: one is used, two are on their way, and edges take the rest
_SMALLEST, _LARGEST = 1 << 16, 32 << 20  # bytes of a piece
_GRAIN = 1 << 12  # elements; a multiple of the moments' group, and of any kernel's tile


class StreamedKernels(Kernels):
    """Kernels for a run of which a store holds some tensors.

    Attributes:
        window: The bytes of those that may be in memory at once.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store, self.window = store, 0
        self._squares = WeakIdKeyDictionary()

    def note_squares(self, grad: Tensor, squares: Tensor) -> None:
        """Of a gradient that has just left, so that the norm need not read it again."""
        self._squares[grad] = _form(grad), squares

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        away = [index for index, tensor in enumerate(tensors) if self._store.holds(tensor)]
        if not away:
            return super().sum_squares(tensors)
        sums: dict[int, Tensor] = {}
        for index in away:
            form, squares = self._squares.get(tensor := tensors[index], (None, None))
            if form == _form(tensor) and self._store.is_unwritten(tensor):
                sums[index] = squares
        here = sorted(set(range(len(tensors))).difference(away))
        waiting = [(index, [tensors[index]]) for index in away if index not in sums]
        for some in [here] if here else ():
            sums.update(zip(some, super().sum_squares([tensors[i] for i in some]), strict=True))
        for some in self._stream(waiting, written=slice(0)):
            sums.update(zip(some, super().sum_squares([tensors[i] for i in some]), strict=True))
        return torch.stack([sums[index] for index in range(len(tensors))])

    def launch(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        away = [any(map(self._store.holds, _tensors(slot))) for slot in slots]
        if not any(away) or (applied.is_cpu and not applied):
            return super().launch(rule, slots, multiplier, applied)
        if here := [slot for slot, has_left in zip(slots, away, strict=True) if not has_left]:
            super().launch(rule, here, multiplier, applied)
        leaving = (slot for slot, has_left in zip(slots, away, strict=True) if has_left)
        parts = [(part, _tensors(part)) for slot in leaving for part in cut(slot, self._piece)]
        for some in self._stream(parts, written=slice(1, None)):
            super().launch(rule, some, multiplier, applied)

    @property
    def _piece(self) -> int:
        return min(max(self.window // _PIECES, _SMALLEST), _LARGEST)

    def _stream(self, work: Iterable[tuple[T, list[Tensor]]], written: slice) -> Iterator[list[T]]:
        """Bundles of work whose tensors are in memory, while those of the next are read."""
        bundles, size = list[list[tuple[T, list[Tensor]]]](), 0
        for each in work:
            if not bundles or size + total_bytes(each[1]) > self._piece:
                bundles.append([])
                size = 0
            bundles[-1].append(each)
            size += total_bytes(each[1])
        used = [[tensor for _, tensors in bundle for tensor in tensors] for bundle in bundles]
        sizes, asked, store = list(map(total_bytes, used)), 0, self._store
        try:
            for index, bundle in enumerate(bundles):
                while asked < len(bundles) and (
                    asked == index or sum(sizes[index : asked + 1]) <= self.window - self._piece
                ):
                    changed = {t: None for _, tensors in bundles[asked] for t in tensors[written]}
                    store.prefetch(t for t in used[asked] if t not in changed)
                    store.prefetch(changed, write=True)
                    asked += 1
                yield [each for each, _ in bundle]
                store.release(used[index])
                used[index] = []
        finally:
            store.release(tensor for tensors in used[:asked] for tensor in tensors)
            store.settle()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tensors(slot: Slot) -> list[Tensor]:
    """The gradient comes first: it is only read."""
    return [slot.grad, slot.weight, *([] if slot.extra is None else [slot.extra]), *slot.moments]


def cut(slot: Slot, most: int) -> Iterator[Slot]:
    """Slots of about `most` bytes, which together do just what this one does."""
    weight, size = slot.weight.detach(), total_bytes(_tensors(slot))
    is_flat = layout.is_dense(weight) and slot.grad.stride() == weight.stride()
    if size <= most or not is_flat:
        yield slot
        return
    count, order = weight.numel(), layout.dim_order(weight)
    length = max(1, count * most // size // _GRAIN) * _GRAIN
    whole = [t if t is None else layout.flat(t, order) for t in (weight, slot.extra, slot.grad)]
    for start in range(0, count, length):
        stop, step, seed = start + length, slot.step, slot.seed
        if seed is None:
            held = [layout.flat(moment, order)[start:stop] for moment in slot.moments]
        else:
            assert step is not None
            held = [each[start // moments.GROUP : stop // moments.GROUP] for each in slot.moments]
            seed = moments.seed_from(seed, int(step + 1), start)
        if step is not None and stop < count:  # only the last part advances the count
            step = step.clone()
        yield Slot(*(t if t is None else t[start:stop] for t in whole), held, step, seed)  # type: ignore[arg-type,call-arg]
