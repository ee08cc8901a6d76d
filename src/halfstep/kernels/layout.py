"""What a kernel is given for each parameter, and the order of the elements in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep import devices
from halfstep.kernels.formats import KINDS

_DTYPE = attrgetter("dtype")


class Slot(NamedTuple):
    """The tensors of one parameter, all of one shape and on one device.

    Kernels work on raw memory and rely on this: a 16-bit weight has its extra, and the extra and
    the fp32 moments are laid out as `torch.empty_like(weight)` is.

    A slot with a `seed` is compact: its extra is int8, its moments are the contiguous tensors of
    `moments.layout` for the elements in that same order, and it has a step under any rule.
    """

    weight: Tensor
    extra: Tensor | None  # what completes a 16-bit weight to its master; see `formats`
    grad: Tensor
    moments: Sequence[Tensor]
    step: Tensor | None  # the fp32 count, if the rule needs one; the update advances it
    seed: int | None = None  # tells this parameter's random bits from the others'


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != filled:
            return False
        filled *= size
    return True


def dim_order(tensor: Tensor) -> list[int]:
    """The dimensions of `torch.empty_like(tensor)`, from the outermost in memory."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    strides = torch.empty_like(tensor, device="meta").stride()
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def flat(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A view, if the tensor is dense in that order."""
    return tensor.permute(tuple(order)).reshape(-1)


def stretches(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """The bounds of the pieces in which plain torch works through it."""
    size, piece = tensor.numel(), devices.piece(tensor.device)
    return ((start, min(start + piece, size)) for start in range(0, size, piece))


class Table(NamedTuple):
    """A row of int64 for each slot that raw memory can serve.

    A row holds the size, the addresses of the gradient, weight, extra and step, the seed, and the
    addresses of the moments.
    """

    rows: np.ndarray
    dtypes: dict[tuple[torch.dtype, torch.dtype], np.ndarray]  # of weight and gradient: which rows


class RepeatedSlots(list[Slot]):
    """Slots that differ from those of the last step only in their gradients' addresses.

    Attributes:
        table: Holds their table, once one is made. It is the same list at every step.
    """

    def __init__(self, fields: Iterable[tuple[Any, ...]], table: list[Table]) -> None:
        super().__init__(map(tuple.__new__, repeat(Slot), fields))  # `Slot()` is Python
        self.table = table


def addresses(slots: Sequence[Slot]) -> tuple[Sequence[Slot], Table, list[Slot]]:
    """The slots that raw memory can serve, their table, and the other slots.

    A returned slot may hold a copy that must outlive the launch.
    """
    kept = slots.table if isinstance(slots, RepeatedSlots) else []
    if kept:
        kept[0].rows[:, 1] = [slot[2].data_ptr() for slot in slots]
        return slots, kept[0], []
    dense, rows, scattered, as_they_are = list[Slot](), [], [], True
    places = defaultdict(list)
    for slot in slots:
        weight, extra, grad, moments, step, seed = slot
        if not (weight.is_contiguous() and grad.is_contiguous()):
            if not is_dense(weight):
                scattered.append(slot)
                continue
            if grad.stride() != weight.stride():
                grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
                slot, as_they_are = slot._replace(grad=grad), False
        places[weight.dtype, grad.dtype].append(len(dense))
        dense.append(slot)
        rest = 0 if extra is None else extra.data_ptr(), 0 if step is None else step.data_ptr()
        held = map(Tensor.data_ptr, moments)
        rows.append((weight.numel(), grad.data_ptr(), weight.data_ptr(), *rest, seed or 0, *held))
    table = Table(np.array(rows, np.int64), {key: np.array(each) for key, each in places.items()})
    if as_they_are and not scattered:
        kept.append(table)
    return dense, table, scattered


def sum_table(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], np.ndarray]:
    """The tensors in dense form, and for each a row of its kind, its size and its address.

    The kind is -1 for other dtypes, and for subclasses that only wrap their values.
    """
    if not all(map(Tensor.is_contiguous, tensors)):
        tensors = [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]
    kinds = map(KINDS.get, map(_DTYPE, tensors), repeat(-1))
    columns = chain(kinds, map(Tensor.numel, tensors), map(Tensor.data_ptr, tensors))
    kind, size, address = table = np.fromiter(columns, np.int64).reshape(3, -1)
    kind[(address == 0) & (size != 0)] = -1
    return tensors, table.T
