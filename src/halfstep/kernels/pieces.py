"""Have plain torch work through many tensors in pieces of about one size.

Large tensors are cut, which bounds the temporaries. Small ones are joined, which bounds the
launches.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import devices
from halfstep.internals.foreach import copy_each

# Tensors that are worked on together, and have one length. The first gives the size and the device.
Row = Sequence[Any]

_LEAST_JOINED = 1 << 18  # elements
_BUNDLES = 8  # so that the temporaries of a small model stay in proportion to it


def most_joined(total: int, device: torch.device) -> int:
    """How many elements go into one piece, out of small tensors that have `total` in all."""
    return min(devices.piece(device), max(total // _BUNDLES, _LEAST_JOINED))


def bundles(sizes: Sequence[int], kinds: Iterable[Hashable], limit: int) -> list[list[int]]:
    """The positions of those that are to be joined: of one kind, and within the limit."""
    found: list[list[int]] = []
    latest: dict[Hashable, list[int]] = {}
    room: dict[Hashable, int] = defaultdict(int)
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        if 2 * size > limit:  # not worth the copies
            found.append([index])
            continue
        if size > room[kind] or kind not in latest:
            latest[kind], room[kind] = [], limit
            found.append(latest[kind])
        latest[kind].append(index)
        room[kind] -= size
    return found


def cut(row: Row) -> Iterator[Row]:
    """Views of at most a piece. Entries may be None."""
    first, piece = row[0], devices.piece(row[0].device)
    if first.numel() <= piece:
        yield row
    elif len(first) == 1:
        yield from cut([t if t is None else t[0] for t in row])
    else:
        count = max(1, piece * len(first) // first.numel())
        for start in range(0, len(first), count):
            yield from cut([t if t is None else t[start : start + count] for t in row])


def pieces(rows: Sequence[Row], written: Iterable[int]) -> Iterator[Row]:
    """Cut rows, and joined ones, which are flat copies.

    What the caller writes into the columns `written` reaches the originals before the next piece.
    """
    if not rows:
        return
    sizes = [row[0].numel() for row in rows]
    for bundle in bundles(sizes, map(_kind, rows), most_joined(sum(sizes), rows[0][0].device)):
        if len(bundle) == 1:
            yield from cut(rows[bundle[0]])
            continue
        columns = list(zip(*(rows[index] for index in bundle), strict=True))
        joined = [None if column[0] is None else join(column) for column in columns]
        yield joined
        for index in written:
            if (flat := joined[index]) is not None:
                copy_each(columns[index], split_like(flat, columns[index]))


def join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views that undo `join`."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _kind(row: Row) -> Hashable:
    if type(row[0]) is not Tensor:  # a subclass may not know `cat`
        return id(row)
    return tuple([t if t is None else (t.dtype, t.device) for t in row])
