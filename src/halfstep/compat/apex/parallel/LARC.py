"""LARC: the layer-wise rate of LARS (You et al., 2017), optionally capped at the global rate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep.compat.apex.amp._amp_state import disable_casts

__all__ = ["LARC"]


class LARC:
    """Wraps an optimizer, to give each tensor a learning rate of its own."""

    def __init__(
        self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim = optimizer
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("__"):  # while being copied
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __getstate__(self) -> dict[str, Any]:
        """Without the methods that amp adds, which belong to this object."""
        return {name: vars(self)[name] for name in ("optim", "trust_coefficient", "clip", "eps")}

    def __repr__(self) -> str:
        return f"LARC({self.optim!r})"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def step(self) -> Any:
        """Scale each gradient by its rate, then step the wrapped optimizer."""
        with torch.no_grad(), disable_casts():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._adapt(weight, weight.grad, group["lr"], group.get("weight_decay", 0))
        with without_decay(self.param_groups):
            return self.optim.step()

    def _adapt(self, weight: Tensor, grad: Tensor, lr: float, decay: float) -> None:
        """Fold the decay and the tensor's own rate into `grad`, unless either norm is zero."""
        dtype = torch.promote_types(grad.dtype, torch.float32)
        wide_weight, wide_grad = weight.to(dtype), grad.to(dtype)
        size, slope = torch.linalg.vector_norm(wide_weight), torch.linalg.vector_norm(wide_grad)
        rate = self.trust_coefficient * size / (slope + decay * size + self.eps)
        if self.clip:
            rate = (rate / lr).clamp(max=1)
        adapted = wide_grad.add(wide_weight, alpha=decay).mul_(rate)
        grad.copy_(torch.where((size != 0) & (slope != 0), adapted, wide_grad))


@contextmanager
def without_decay(groups: Sequence[dict[str, Any]]) -> Iterator[None]:
    """For a step whose weight decay has already been applied."""
    decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        yield
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
