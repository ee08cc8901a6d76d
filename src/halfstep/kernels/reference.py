"""The kernels in plain torch: their definition, and the back end of devices that have no other.

Each product and sum is rounded to fp32 by itself, in the order written here. Nothing reads a value
back from the device.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.formats import read_master, write_master
from halfstep.kernels.interface import AdamRule, Rule, SGDRule, Slot

_ROW = 1024
_PIECE = 4096 * _ROW  # bounds the fp64 temporary


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([_sum_squares(tensor) for tensor in tensors])


def _sum_squares(tensor: Tensor) -> Tensor:
    # Torch shares one long sum among its threads, but never a short row.
    pieces = tensor.reshape(-1).split(_PIECE)
    sums = torch.cat([_sum_rows(piece.double().square()) for piece in pieces])
    while len(sums) > _ROW:
        sums = _sum_rows(sums)
    return sums.sum()


def _sum_rows(values: Tensor) -> Tensor:
    return F.pad(values, (0, -len(values) % _ROW)).view(-1, _ROW).sum(1)


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    for slot in slots:
        master = read_master(slot.weight, slot.extra)
        grad = slot.grad.float() * (-multiplier if rule.maximize else multiplier)
        if isinstance(rule, AdamRule):
            assert slot.step is not None
            stepped, moments = _adam(rule, master, grad, slot.moments, slot.step + 1)
            slot.step.add_(applied)
        else:
            stepped, moments = _sgd(rule, master, grad, slot.moments)
        for old, new in zip(slot.moments, moments, strict=True):
            old.copy_(torch.where(applied, new, old))
        write_master(slot.weight, slot.extra, torch.where(applied, stepped, master))


def _adam(
    rule: AdamRule, master: Tensor, grad: Tensor, moments: Sequence[Tensor], step: Tensor
) -> tuple[Tensor, list[Tensor]]:
    if rule.decoupled:
        master = master * (1 - rule.lr * rule.weight_decay)
    elif rule.weight_decay:
        grad = grad + master * rule.weight_decay
    mean = moments[0] + (grad - moments[0]) * (1 - rule.beta1)
    square = moments[1] * rule.beta2 + grad * (1 - rule.beta2) * grad
    result = [mean, square]
    if rule.amsgrad:
        result.append(torch.maximum(moments[2], square))
    step_size = (rule.lr / (1 - rule.beta1 ** step.double())).float()
    correction = (1 / (1 - rule.beta2 ** step.double()).sqrt()).float()
    return master - mean / (result[-1].sqrt() * correction + rule.eps) * step_size, result


def _sgd(
    rule: SGDRule, master: Tensor, grad: Tensor, moments: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    if rule.weight_decay:
        grad = grad + master * rule.weight_decay
    if not moments:
        return master - grad * rule.lr, []
    velocity = grad if rule.first else moments[0] * rule.momentum + grad * (1 - rule.dampening)
    direction = grad + velocity * rule.momentum if rule.nesterov else velocity
    return master - direction * rule.lr, [velocity]
