"""Adam (Kingma and Ba, 2015), and AdamW's decoupled decay (Loshchilov and Hutter, 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfstep.kernels.rules import Codec, Moment, Rule, sqrt, where


@dataclass(frozen=True)
class Adam(Rule):
    """As `torch.optim.Adam` and `AdamW`."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    amsgrad: bool = False
    maximize: bool = False

    moments = (
        Moment("exp_avg", Codec.MEAN),
        Moment("exp_avg_sq", Codec.SQUARE),
        Moment("max_exp_avg_sq"),  # the maximum of a value with rounding noise only creeps up
    )

    def kept(self) -> tuple[Moment, ...]:
        return self.moments if self.amsgrad else self.moments[:2]

    def why_not_compact(self) -> str | None:
        # On a coarse grid, an idle entry's second moment can fall twice as fast as it should. The
        # first must still fall as fast as that one's root, or their ratio, the step, grows.
        if self.betas[0] > self.betas[1]:
            return "betas=({:g}, {:g})".format(*self.betas)
        return "amsgrad=True" if self.amsgrad else None

    def is_tame(self, norm: float) -> bool:
        decays = (
            0 <= self.lr * self.weight_decay <= 1 and 0 <= min(self.betas) <= max(self.betas) < 1
        )
        return decays and self.eps > 1e-20 and abs(self.lr) <= 10 and norm < 1e15

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        beta1, beta2 = self.betas
        grad = -grad if self.maximize else grad
        if self.decoupled_weight_decay:
            weight = weight * (1 - self.lr * self.weight_decay)
        elif self.weight_decay:
            grad = grad + weight * self.weight_decay
        mean = moments[0] + (grad - moments[0]) * (1 - beta1)
        square = moments[1] * beta2 + grad * (1 - beta2) * grad
        new = [mean, square]
        if self.amsgrad:
            new.append(where(moments[2] > square, moments[2], square))
        divisor = sqrt(new[-1]) * (1 / sqrt(1 - beta2**step)) + self.eps
        return weight - mean / divisor * (self.lr / (1 - beta1**step)), new
