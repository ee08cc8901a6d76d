"""Warn of a pass without gradients that goes over the budget.

Such a pass keeps nothing for backward, so no plan could make it smaller. It is measured only if
no earlier measurement shows that it fits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from halfstep import errors
from halfstep.memory import refusals
from halfstep.memory.footprint import Footprint
from halfstep.memory.guard import Guard, far_over
from halfstep.memory.heap import Heap
from halfstep.memory.passes import inputs_of
from halfstep.memory.profiles import Shapes

_MOST_MEASUREMENTS = 16  # that are kept for one kind of call


class Evaluations:
    """The calls of a budget's models under `no_grad` or `inference_mode`. It warns once."""

    def __init__(
        self,
        limit: int,
        device: torch.device,
        heap: Heap,
        footprint: Callable[[], Footprint],
        may_compile: Callable[[], bool],
    ) -> None:
        self._may_compile = may_compile
        self._limit, self._device, self._heap, self._footprint = limit, device, heap, footprint
        # By the kind of call: the inputs' shapes, and how many times as much would have fitted.
        self._room: dict[Hashable, list[tuple[Shapes, float]]] = defaultdict(list)
        self._has_warned = self._is_inside = False

    def call(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a model or a region."""
        if self._is_inside:
            self._heap.check()
            return forward(*args, **kwargs)
        self._is_inside = True
        try:
            return self._call(forward, args, kwargs)
        finally:
            self._is_inside = False

    def _call(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, shapes = inputs_of(args, kwargs)
        flags = frozenset(name for name, value in kwargs.items() if value is True)
        known = self._room[id(forward), flags]
        # Attention may grow with the square of a length.
        if self._has_warned or any(_growth(old, shapes) ** 2 <= room for old, room in known):
            with self._heap.watching_forward():
                return forward(*args, **kwargs)
        footprint = self._footprint()
        fixed = footprint.weights + footprint.state + footprint.gathered
        fixed += footprint.accumulating * footprint.gradients

        def warn() -> None:
            if not self._has_warned:
                self._has_warned = True
                errors.warn(refusals.evaluation_is_over(self._limit, watch.peak, fixed))

        self._heap.begin(footprint.existing, footprint.reserved)
        ceiling = far_over(self._limit)
        watch = Guard(self._device, footprint, fixed, self._heap, ceiling, warn, self._may_compile)
        watch.track_all(inputs)
        with watch.watching_forward():
            result = forward(*args, **kwargs)
        if watch.peak > self._limit:
            warn()
        known.insert(0, (shapes, (self._limit - fixed) / max(watch.peak - fixed, 1)))
        del known[_MOST_MEASUREMENTS:]
        return result


def _growth(old: Shapes, new: Shapes) -> float:
    """The most that any input has grown, taking no credit for a dimension that has shrunk."""
    if list(map(len, old)) != list(map(len, new)):
        return math.inf
    factors = (
        math.prod(max(b / max(a, 1), 1.0) for a, b in zip(before, after, strict=True))
        for before, after in zip(old, new, strict=True)
    )
    return max(factors, default=1.0)
