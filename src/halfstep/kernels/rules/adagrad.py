"""Adagrad (Duchi et al., 2011)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfstep.kernels.rules import Moment, Rule, sqrt


@dataclass(frozen=True)
class Adagrad(Rule):
    """Decoupled decay stays out of the sum of squares, and is not divided by its root."""

    lr: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool

    moments = (Moment("sum"),)

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        if self.decoupled_weight_decay:
            weight = weight * (1 - self.lr * self.weight_decay)
        elif self.weight_decay:
            grad = grad + weight * self.weight_decay
        total = moments[0] + grad * grad
        return weight - grad / (sqrt(total) + self.eps) * self.lr, [total]
