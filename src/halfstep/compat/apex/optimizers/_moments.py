"""What FusedAdam and FusedLAMB share: a step count for each group, and two fp32 moments."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.kernels.rules.adam import Adam
from halfstep.optim.fused import weights_of
from halfstep.optim.optimizers import Fused
from halfstep.tensors import CASTABLE
from halfstep.weights import moments

Group = dict[str, Any]
_ANY_ADAM = Adam(0, (0, 0), 0, 0, False)  # for the keys of its moments


class TwoMoments(Fused):
    """The base of both. A run steps them by their own code, since neither sets `rule` itself."""

    rule = Adam

    def __init__(self, params: ParamsT, defaults: Group, amsgrad: bool, **settings: Any) -> None:
        if amsgrad:
            raise RuntimeError(
                f"{type(self).__name__} has no AMSGrad variant. halfstep.optim.AdamW has one."
            )
        super().__init__(params, defaults)
        vars(self).update(settings, _settings=tuple(settings))

    def __getstate__(self) -> dict[str, Any]:
        names = (*vars(self)["_settings"], "_settings")
        return {**super().__getstate__(), **{name: vars(self)[name] for name in names}}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(vars(self)["set_grad_none"] if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads = [weight.grad for weight in weights_of(self) if weight.grad is not None]
        for grad in grads:
            if grad.layout is not torch.strided or grad.dtype not in CASTABLE:
                raise RuntimeError(
                    f"{type(self).__name__} takes dense fp16, bf16 and fp32 gradients, not "
                    f"{grad.layout} {grad.dtype}. For sparse ones use torch.optim.SparseAdam."
                )
        for group in self.param_groups:
            group["step"] = int(group.get("step", 0)) + 1
        if grads:
            with torch.no_grad(), disable_casts():
                self._update(grads)
        return loss

    def _update(self, grads: list[Tensor]) -> None:
        raise NotImplementedError

    def _entries(self, group: Group) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
        """Each weight that has a gradient, with that gradient and its moments."""
        for weight in dict.fromkeys(group["params"]):
            if weight.grad is not None:
                yield weight, weight.grad, moments.exact(self.state[weight], _ANY_ADAM, weight)
