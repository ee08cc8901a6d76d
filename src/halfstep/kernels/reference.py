"""The kernels in plain torch: their definition, and the back end of devices that have no other.

Each product and sum is rounded to fp32 by itself, in the order written here. Nothing reads a value
back from the device.
"""

import ctypes
import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import layout, noise, packing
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


def checksum(storage: torch.UntypedStorage) -> int:
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    signed = -multiplier if rule.maximize else multiplier
    for slot in slots:
        (_update_exact if slot.seed is None else _update_compact)(rule, slot, signed, applied)
        if slot.step is not None:
            slot.step.add_(applied)


def _update_exact(rule: Rule, slot: Slot, multiplier: Tensor, applied: Tensor) -> None:
    master = read_master(slot.weight, slot.extra)
    stepped, moments = _step(rule, master, slot.grad.float() * multiplier, slot.moments, slot.step)
    for old, new in zip(slot.moments, moments, strict=True):
        old.copy_(torch.where(applied, new, old))
    write_master(slot.weight, slot.extra, torch.where(applied, stepped, master))


def _update_compact(rule: Rule, slot: Slot, multiplier: Tensor, applied: Tensor) -> None:
    assert slot.seed is not None and slot.step is not None
    order = layout.dim_order(slot.weight)
    weights, grads = layout.flat(slot.weight, order), layout.flat(slot.grad, order)
    extras = None if slot.extra is None else layout.flat(slot.extra, order)
    for start, stop in layout.stretches(len(weights)):
        weight, extra = weights[start:stop], None if extras is None else extras[start:stop]
        master, grad = read_master(weight, extra), grads[start:stop].float() * multiplier
        moments = packing.read(slot.moments, start, stop)
        stepped, moments = _step(rule, master, grad, moments, slot.step)
        bits = noise.draw(slot.seed, slot.step + 1, start, stop)
        packing.write(slot.moments, start, packing.encode(moments, bits), applied)
        write_master(weight, extra, torch.where(applied, stepped, master), bits)
    if not layout.is_dense(slot.weight):  # then `weights` may be a copy
        ordered = slot.weight.permute(order)
        ordered.copy_(weights.view(ordered.shape))


def _step(
    rule: Rule, master: Tensor, grad: Tensor, moments: Sequence[Tensor], taken: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    if isinstance(rule, AdamRule):
        assert taken is not None
        return _adam(rule, master, grad, moments, taken + 1)
    return _sgd(rule, master, grad, moments)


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
    root = result[-1].double().sqrt().float()  # torch's fp32 root can be off in the last bit
    return master - mean / (root * correction + rule.eps) * step_size, result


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
