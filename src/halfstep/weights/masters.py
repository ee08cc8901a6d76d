"""The formats of a master weight, and converting between them a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.kernels import formats
from halfstep.kernels.formats import COMPACT_EXTRA
from halfstep.kernels.pieces import Row, cut, pieces
from halfstep.weights import slices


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


def read(weight: Tensor, extra: Tensor | None) -> Tensor:
    """A new fp32 tensor."""
    if extra is None:
        return weight.to(torch.float32, copy=True)
    return read_all([(weight, extra)])[0]


def read_all(pairs: Sequence[tuple[Tensor, Tensor | None]]) -> list[Tensor]:
    rows = [(high, low, torch.empty_like(high, dtype=torch.float32)) for high, low in pairs]
    for high, low, whole in pieces(rows, written=[2]):
        whole.copy_(formats.read_master(high, low))
    return [row[2] for row in rows]


def write(weight: Tensor, extra: Tensor | None, value: Tensor, low: Tensor | None = None) -> None:
    """Store the master that `value` makes, with the extra `low` of any format."""
    given = [each for each in (weight, extra, value, low) if each is not None]
    if not any(each.is_cpu for each in given):  # a device has pieces of its own size
        if extra is None and low is None:
            weight.copy_(value)
        else:
            write_all([(weight, extra, value.to(weight.device), _on(weight.device, low))])
        return
    # What is loaded is converted on the host, so that a device needs no room for it.
    for high, rest, part, part_low in slices.walk(weight, extra, value, low):
        if rest is None and part_low is None:
            slices.put(high, part)
            continue
        made = [t if t is None else torch.empty_like(t, device="cpu") for t in (high, rest)]
        write_all([(*made, part.cpu(), _on("cpu", part_low))])
        for target, each in zip((high, rest), made, strict=True):
            if each is not None:
                slices.put(target, each)


def streamed(weight: Tensor, extra: Tensor | None, dtype: torch.dtype) -> slices.Streamed:
    """The master in `dtype`, put together on the host."""

    def parts() -> Iterator[Tensor]:
        for high, low in slices.walk(weight, extra):
            yield (high.cpu() if low is None else read(high.cpu(), low.cpu())).to(dtype)

    return slices.Streamed(weight.shape, dtype, parts)


def write_all(rows: Sequence[Row]) -> None:
    """Each row holds the arguments of `write`, on one device."""
    for weight, extra, value, low in pieces(rows, written=[0, 1]):
        formats.write_master(weight, extra, formats.read_master(value, low))


def _on(device: torch.device | str, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to(device)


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
    if slices.is_mapped(original):  # the file holds it
        return lambda: original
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


def _pieces(*row: Tensor | None) -> Iterator[Row]:
    return (piece for part in slices.walk(*row, for_host=False) for piece in cut(part))
