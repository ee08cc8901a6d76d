"""Let an optimizer's own code step on fp32 masters and true gradients."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep import _torch
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.weights.gradients import true_gradient
from halfstep.weights.masters import Masters


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return list(dict.fromkeys(w for group in optimizer.param_groups for w in group["params"]))


class StandIns:
    """While shown, each parameter object of the optimizer holds its master.

    The objects are the same, so state, attributes and wrappers that are keyed on them all work.
    """

    def __init__(self, optimizer: Optimizer, masters: Masters) -> None:
        self._weights, self._masters = weights_of(optimizer), masters
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self._grads: list[tuple[Tensor, Tensor | None]] = []

    def show(self, multiplier: Tensor, only: Iterable[Tensor] | None = None) -> None:
        """With `only`, the other weights appear to have no gradient."""
        chosen = set(self._weights if only is None else only)
        factor = None if multiplier == 1 else multiplier
        for weight in self._weights:
            grad = weight.grad if weight in chosen else None
            true = None if grad is None else true_gradient(grad, factor)
            if weight.dtype in HALF_DTYPES and weight in chosen and weight.requires_grad:
                self._masters.ensure(weight)
            if weight in chosen and self._masters.extra(weight) is not None:
                master = self._masters.read(weight).requires_grad_(weight.requires_grad)
                master.grad = true
                _torch.swap_contents(weight, master)
                self._swapped.append((weight, master))
            else:
                self._grads.append((weight, weight.grad))
                weight.grad = None if true is None else true.to(weight.grad_dtype or true.dtype)

    def were_cleared(self) -> bool:
        """Whether the optimizer has called `zero_grad` on what it was shown."""
        return not any(w.grad is not None and w.grad.to_dense().any() for w in self._weights)

    def hide(self, *, keep: bool) -> None:
        while self._grads:
            weight, grad = self._grads.pop()
            weight.grad = grad
        while self._swapped:
            weight, master = self._swapped.pop()
            _torch.swap_contents(weight, master)
            if keep:
                self._masters.write(weight, master)

    def __enter__(self) -> "StandIns":
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self.hide(keep=kind is None)
