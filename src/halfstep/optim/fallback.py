"""Let an optimizer's own code step on fp32 masters and true gradients, and foresee its state."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import internals
from halfstep.optim.fused import weights_of
from halfstep.tensors import tensors_in, total_bytes
from halfstep.weights.gradients import true_gradient
from halfstep.weights.state import States

_LIKE_ADAM = 8.0  # bytes of state for each element


class SwappedMasters:
    """While shown, each parameter object of the optimizer holds its master.

    The objects are the same, so state, attributes and wrappers that are keyed on them all work.
    """

    def __init__(self, optimizer: Optimizer, states: States) -> None:
        self._weights, self._states = weights_of(optimizer), states
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self._grads: list[tuple[Tensor, Tensor | None]] = []

    def show(self, multiplier: Tensor, only: Iterable[Tensor] | None = None) -> None:
        """With `only`, the other weights appear to have no gradient."""
        chosen = set(self._weights if only is None else only)
        factor = None if multiplier == 1 else multiplier
        for weight in self._weights:
            grad = weight.grad if weight in chosen else None
            true = None if grad is None else true_gradient(grad, factor)
            if weight in chosen and weight.requires_grad:
                self._states[weight].ensure_master()
            if weight in chosen and self._states[weight].extra() is not None:
                master = self._states[weight].read().requires_grad_(weight.requires_grad)
                master.grad = true
                internals.swap_contents(weight, master)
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
            internals.swap_contents(weight, master)
            if keep:
                self._states[weight].write(master)

    def __enter__(self) -> "SwappedMasters":
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self.hide(keep=kind is None)


def moment_bytes(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """Bytes of state for each element, from a step of a copy on a small tensor."""
    kind: Any = next(k for k in type(optimizer).__mro__ if not k.__module__.startswith("halfstep."))
    if kind.__module__.split(".")[:2] != ["torch", "optim"]:
        return _LIKE_ADAM  # nobody else's code is run for a guess
    weight = torch.ones(32, 32, dtype=torch.float32, device="cpu")
    weight.grad = torch.ones_like(weight)
    settings = {key: copy.copy(value) for key, value in group.items() if key != "param_names"}
    settings.update(params=[weight], capturable=False, fused=None)
    probe = kind.__new__(kind)
    try:
        probe.__setstate__(
            {
                "defaults": dict(optimizer.defaults),
                "state": defaultdict(dict),
                "param_groups": [settings],
            }
        )
        probe.step()
    except (RuntimeError, TypeError, KeyError, AttributeError):  # it wants a closure, or the like
        return _LIKE_ADAM
    full = [tensor for tensor in tensors_in(probe.state[weight]) if tensor.ndim]
    return total_bytes(full) / weight.numel()
