"""LAMB (You et al., 2019): Adam's direction, with a step in proportion to each tensor's norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LambRule(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # decay joins the direction, and not the gradient
    bias_correction: bool
    grad_averaging: bool  # the gradient enters the mean with weight 1 - beta1, and not 1
    always_adapt: bool  # the trust ratio applies to tensors without decay too


def clip_divisor(norm: Tensor, max_norm: float) -> Tensor:
    """What brings gradients whose joint norm is `norm` within `max_norm`; 0 means no limit."""
    return (norm / (max_norm or torch.inf)).clamp(min=1).float()


def lamb_update(
    rule: LambRule,
    weight: Tensor,
    grad: Tensor,
    moments: Sequence[Tensor],
    step: int,
    divisor: Tensor,
) -> None:
    """Step `weight` and its moments on `grad / divisor`, in fp32. Nothing waits for the device."""
    master, grad = weight.float(), grad.float() / divisor.to(grad.device)
    mean, square = moments
    if rule.weight_decay and not rule.decoupled:
        grad = grad.add(master, alpha=rule.weight_decay)
    mean.mul_(rule.beta1).add_(grad, alpha=1 - rule.beta1 if rule.grad_averaging else 1)
    square.mul_(rule.beta2).addcmul_(grad, grad, value=1 - rule.beta2)
    first, second = (
        1 - beta**step if rule.bias_correction else 1 for beta in (rule.beta1, rule.beta2)
    )
    direction = (mean.float() / first).div_((square.float() / second).sqrt_().add_(rule.eps))
    if rule.weight_decay and rule.decoupled:
        direction.add_(master, alpha=rule.weight_decay)
    if rule.weight_decay or rule.always_adapt:
        size, length = torch.linalg.vector_norm(master), torch.linalg.vector_norm(direction)
        direction.mul_(torch.where((size != 0) & (length != 0), size / length, 1.0))
    weight.copy_(master.sub_(direction, alpha=rule.lr))
