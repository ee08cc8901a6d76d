"""Stochastic gradient descent, with momentum or Nesterov's momentum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfstep.kernels.rules import Codec, Moment, Rule


@dataclass(frozen=True)
class SGD(Rule):
    """As `torch.optim.SGD`, where the first gradient becomes the momentum undampened."""

    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool = False

    moments = (Moment("momentum_buffer", Codec.MEAN),)

    def kept(self) -> tuple[Moment, ...]:
        return self.moments if self.momentum else ()

    def is_tame(self, norm: float) -> bool:
        decays = 0 <= self.lr * self.weight_decay <= 1 and 0 <= self.momentum < 1
        return decays and abs(self.lr) * norm < 1e15 and norm < 1e15

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        grad = -grad if self.maximize else grad
        if self.weight_decay:
            grad = grad + weight * self.weight_decay
        if not self.momentum:
            return weight - grad * self.lr, []
        velocity = grad if self.first else moments[0] * self.momentum + grad * (1 - self.dampening)
        direction = grad + velocity * self.momentum if self.nesterov else velocity
        return weight - direction * self.lr, [velocity]
