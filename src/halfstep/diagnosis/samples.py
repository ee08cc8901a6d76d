"""What is kept of a tensor: its extremes, and its values at a few fixed places."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep import internals
from halfstep.memory import storages

_SAMPLE = 1024
_MOST_SAMPLES = 4  # of one module, which may be called in a loop


class Summary(NamedTuple):
    low: float  # NaN if any element is
    high: float
    dtype: torch.dtype
    numel: int
    sample: np.ndarray

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def broken(self) -> bool:
        return is_broken(self.high)


def is_broken(high: float) -> bool:
    """Of a tensor's maximum: whether it holds NaN or +inf. Masks hold -inf on purpose."""
    return not high < math.inf


def is_readable(value: object) -> bool:
    return isinstance(value, Tensor) and storages.is_plain(value) and value.numel() > 0


def extremes(tensor: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(tensor if tensor.element_size() > 1 else tensor.float())
    return low.item(), high.item()


def summarise(tensor: Tensor) -> Summary | None:
    with storages.unobserved():
        tensor = tensor.detach()
        if tensor.layout is not torch.strided and not tensor.is_nested:
            tensor = internals.sparse_values(tensor)
        if not is_readable(tensor) or tensor.is_complex():
            return None
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            tensor = tensor.float()
        count = tensor.numel()
        sample = tensor.take(_places(count).to(tensor.device))
        return Summary(*extremes(tensor), tensor.dtype, count, sample.float().cpu().numpy())


@functools.lru_cache(maxsize=256)
def _places(count: int) -> Tensor:
    """Scattered, since a stride could meet one channel only."""
    if count <= _SAMPLE:
        return torch.arange(count, device="cpu")
    return torch.from_numpy(np.sort(np.random.default_rng(0).integers(count, size=_SAMPLE)))


class Tally:
    """The tensors of one kind that one module has had in one pass."""

    def __init__(self) -> None:
        self.largest = 0.0  # among those that are finite
        self.finite = True
        self.broken = False
        self.summaries: dict[Hashable, Summary] = {}

    def add(self, summary: Summary | None, key: Hashable = None) -> None:
        """Without a `key`, tensors of two passes are paired in the order of their coming."""
        if summary is None:
            return
        largest = summary.largest
        if not math.isfinite(largest):
            self.finite, self.broken = False, self.broken or summary.broken
            largest = float(np.abs(summary.sample[np.isfinite(summary.sample)]).max(initial=0))
        self.largest = max(self.largest, largest)
        if key is not None or len(self.summaries) < _MOST_SAMPLES:
            self.summaries[len(self.summaries) if key is None else key] = summary

    def values(self) -> np.ndarray:
        return np.concatenate([each.sample for each in self.summaries.values()], dtype=np.float64)


class Pair(NamedTuple):
    """The same elements in fp32 and in 16 bits, each with the number that it stands for."""

    expected: np.ndarray
    found: np.ndarray
    weights: np.ndarray

    def error(self, among: np.ndarray | bool = True) -> float:
        """The norm of the difference, relative to that of all that was expected."""
        if not np.isfinite(self.found).all():
            return math.inf
        wrong = (self.weights * (self.found - self.expected) ** 2 * among).sum()
        whole = (self.weights * self.expected**2).sum()
        return math.sqrt(wrong / whole) if whole else 0.0


def pair(expected: Tally, found: Tally | None, scale: float = 1.0) -> Pair | None:
    """`scale` is the factor that `found` carries."""
    others = {} if found is None else found.summaries
    both = [
        (ours.sample, theirs.sample, np.full(len(ours.sample), ours.numel / len(ours.sample)))
        for key, ours in expected.summaries.items()
        if (theirs := others.get(key)) is not None and theirs.numel == ours.numel
    ]
    if not both:
        return None
    wide, narrow, weights = (
        np.concatenate(part, dtype=np.float64) for part in zip(*both, strict=True)
    )
    masked = ~(np.abs(wide) < 1e30)  # masks are filled with their dtype's lowest number
    wide[masked] = narrow[masked] = 0
    return Pair(wide, narrow / scale, weights)
