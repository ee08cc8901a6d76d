"""Muon (Jordan et al., 2024): momentum, orthogonalised by a Newton-Schulz iteration.

The iteration needs a whole matrix, so each tensor takes three stages. The first and the last are
elementwise rules, which every back end runs in every format, and offloading in slices:

1. `Muon.update` advances the momentum. In the weight's place it is given a temporary, in which it
   leaves what is to be orthogonalised.
2. The iteration makes the direction of that, and rounds to bf16 wherever torch does.
3. `_Descent.update` is the fused write, with that direction in the gradient's place.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.devices.late import moved_to
from halfstep.internals.optim import muon_rate
from halfstep.kernels import Kernels, Slot
from halfstep.kernels.products import Product
from halfstep.kernels.rules import Codec, Moment, Rule, check_finite

_MOST_STEPS = 99  # as in torch
_BOUNDED = (3.4445, -4.775, 2.0315)  # torch's default, which keeps singular values below 1.21
_STAGE_BYTES = 6  # for each element: fp32 and its cast, and later at most three matrices in bf16


@dataclass(frozen=True)
class _Descent(Rule):
    """A step along a direction, after decoupled weight decay."""

    retained: float
    rate: float

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        return weight * self.retained - grad * self.rate, []


@dataclass(frozen=True)
class Muon(Rule):
    """As `torch.optim.Muon`."""

    lr: float
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    eps: float
    ns_steps: float
    adjust_lr_fn: str | None

    moments = (Moment("momentum_buffer", Codec.MEAN),)
    is_elementwise = False

    def check(self, weights: Iterable[Tensor]) -> None:
        numbers = self.lr, self.weight_decay, self.momentum, self.eps, self.ns_steps
        check_finite(self, (*numbers, *self.ns_coefficients))
        if self.ns_steps > _MOST_STEPS or self.ns_steps % 1 or len(self.ns_coefficients) != 3:
            raise ValueError(
                f"Muon has ns_steps={self.ns_steps:g} and ns_coefficients={self.ns_coefficients}. "
                f"Give it a whole number up to {_MOST_STEPS}, and three coefficients."
            )
        for weight in weights:
            if weight.ndim != 2 and weight.grad is not None:
                raise ValueError(
                    f"Muon steps only matrices, and has a parameter of shape {list(weight.shape)}. "
                    "Give that one to another optimizer, such as AdamW, and pass both as a list."
                )

    def is_tame(self, norm: float) -> bool:
        decays = 0 <= self.lr * self.weight_decay <= 1 and 0 <= self.momentum <= 1
        bounded = self.ns_coefficients == _BOUNDED and self.eps > 1e-20
        return decays and bounded and abs(self.lr) <= 10 and norm < 1e15

    def temporaries(self, kernels: Kernels, weights: Iterable[Tensor]) -> int:
        largest = max(weights, key=Tensor.numel, default=None)
        if largest is None:
            return 0
        size = largest.numel()
        return _STAGE_BYTES * size + kernels.product(largest.device).temporaries(size)

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        mean = _between(moments[0], grad, 1 - self.momentum)
        return _between(grad, mean, self.momentum) if self.nesterov else mean, [mean]

    def apply(
        self, kernels: Kernels, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        if applied.is_cpu and not applied:  # a device does the work, and stores none of it
            return
        one, retained = torch.ones_like(multiplier), 1 - self.lr * self.weight_decay
        products = {each: kernels.product(each) for each in {s.weight.device for s in slots}}
        for slot in (each for each in slots if each.weight.numel()):
            weight = slot.weight
            direction = self._direction(kernels, products[weight.device], slot, multiplier, applied)
            descent = _Descent(retained, muon_rate(self.lr, self.adjust_lr_fn, weight.shape))
            kernels.launch(descent, [slot._replace(grad=direction, moments=())], one, applied)
            del direction

    def _direction(
        self, kernels: Kernels, product: Product, slot: Slot, multiplier: Tensor, applied: Tensor
    ) -> Tensor:
        """Laid out like the weight. Each temporary is dropped at its last use."""
        weight, (a, b, c) = slot.weight.detach(), self.ns_coefficients
        x = torch.empty_like(weight, dtype=torch.float32)
        # Both stages draw the noise of this step, and only the last one advances the count.
        step = None if slot.step is None else slot.step.clone()
        kernels.launch(self, [slot._replace(weight=x, extra=None, step=step)], multiplier, applied)
        is_tall = weight.shape[0] > weight.shape[1]  # its transpose has the smaller Gram matrix
        x = (x.T if is_tall else x).to(torch.bfloat16, memory_format=torch.contiguous_format)
        # Unlike torch's own norm, this one is the same with any number of threads.
        norm = kernels.sum_squares([x])[0].sqrt().float().bfloat16().clamp(min=self.eps)
        x.div_(moved_to(x.device, norm))
        for _ in range(int(self.ns_steps)):
            gram = product(x, x.T, symmetric=True)
            gram = product(gram, gram, gram, beta=b, alpha=c, symmetric=True)
            x = product(gram, x, x, beta=a)
            del gram
        x = x.T if is_tall else x
        if x.stride() == weight.stride():
            return x
        return torch.empty_like(weight, dtype=x.dtype).copy_(x)


def _between(start: Any, end: Any, share: float) -> Any:
    """From the nearer side, as `torch.lerp` goes, so that a share of 0 or 1 is exact."""
    return start + (end - start) * share if share < 0.5 else end - (end - start) * (1 - share)
