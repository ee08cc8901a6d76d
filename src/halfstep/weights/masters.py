"""The fp32 masters of 16-bit weights."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.kernels import formats
from halfstep.kernels.formats import COMPACT_EXTRA, EXTRA_DTYPES, HALF_DTYPES

_PIECE = 1 << 18  # elements converted at once, so that the temporaries stay in cache
_LEAST_COMPACT = 4096  # biases and gains are too small to be worth any rounding


class SavedExtra(NamedTuple):
    """A master's extra as an optimizer's state carries it, apart from its weight."""

    dtype: torch.dtype  # of the weight
    extra: Tensor
    checksum: int  # of the weight: with any other, the extra is meaningless


class Masters:
    """Reads and writes any weight at full precision, whatever it is stored in.

    Attributes:
        compact: The weights whose extra, if they have one, and whose moments are compact.
    """

    def __init__(self) -> None:
        self.compact: set[Tensor] = set()
        self._extras: dict[Tensor, Tensor] = {}
        self._offers: dict[Tensor, SavedExtra] = {}
        # The weights that a `state_dict` has shown since the last step, and the masters that a
        # later load has displaced from them.
        self._shown: dict[Tensor, SavedExtra | None] = {}

    def extra(self, weight: Tensor) -> Tensor | None:
        """None if the weight is all there is: it is wide enough, or has never been trained."""
        extra = self._extras.get(weight)
        if extra is None:
            return None
        fits = extra.dtype is EXTRA_DTYPES.get(weight.dtype) or (
            extra.dtype is COMPACT_EXTRA and weight.dtype in HALF_DTYPES
        )
        if not fits or extra.shape != weight.shape:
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
            extra = formats.blank_extra(weight.detach(), compact=weight in self.compact)
            self._extras[weight] = extra
        return extra

    def make_compact(self, weights: Iterable[Tensor]) -> None:
        """Those of `weights` that are large enough, and of a dtype that has such a format."""
        for weight in weights:
            suits = weight.numel() >= _LEAST_COMPACT and weight.dtype in (
                torch.float32,
                *HALF_DTYPES,
            )
            if suits and weight not in self.compact:
                self.compact.add(weight)
                extra = self.extra(weight)
                self._extras.pop(weight, None)
                if extra is not None:
                    self.join(weight, weight.detach(), extra)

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

    def join(self, weight: Tensor, high: Tensor, low: Tensor) -> None:
        """Write the master that a 16-bit value and its extra make, whatever their format."""
        if low.dtype is not COMPACT_EXTRA:
            low = low.to(EXTRA_DTYPES[high.dtype])  # torch's loading may have cast it
        extra = self.ensure(weight)
        targets = [weight.detach()] if extra is None else [weight.detach(), extra]
        for upper, lower, part, *rest in _pieces(high, low, *targets):
            master = formats.read_master(upper.to(part.device), lower.to(part.device))
            formats.write_master(part, rest[0] if rest else None, master)

    def store_as(self, weight: Tensor, dtype: torch.dtype, *, with_master: bool) -> None:
        """Change the dtype in place, keeping the parameter object."""
        if weight.dtype is not dtype:
            value = self.read(weight) if weight.dtype in HALF_DTYPES else weight.detach()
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
        self.compact |= other.compact
        self._extras.update(other._extras)
        self._offers.update(other._offers)

    def saved_extra(self, weight: Tensor) -> SavedExtra | None:
        extra = self.extra(weight)
        return None if extra is None else SavedExtra(weight.dtype, extra, _checksum(weight))

    def offer(self, weight: Tensor, saved: SavedExtra) -> None:
        """Use `saved` if its weight is loaded now, or comes to be before the next step."""
        self._offers[weight] = saved
        self._complete(weight, weight.detach().to(saved.dtype), saved)

    def withdraw_offers(self, weights: Iterable[Tensor] | None = None) -> None:
        for weight in list(self._offers) if weights is None else weights:
            self._offers.pop(weight, None)
        self._shown.clear()

    def note_shown(self, weight: Tensor) -> None:
        if self.extra(weight) is not None:
            self._shown.setdefault(weight, None)

    def before_load(self, weight: Tensor) -> None:
        """Set the master aside if its weight may be loaded back, as after trying an average."""
        if weight in self._shown and self._shown[weight] is None:
            saved = self.saved_extra(weight)
            self._shown[weight] = saved and saved._replace(extra=saved.extra.clone())

    def load(self, weight: Tensor, value: Tensor) -> None:
        """Make `value`, which torch has just copied into the weight, the master."""
        for saved in (self._offers.get(weight), self._shown.get(weight)):
            if self._complete(weight, value, saved):
                return
        if self.extra(weight) is not None and value.data_ptr() != weight.data_ptr():
            self.write(weight, value)

    def _complete(self, weight: Tensor, value: Tensor, saved: SavedExtra | None) -> bool:
        if saved is None or saved.dtype is not value.dtype or saved.extra.shape != value.shape:
            return False
        if _checksum(value) != saved.checksum:
            return False
        self.join(weight, value, saved.extra)
        return True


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
