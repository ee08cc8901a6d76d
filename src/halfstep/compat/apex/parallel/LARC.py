"""`LARC`, a wrapper that gives each tensor a learning rate of its own."""

from typing import Any

import torch

from halfstep.compat._imports import refusal
from halfstep.compat.apex.amp._switch import disable_casts
from halfstep.compat.apex.parallel._larc import adapt_gradient, without_decay

__getattr__ = refusal(__name__)


class LARC:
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
        with torch.no_grad(), disable_casts():
            for group in self.param_groups:
                lr, decay = group["lr"], group.get("weight_decay", 0)
                for weight in group["params"]:
                    if weight.grad is not None:
                        adapt_gradient(
                            weight,
                            weight.grad,
                            lr,
                            decay,
                            self.trust_coefficient,
                            self.clip,
                            self.eps,
                        )
        with without_decay(self.param_groups):
            return self.optim.step()
