"""What is kept of a tensor: its extremes, and its values at a few fixed places."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep import internals
from halfstep.memory import storages
from halfstep.ops.deferred import Deferred

_SAMPLE = 1024
_MOST_SAMPLES = 4  # of one module, which may be called in a loop


class Summary(NamedTuple):
    """A tensor's extremes, and a sample of its elements."""

    low: float  # NaN if any element is
    high: float
    dtype: torch.dtype
    numel: int
    sample: np.ndarray

    @property
    def broken(self) -> bool:
        """Whether the tensor holds NaN or +inf."""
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
    if isinstance(tensor, Deferred):  # from a model of another run
        return None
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


@dataclass
class Tally:
    """Summaries of one module's tensors of one kind, such as its outputs, in one pass."""

    largest: float = 0.0  # among those that are finite
    finite: bool = True
    broken: bool = False
    summaries: dict[Hashable, Summary] = field(default_factory=dict)

    def add(self, summary: Summary | None, key: Hashable = None) -> None:
        """Without a `key`, tensors of two passes are paired in the order they were added."""
        if summary is None:
            return
        largest = max(-summary.low, summary.high)
        if not math.isfinite(largest):
            self.finite, self.broken = False, self.broken or summary.broken
            largest = float(np.abs(summary.sample[np.isfinite(summary.sample)]).max(initial=0))
        self.largest = max(self.largest, largest)
        if key is not None or len(self.summaries) < _MOST_SAMPLES:
            self.summaries[len(self.summaries) if key is None else key] = summary


def relative_error(
    expected: Tally, found: Tally, scale: float = 1.0, *, below: float = math.inf
) -> float | None:
    """The norm of the difference over that of `expected`, or None if no tensors correspond.

    `found` carries the loss scale `scale`. Only elements that should be `below` that size after
    scaling count towards the difference.
    """
    both = [
        (ours.sample, theirs.sample, np.full(len(ours.sample), ours.numel / len(ours.sample)))
        for key, ours in expected.summaries.items()
        if (theirs := found.summaries.get(key)) is not None and theirs.numel == ours.numel
    ]
    if not both:
        return None
    wide, narrow, weights = (np.concatenate(p, dtype=np.float64) for p in zip(*both, strict=True))
    masked = ~(np.abs(wide) < 1e30)  # masks are filled with their dtype's lowest number
    wide[masked] = narrow[masked] = 0
    if not np.isfinite(narrow).all():
        return math.inf
    wrong = (weights * (narrow / scale - wide) ** 2 * (np.abs(wide) * scale < below)).sum()
    whole = (weights * wide**2).sum()
    return math.sqrt(wrong / whole) if whole else 0.0
