"""LAMB (You et al., 2019): Adam's direction, with a step in proportion to each tensor's norm."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.optimizers._base import ApexOptimizer, Entry, Group, Verdict
from halfstep.tensors import at_least_fp32

__all__ = ["FusedLAMB"]


class FusedLAMB(ApexOptimizer):
    """LAMB, after clipping all gradients together to `max_grad_norm`."""

    adam_w_mode: int
    use_nvlamb: bool
    _tensors_in_update = 6

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(
            params,
            defaults,
            amsgrad,
            adam_w_mode=int(adam_w_mode),
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
        )

    def _update(self, grads: list[Tensor], verdict: Verdict | None) -> None:
        norm = self._kernels.sum_squares(grads).sum().sqrt()
        divisor = clip_divisor(norm, self.defaults["max_grad_norm"])
        for group in self.param_groups:
            lamb_update(group, self._entries(group), divisor, self.adam_w_mode, self.use_nvlamb)


def clip_divisor(norm: Tensor, max_norm: float) -> Tensor:
    """What brings gradients whose joint norm is `norm` within `max_norm`; 0 means no limit."""
    return (norm / (max_norm or torch.inf)).clamp(min=1)


def lamb_update(
    group: Group,
    entries: Iterable[Entry],
    divisor: Tensor,
    decoupled: int,  # decay joins the direction, and not the gradient
    always_adapt: bool | None,  # the trust ratio applies to tensors without decay too
) -> None:
    """Step each weight and its moments on `grad / divisor`, in at least fp32. It never waits."""
    (beta1, beta2), decay, step = group["betas"], group["weight_decay"], group["step"]
    first, second = (
        _correction(b, step) if group["bias_correction"] else 1 for b in group["betas"]
    )
    for weight, grad, (mean, square) in entries:
        master = at_least_fp32(weight)
        grad = grad.to(master.dtype) / divisor.to(master.dtype).to(grad.device)
        if decay and not decoupled:
            grad = grad.add(master, alpha=decay)
        mean.mul_(beta1).add_(grad, alpha=1 - beta1 if group["grad_averaging"] else 1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        root = (square.to(master.dtype) / second).sqrt_().add_(group["eps"])
        direction = (mean.to(master.dtype) / first).div_(root)
        if decay and decoupled:
            direction.add_(master, alpha=decay)
        if decay or always_adapt:
            size, length = torch.linalg.vector_norm(master), torch.linalg.vector_norm(direction)
            direction.mul_(torch.where((size != 0) & (length != 0), size / length, 1.0))
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.device == direction.device:
            direction, lr = direction.mul_(lr.reshape(())), 1
        weight.copy_(master.sub_(direction, alpha=float(lr)))


def _correction(beta: float, step: int | Tensor) -> float | Tensor:
    """`1 - beta**step`. For a count on the device, in a form that is accurate in fp32."""
    if isinstance(step, Tensor):
        return -torch.expm1(step.reshape(()) * (math.log(beta) if beta else -math.inf))
    return 1 - beta**step
