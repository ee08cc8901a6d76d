"""Turn tensors into tables of addresses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import reference
from halfstep.kernels.cpu import spans
from halfstep.kernels.cpu.formats import BF16, FP16, FP32
from halfstep.kernels.cpu.launch import as_table, launch
from halfstep.kernels.interface import AdamRule, Rule, Slot
from halfstep.kernels.layout import is_dense

_KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    packed = [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]
    span = {
        dtype: spans.sum_squares(_KINDS.get(dtype, FP32)).address
        for dtype in {tensor.dtype for tensor in packed}
    }
    rows: list[tuple[int, ...]] = [
        (span[t.dtype], t.numel() if t.dtype in _KINDS else 0, t.data_ptr()) for t in packed
    ]
    sums = torch.from_numpy(launch(as_table(rows)))
    if not span.keys() <= _KINDS.keys():
        others = [index for index, tensor in enumerate(packed) if tensor.dtype not in _KINDS]
        sums[others] = reference.sum_squares([packed[index] for index in others])
    return sums


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    if not (slots and applied.item()):
        return
    factory: Any
    if slots[0].seed is not None:
        factory, variant = spans.compact, len(slots[0].moments) // 2
    elif isinstance(rule, AdamRule):
        factory, variant = spans.adam, rule.amsgrad
    else:
        factory, variant = spans.sgd, rule.momentum != 0
    span_of: dict[tuple[torch.dtype, torch.dtype], int] = {}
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
        if dtypes not in span_of:
            span_of[dtypes] = factory(_KINDS[weight.dtype], _KINDS[grad.dtype], variant).address
        rows.append(
            (
                span_of[dtypes],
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
            counts[:, spans.SPAN], counts[:, spans.SIZE] = spans.advance_step().address, 1
            launch(counts)
        launch(table, (-multiplier.item() if rule.maximize else multiplier.item(), *rule))
        # Lets autograd notice a graph that still needs the old weights.
        torch.autograd.graph.increment_version(weights)
    reference.update(rule, scattered, multiplier, applied)
