"""The fp32 masters of 16-bit weights."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.kernels import formats
from halfstep.kernels.formats import EXTRA_DTYPES, HALF_DTYPES

_PIECE = 1 << 18  # elements converted at once, so that the temporaries stay in cache


class SavedExtra(NamedTuple):
    """A master's extra as an optimizer's state carries it, apart from its weight."""

    dtype: torch.dtype  # of the weight
    extra: Tensor
    checksum: int  # of the weight: with any other, the extra is meaningless


class Masters:
    """Reads and writes any weight at full precision, whatever it is stored in."""

    def __init__(self) -> None:
        self._extras: dict[Tensor, Tensor] = {}
        self._offers: dict[Tensor, SavedExtra] = {}

    def extra(self, weight: Tensor) -> Tensor | None:
        """None if the weight is all there is: it is wide enough, or has never been trained."""
        extra = self._extras.get(weight)
        if extra is None:
            return None
        if extra.dtype is not EXTRA_DTYPES.get(weight.dtype) or extra.shape != weight.shape:
            return None  # the user has cast or replaced the weight
        if extra.device != weight.device or extra.stride() != weight.stride():
            extra = self._extras[weight] = laid_out_like(weight, extra, extra.dtype)
        return extra

    def ensure(self, weight: Tensor) -> Tensor | None:
        """The extra of a weight that is about to be trained."""
        if weight.dtype not in HALF_DTYPES:
            return None
        extra = self.extra(weight)
        if extra is None:
            extra = self._extras[weight] = formats.blank_extra(weight.detach())
        return extra

    def read(self, weight: Tensor) -> Tensor:
        """A copy of the weight; in fp32 if it is stored in 16 bits."""
        if weight.dtype not in HALF_DTYPES:
            return weight.detach().clone()
        extra = self.extra(weight)
        if extra is None:
            return weight.detach().float()
        master = torch.empty_like(weight, dtype=torch.float32)
        for high, low, whole in _pieces(weight.detach(), extra, master):
            whole.copy_(formats.read_master(high, low))
        return master

    def write(self, weight: Tensor, value: Tensor) -> None:
        extra = self.extra(weight)
        if extra is None:
            weight.detach().copy_(value.detach())
            return
        for high, low, whole in _pieces(weight.detach(), extra, value.detach()):
            formats.write_master(high, low, whole.to(high.device, torch.float32))

    def store_as(self, weight: Tensor, dtype: torch.dtype, *, with_master: bool) -> None:
        """Change the dtype in place, keeping the parameter object."""
        if weight.dtype is not dtype:
            value = self.read(weight)
            grad, weight.grad = weight.grad, None
            self._extras.pop(weight, None)
            weight.data = torch.empty_like(weight, dtype=dtype)
            if weight.grad_dtype is not dtype:  # once set, it no longer follows the dtype
                weight.grad_dtype = dtype
            if with_master:
                self.ensure(weight)
            self.write(weight, value)
            if grad is not None:
                weight.grad = grad.to(dtype)
        elif with_master:
            self.ensure(weight)

    def adopt(self, other: "Masters") -> None:
        self._extras.update(other._extras)
        self._offers.update(other._offers)

    def saved_extra(self, weight: Tensor) -> SavedExtra | None:
        extra = self.extra(weight)
        return None if extra is None else SavedExtra(weight.dtype, extra, _checksum(weight))

    def offer(self, weight: Tensor, saved: SavedExtra) -> None:
        """Use `saved` if its weight is loaded now, or comes to be before the next step."""
        self._offers[weight] = saved
        completed = self._completed(weight, weight.detach().to(saved.dtype))
        if completed is not None:
            self.ensure(weight)
            self.write(weight, completed)

    def withdraw_offers(self, weights: Iterable[Tensor] | None = None) -> None:
        for weight in list(self._offers) if weights is None else weights:
            self._offers.pop(weight, None)

    def load(self, weight: Tensor, value: Tensor) -> None:
        """Make `value`, which torch has just copied into the weight, the master."""
        completed = self._completed(weight, value)
        if completed is not None:
            self.ensure(weight)
            self.write(weight, completed)
        elif self.extra(weight) is not None and value.data_ptr() != weight.data_ptr():
            self.write(weight, value)

    def _completed(self, weight: Tensor, value: Tensor) -> Tensor | None:
        saved = self._offers.get(weight)
        if saved is None or saved.dtype is not value.dtype or saved.extra.shape != value.shape:
            return None
        if _checksum(value) != saved.checksum:
            return None
        return formats.read_master(value, saved.extra.to(value.device, EXTRA_DTYPES[value.dtype]))


def laid_out_like(weight: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `value` on the weight's device, with its elements in the weight's order."""
    return torch.empty_like(weight, dtype=dtype).copy_(value)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    first = tensors[0]
    if first.numel() <= _PIECE:
        return iter([tensors])
    rows = max(1, _PIECE * len(first) // first.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _checksum(weight: Tensor) -> int:
    return zlib.crc32(weight.detach().cpu().contiguous().view(torch.int16).numpy().data)
