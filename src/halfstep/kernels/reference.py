"""The kernels in plain torch: their definition, and the back end of devices that have no other.

Nothing reads a value back from the device.
"""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import bounds, layout, moments, rules
from halfstep.kernels.formats import read_master, write_master
from halfstep.kernels.layout import Slot

_ROW = 1024
_PIECE = 4096 * _ROW  # bounds the fp64 temporary
_FUNCTIONS: dict[str, Any] = {
    **rules.OPERATORS,
    "truediv": torch.div,  # a number over a tensor would go by the reciprocal
    "power": torch.pow,
    "where": torch.where,
    "sqrt": lambda x: x.double().sqrt().to(x.dtype),  # torch's fp32 root can be off in the last bit
}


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
    address, size = bounds.extent(storage)
    return zlib.crc32((ctypes.c_char * size).from_address(address))


def update(rule: rules.Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    for slot in slots:
        (_update_exact if slot.seed is None else _update_compact)(rule, slot, multiplier, applied)
        if slot.step is not None:
            slot.step.add_(applied)


def _update_exact(rule: rules.Rule, slot: Slot, multiplier: Tensor, applied: Tensor) -> None:
    master = read_master(slot.weight, slot.extra)
    stepped, *new = _step(rule, master, slot.grad.float() * multiplier, slot.moments, slot.step)
    chosen = [torch.where(applied, *pair) for pair in zip(new, slot.moments, strict=True)]
    write_master(slot.weight, slot.extra, torch.where(applied, stepped, master))
    for old, value in zip(slot.moments, chosen, strict=True):
        old.copy_(value)


def _update_compact(rule: rules.Rule, slot: Slot, multiplier: Tensor, applied: Tensor) -> None:
    assert slot.seed is not None and slot.step is not None
    order = layout.dim_order(slot.weight)
    weights, grads = layout.flat(slot.weight, order), layout.flat(slot.grad, order)
    extras = None if slot.extra is None else layout.flat(slot.extra, order)
    for start, stop in layout.stretches(weights):
        weight, extra = weights[start:stop], None if extras is None else extras[start:stop]
        master, grad = read_master(weight, extra), grads[start:stop].float() * multiplier
        old = moments.read(slot.moments, start, stop)
        stepped, *new = _step(rule, master, grad, old, slot.step)
        noise = moments.draw(slot.seed, slot.step + 1, start, stop)
        moments.write(slot.moments, start, moments.encode(new, noise), applied)
        write_master(weight, extra, torch.where(applied, stepped, master), noise)
    if not layout.is_dense(slot.weight):  # then `weights` may be a copy
        ordered = slot.weight.permute(order)
        ordered.copy_(weights.view(ordered.shape))


def _step(
    rule: rules.Rule, master: Tensor, grad: Tensor, old: Sequence[Tensor], taken: Any
) -> list[Tensor]:
    """The new master, and the new moments."""
    formula, numbers = rules.trace(rule)
    known: dict[rules.Term, Any] = {("weight",): master, ("grad",): grad}
    functions: dict[str, Any] = {
        **_FUNCTIONS,
        "moment": old.__getitem__,
        "step": lambda: (taken + 1).double(),
        "number": lambda i: master.new_full((), numbers[i], dtype=torch.float64),
        "scalar": lambda i: rules.evaluate(formula.scalars[i], functions, known).float(),
    }
    return [rules.evaluate(term, functions, known) for term in (formula.weight, *formula.moments)]
