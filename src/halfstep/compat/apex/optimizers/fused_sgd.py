"""`FusedSGD`: torch's SGD, with apex's options."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex._lists import Lists, rows_of
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.compat.apex.optimizers._base import new_flag
from halfstep.compat.apex.parallel.LARC import without_decay
from halfstep.internals.optim import without_hooks
from halfstep.tensors import at_least_fp32

_SETTINGS = ("wd_after_momentum", "materialize_master_grads", "set_grad_none", "_has_rate")


@torch.no_grad()
@disable_casts()
def multi_tensor_sgd(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, weight_decay: float, momentum: float,
    dampening: float, lr: float, nesterov: bool, first_run: bool, wd_after_momentum: bool,
    scale: float,
) -> None:  # fmt: skip
    """`[grads, weights, momenta]`: one step of `FusedSGD` on `grads * scale`.

    The new weights are also rounded into a fourth list, if any. Nothing changes if `flag` is set.
    """
    for grad, weight, mean, *copies in rows_of(tensor_lists, 4 if len(tensor_lists) == 4 else 3):
        master, skipped = at_least_fp32(weight), flag.reshape(()).to(weight.device) != 0
        direction = grad.reshape_as(weight).to(master.dtype) * float(scale)
        results = []
        if weight_decay and not wd_after_momentum:
            direction.add_(master, alpha=weight_decay)
        if momentum:
            old = mean.reshape_as(weight).to(master.dtype)
            new = direction if first_run else (old * momentum).add_(direction, alpha=1 - dampening)
            direction = direction.add(new, alpha=momentum) if nesterov else new
            results.append((mean, new))
        if weight_decay and wd_after_momentum:
            direction = direction.add(master, alpha=weight_decay)
        master = master.sub(direction, alpha=float(lr))
        for target, value in (*results, *((each, master) for each in (weight, *copies))):
            target.copy_(torch.where(skipped, target, value.reshape_as(target)))


class FusedSGD(torch.optim.SGD):
    """`wd_after_momentum` keeps decay out of the momentum. amp reads `materialize_master_grads`."""

    _has_rate = True  # else each group brings its own
    multi_tensor_sgd = staticmethod(multi_tensor_sgd)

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

    @cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        return new_flag(self)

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
