"""`FusedSGD`: torch's SGD, with apex's options."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.compat.apex.parallel.LARC import without_decay
from halfstep.internals.optim import without_hooks

_SETTINGS = ("wd_after_momentum", "materialize_master_grads", "set_grad_none", "_has_rate")


class FusedSGD(torch.optim.SGD):
    """`wd_after_momentum` keeps decay out of the momentum. amp reads `materialize_master_grads`."""

    _has_rate = True  # else each group brings its own

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        self._has_rate = lr is not None
        super().__init__(
            params, 0.0 if lr is None else lr, momentum, dampening, weight_decay, nesterov
        )
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in _SETTINGS}}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._has_rate and isinstance(param_group, dict) and "lr" not in param_group:
            raise ValueError(
                "A parameter group has no learning rate. Pass lr= to FusedSGD, or give every group "
                "an 'lr'."
            )
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        late = self.param_groups if self.wd_after_momentum else []
        with torch.no_grad(), disable_casts():
            for group in late:
                for weight in group["params"]:
                    if weight.grad is not None:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
            with without_decay(late):
                without_hooks(super().step)(self)
        return loss
