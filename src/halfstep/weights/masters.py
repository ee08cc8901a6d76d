"""The formats of a master weight, and converting between them a piece at a time."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep import devices
from halfstep.kernels import formats
from halfstep.kernels.formats import COMPACT_EXTRA


class MasterFormat(NamedTuple):
    """How the extra, which completes a 16-bit weight to its master, is stored."""

    dtype: torch.dtype
    key: str  # in an optimizer's `state_dict`


# By the weight's dtype, and whether the state is compact.
FORMATS = {
    (torch.bfloat16, False): MasterFormat(torch.int16, "bf16_remainder"),
    (torch.float16, False): MasterFormat(torch.float32, "fp16_master"),
    (torch.bfloat16, True): MasterFormat(COMPACT_EXTRA, "bf16_remainder8"),
    (torch.float16, True): MasterFormat(COMPACT_EXTRA, "fp16_remainder8"),
}


class SavedExtra(NamedTuple):
    """An extra as an optimizer's state carries it. Pickles name this class."""

    dtype: torch.dtype  # of the weight
    extra: Tensor
    checksum: int  # of the weight: with any other, the extra is meaningless


def checksum(weight: Tensor) -> int:
    return zlib.crc32(weight.detach().cpu().contiguous().view(torch.int16).numpy().data)


def read(weight: Tensor, extra: Tensor | None) -> Tensor:
    """A new fp32 tensor."""
    if extra is None:
        return weight.to(torch.float32, copy=True)
    master = torch.empty_like(weight, dtype=torch.float32)
    for high, low, whole in _pieces(weight, extra, master):
        whole.copy_(formats.read_master(high, low))
    return master


def write(weight: Tensor, extra: Tensor | None, value: Tensor, low: Tensor | None = None) -> None:
    """Store the master that `value` makes, with the extra `low` of any format."""
    if extra is None and low is None:
        weight.copy_(value)
        return
    for ours, our_extra, theirs, their_extra in _pieces(weight, extra, value, low):
        their_extra = None if their_extra is None else their_extra.to(ours.device)
        formats.write_master(
            ours, our_extra, formats.read_master(theirs.to(ours.device), their_extra)
        )


def way_back(original: Tensor, weight: Tensor, extra: Tensor | None) -> Callable[[], Tensor]:
    """A function that makes `original` again from its converted form, to the bit.

    It holds only the bits that were dropped. Holding the originals would make the set-up of a
    frozen model take half as much memory again as the model came in.
    """
    dtype, lost = original.dtype, []

    def bits(high: Tensor, low: Tensor | None) -> Tensor:
        return formats.read_master(high, low).view(torch.int32)

    if weight.dtype is torch.float32:
        return lambda: weight.to(dtype)
    for old, high, low in _pieces(original, weight, extra):
        gap = bits(old, None) - bits(high, low)
        near = gap.to(torch.int16)
        far = (gap != near).flatten().nonzero().flatten()  # few: values that fp16 cannot hold
        lost.append((near, far, gap.flatten()[far]) if gap.any() else None)

    def rebuild() -> Tensor:
        result = torch.empty_like(weight, dtype=dtype)
        for (part, high, low), gaps in zip(_pieces(result, weight, extra), lost, strict=True):
            gap = 0 if gaps is None else gaps[0].int().put_(*gaps[1:])
            part.copy_((bits(high, low) + gap).view(torch.float32))
        return result

    return rebuild


def _pieces(first: Tensor, *others: Tensor | None) -> Iterator[tuple[Tensor, ...]]:
    piece = devices.piece(first.device)
    rows = None if first.numel() <= piece else max(1, piece * len(first) // first.numel())
    for start in range(0, len(first), rows) if rows else [None]:
        part = ... if start is None or not rows else slice(start, start + rows)
        yield tuple(t if t is None else t[part] for t in (first, *others))  # type: ignore[misc]
