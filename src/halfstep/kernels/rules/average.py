"""One step of an exponential moving average, which loses no increment however small.

With a decay of 0.9999 and a value near 1, rounding to nearest would ignore any weight within 6e-4
of its average. So each sum goes up or down to a neighbour in fp32, by a threshold that moves from
step to step. Multiples of the golden ratio fill the interval evenly, so the errors of successive
steps cancel. Those of random thresholds would add up as a random walk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from halfstep.kernels.rules import Rule, where

_GOLDEN = (5**0.5 - 1) / 2
_TO_NEIGHBOUR = 2.0**-24 * (1 + 2.0**-23)  # `x + abs(x) * this` rounds to the next fp32


@dataclass(frozen=True)
class Blend(Rule):
    """Its weight is the average, and its gradient is the value that the average follows."""

    decay: float
    threshold: float

    @classmethod
    def at(cls, step: int, decay: float) -> Self:
        """It depends on the count alone, so all ranks and a resumed run round alike."""
        return cls(decay, (0.5 + step * _GOLDEN) % 1)

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        if not self.decay:
            return grad, []
        change = (grad - weight) * (1 - self.decay)
        near = weight + change
        lost = change - (near - weight)
        reach = where(near < 0, -near, near) * _TO_NEIGHBOUR
        above, below = near + reach, near - reach
        rounded = where(lost < (below - near) * (1 - self.threshold), below, near)
        rounded = where(lost > (above - near) * self.threshold, above, rounded)
        return where(reach > -1, rounded, grad), []  # a mask's -inf would give NaN
