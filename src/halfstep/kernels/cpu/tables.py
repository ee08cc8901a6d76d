"""Turn tensors into tables of addresses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import reference
from halfstep.kernels.cpu import spans
from halfstep.kernels.cpu.emitting import span_of
from halfstep.kernels.cpu.formats import FP32, KINDS
from halfstep.kernels.cpu.launch import SIZE, SPAN, as_table, launch
from halfstep.kernels.interface import AdamRule, Rule, Slot
from halfstep.kernels.layout import is_dense


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    packed = [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]
    span = {
        dtype: span_of(spans.sum_squares, KINDS.get(dtype, FP32)).address
        for dtype in {tensor.dtype for tensor in packed}
    }
    rows: list[tuple[int, ...]] = [
        (span[t.dtype], t.numel() if t.dtype in KINDS else 0, t.data_ptr()) for t in packed
    ]
    sums = torch.from_numpy(launch(as_table(rows)))
    if not span.keys() <= KINDS.keys():
        others = [index for index, tensor in enumerate(packed) if tensor.dtype not in KINDS]
        sums[others] = reference.sum_squares([packed[index] for index in others])
    return sums


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    if not (slots and applied.item()):
        return
    body: Any
    if slots[0].seed is not None:
        body, variant = spans.compact, len(slots[0].moments) // 2
    elif isinstance(rule, AdamRule):
        body, variant = spans.adam, rule.amsgrad
    else:
        body, variant = spans.sgd, rule.momentum != 0
    addresses: dict[tuple[torch.dtype, torch.dtype], int] = {}
    rows: list[tuple[int, ...]] = []
    grads, weights, scattered = [], [], []
    for slot in slots:
        weight, extra, grad, moments, step, seed = slot
        if not (weight.is_contiguous() and grad.is_contiguous()):
            if not is_dense(weight):
                scattered.append(slot)
                continue
            if grad.stride() != weight.stride():
                grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
        grads.append(grad)  # a copy must outlive the launch
        weights.append(weight)
        dtypes = weight.dtype, grad.dtype
        if dtypes not in addresses:
            addresses[dtypes] = span_of(body, *map(KINDS.get, dtypes), variant).address
        rows.append(
            (
                addresses[dtypes],
                weight.numel(),
                grad.data_ptr(),
                weight.data_ptr(),
                0 if extra is None else extra.data_ptr(),
                0 if step is None else step.data_ptr(),
                seed or 0,
                *map(Tensor.data_ptr, moments),
            )
        )
    if rows:
        table = as_table(rows)
        if slots[0].step is not None:
            counts = table.copy()
            counts[:, SPAN], counts[:, SIZE] = span_of(spans.advance_step).address, 1
            launch(counts)
        launch(table, (-multiplier.item() if rule.maximize else multiplier.item(), *rule))
        # Lets autograd notice a graph that still needs the old weights.
        torch.autograd.graph.increment_version(weights)
    reference.update(rule, scattered, multiplier, applied)
