"""Notice a loop that relies on a gradient which is no longer the weight's.

A gradient keeps its object where it can. It cannot if it is a view or a shard, or under DDP.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from halfstep import errors, internals
from halfstep.weights.state import ParameterState

_CURE = "Read `.grad` again after each backward pass and after unscaling."


class StaleGradients:
    """Warns once for a run.

    Attributes:
        has_buckets: Whether DDP may make gradients views of its own tensors.
    """

    def __init__(self, watched: Mapping[Tensor, ParameterState]) -> None:
        self._watched = watched
        self.has_buckets = self._has_warned = False
        self._left: list[tuple[Tensor, weakref.ref[Tensor], int]] = []  # with weight and version

    @contextmanager
    def replacing(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Around work that may give these weights new gradients, and write to the old ones."""
        self.check()
        old = [(weight, weakref.ref(weight.grad)) for weight in weights if weight.grad is not None]
        try:
            yield
        finally:
            old += [(weight, ref) for weight, ref, _ in self._left]
            known = {id(ref()): (weight, ref) for weight, ref in old}
            self._left = [
                (weight, ref, internals.version(grad))
                for weight, ref in known.values()
                if (grad := ref()) is not None and grad is not weight.grad
            ]

    def check(self) -> None:
        """Look for edits to those that have been replaced."""
        for weight, ref, version in self._left:
            if (grad := ref()) is None or weight.grad is None or weight.grad is grad:
                continue
            if internals.version(grad) != version and weight in self._watched:
                self._warn(
                    f"A tensor that was the gradient of {self._watched[weight].name!r} has been "
                    f"edited after another took its place, so the step misses that edit. {_CURE}"
                )

    def before_widening(self, state: ParameterState, grad: Tensor) -> None:
        if self._has_warned or self.has_buckets or grad.requires_grad:
            return
        # One holder is its own weight, so the search for another is rare.
        others = () if internals.holders_of(grad) == 1 or internals.is_view(grad) else self._watched
        if internals.views_a_python_tensor(grad) or sum(each.grad is grad for each in others) > 1:
            self._warn(
                f"The gradient of {state.name!r} is a view, as of a flat buffer, or is another "
                "weight's too. A 16-bit weight's gradient adds up in fp32, in new memory, which is "
                "not shared. Read and edit each `.grad` by itself, or use a '-mixed' precision."
            )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            errors.warn(message)
