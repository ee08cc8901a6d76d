"""One description of the entries that an index names, and fp32 sums into them, a piece at a time.

Widening a whole 16-bit operand takes six bytes an element, where fp32 takes four. The pieces depend
only on shapes, and nothing here waits for a device.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep import devices, internals

# A quarter in fp32 beside the whole in 16 bits is safely less than the whole in fp32.
_FEWEST_PIECES = 4
_MOST_PIECES, _MOST_SLICES = 64, 8  # each slice reads the whole index again
_BYTES_TO_SORT = 32  # for each entry of an index


class Places(NamedTuple):
    """Entries of a tensor, and through them the shape of the *values* that lie there.

    Attributes:
        at: The index. With one dimension it names rows, as for `index_select`; with more it names
            elements, as for `gather`.
        shape: The tensor's, with the dimensions that are indexed together merged into `dim`.
        signed: As for `tensor[index]`: entries may be negative, and a GPU sums in a fixed order.
    """

    at: Tensor
    dim: int
    shape: Sequence[int]
    signed: bool = False

    def values_shape(self) -> Sequence[int]:
        if self.at.ndim > 1:
            return self.at.shape
        return (*self.shape[: self.dim], len(self.at), *self.shape[self.dim + 1 :])

    def within(self, tensor: Tensor) -> Tensor:
        """The view that `at` indexes. An index of elements may cover only a corner."""
        view = tensor.view(self.shape)
        for dim, size in enumerate(self.values_shape()):
            if dim != self.dim and size < self.shape[dim]:
                view = view.narrow(dim, 0, size)
        return view

    def unsigned(self) -> Tensor:
        """The index from the front. What is out of range stays so."""
        if not self.signed:
            return self.at
        return torch.where(self.at < 0, self.at + self.shape[self.dim], self.at)

    def read(self, tensor: Tensor) -> Tensor:
        """The values, by torch's own operation."""
        select = torch.gather if self.at.ndim > 1 else torch.index_select
        return select(tensor.reshape(self.shape), self.dim, self.unsigned())

    def add(self, view: Tensor, values: Tensor) -> Tensor:
        """In place, by torch's own operation and in its dtype."""
        if self.at.ndim > 1:
            return view.scatter_add_(self.dim, self.unsigned(), values)
        if self.signed and not view.is_cpu:  # on a CPU it is this one whose order varies
            rows = view.movedim(self.dim, 0)
            rows.index_put_((self.at,), values.movedim(self.dim, 0), accumulate=True)
            return view
        return view.index_add_(self.dim, self.unsigned(), values)

    def slices(self, view: Tensor) -> Iterator[tuple["Places", Callable[[Tensor], Tensor]]]:
        """Problems that share no entry, each with the function that cuts out its operands."""
        shape = self.values_shape()
        count = _count(view, max(view.numel(), torch.Size(shape).numel()), _MOST_SLICES)
        free = [dim for dim in range(len(shape)) if dim != self.dim]
        if not free:
            yield self, lambda tensor: tensor
            return
        dim = max(free, key=lambda each: min(shape[each], count))  # the outermost that will do
        for span in _spans(shape[dim], count):
            cut = _cutter(dim, *span)
            yield self._replace(at=cut(self.at)) if self.at.ndim > 1 else self, cut


def _cutter(dim: int, start: int, length: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.narrow(dim, start, length)


def _count(tensor: Tensor, elements: int, most: int) -> int:
    return min(max(_FEWEST_PIECES, elements // devices.piece(tensor.device)), most)


def _spans(size: int, count: int) -> list[tuple[int, int]]:
    length = max(1, -(-size // count))
    return [(start, min(length, size - start)) for start in range(0, size, length)]


def is_large(tensor: Tensor, elements: int) -> bool:
    """Whether fp32 copies of so many elements cost more than the calls that avoid them."""
    return elements >= 1 << 15 and elements >= devices.piece(tensor.device) // 16


def is_sparse(rows: int, width: int, elements: int) -> bool:
    """Whether so few rows are named that a table of just those is the least to widen."""
    return rows * (8 * width + _BYTES_TO_SORT) <= 2 * elements


@internals.never_compiled
def add_in_fp32(
    target: Tensor, values: Tensor, at: Tensor, dim: int, shape: Sequence[int], signed: bool
) -> None:
    """Add `values` into some `Places` of `target`, whose entries are each rounded once."""
    places = Places(at, dim, shape, signed)
    view = places.within(target)
    if view.dtype is torch.float32:
        _add_along_the_index(view, values, places)
    elif not is_large(view, max(view.numel(), values.numel())):
        view.copy_(places.add(view.float(), values.float()))
    elif at.ndim == 1 and is_sparse(len(at), view.numel() // shape[dim], view.numel()):
        _add_to_few_rows(view, values, places)
    elif values.numel() >= 2 * view.numel() or view.numel() == shape[dim]:
        view.copy_(_add_along_the_index(view.float(), values, places))
    else:
        for part, cut in places.slices(view):
            cut(view).copy_(part.add(cut(view).float(), cut(values).float()))


def _add_along_the_index(total: Tensor, values: Tensor, places: Places) -> Tensor:
    if values.dtype is total.dtype:
        return places.add(total, values)
    count, dim = _count(total, values.numel(), _MOST_PIECES), places.dim
    if places.signed and places.at.numel() == values.numel():  # a piece of the index is copied too
        count = max(count, 3 * _FEWEST_PIECES)
    for span in _spans(values.shape[dim], count):
        part = places._replace(at=places.at.narrow(dim if places.at.ndim > 1 else 0, *span))
        part.add(total, values.narrow(dim, *span).float())
    return total


def _add_to_few_rows(view: Tensor, values: Tensor, places: Places) -> None:
    # To count the distinct rows would wait for a device. So repeats stay, and the first one of each
    # takes the sum.
    index, dim = places.unsigned().long().contiguous(), places.dim
    used = index.sort().values
    first = torch.searchsorted(used, index)
    total = view.index_select(dim, used).float()
    Places(first, dim, total.shape, places.signed).add(total, values.float())
    view.index_copy_(dim, index, total.to(view.dtype).index_select(dim, first))
