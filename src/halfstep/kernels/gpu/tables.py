"""Turn tensors into tables of addresses on the device, and launch. The host never waits."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from halfstep.kernels import reference
from halfstep.kernels.gpu import formats, programs, rules
from halfstep.kernels.interface import AdamRule, Rule, Slot
from halfstep.kernels.layout import is_dense

KINDS = {
    torch.float32: formats.FP32.value,
    torch.bfloat16: formats.BF16.value,
    torch.float16: formats.FP16.value,
}
OPTIONS = {"enable_fp_fusion": False}  # a fused multiply-add would round unlike the other back ends

Row = tuple[int, ...]  # from SIZE on


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET=1 was set when the kernels were defined."""
    return not isinstance(programs.update, triton.JITFunction)


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    sums = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    dense = [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]
    launches: dict[tuple[int, bool], list[Row]] = defaultdict(list)
    for index, tensor in enumerate(dense):
        size, address = tensor.numel(), tensor.data_ptr()
        if tensor.dtype not in KINDS:
            sums[index] = reference.sum_squares([tensor])[0]
        elif size:
            launches[KINDS[tensor.dtype], _aligned(size, address)].append((size, address, index))
    with _launching_on(device):
        for variant, rows in launches.items():
            table, chunks = _table(rows, device)
            partial = sums.new_empty(chunks)
            programs.sum_chunks[(chunks,)](table, len(rows), partial, *variant, num_warps=8)
            programs.sum_rows[(len(rows),)](table, partial, sums)
    return sums


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    launches: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    served, scattered = [], []
    for slot in slots:
        weight, extra, grad, moments, step, seed = slot
        if not is_dense(weight):
            scattered.append(slot)
            continue
        if grad.stride() != weight.stride():
            grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
        served.append((weight, grad))  # a copy must outlive the launch
        arrays = weight.numel(), grad.data_ptr(), weight.data_ptr(), _address(extra)
        held = [moment.data_ptr() for moment in moments]
        count = len(held) if seed is None else len(held) // 2
        kinds = KINDS[weight.dtype], KINDS[grad.dtype]
        variant = *kinds, count, seed is not None, _aligned(*arrays, *held)
        launches[variant].append((*arrays, _address(step), seed or 0, *held))
    with _launching_on(applied.device):
        for variant, rows in launches.items():
            table, chunks = _table(rows, applied.device, rule)
            if slots[0].step is not None:
                blocks = triton.cdiv(len(rows), programs.ROWS_AT_ONCE.value)
                programs.advance_steps[(blocks,)](table, len(rows), applied, **OPTIONS)
            if chunks:
                programs.update[(chunks,)](
                    table, len(rows), multiplier, applied, *variant, **OPTIONS
                )
    # Lets autograd notice a graph that still needs the old weights.
    torch.autograd.graph.increment_version([weight for weight, _ in served])
    if scattered:
        reference.update(rule, scattered, multiplier, applied)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _aligned(*sizes_and_addresses: int) -> bool:
    return functools.reduce(operator.or_, sizes_and_addresses) % 16 == 0


def _table(rows: list[Row], device: torch.device, rule: Rule | None = None) -> tuple[Tensor, int]:
    """Also returns the number of chunks."""
    header, columns = programs.HEADER.value, programs.COLUMNS.value
    # Torch reuses pinned memory only once the copy from it has finished.
    pinned = device.type == "cuda"
    host = torch.zeros(
        header + len(rows) * columns, dtype=torch.int64, device="cpu", pin_memory=pinned
    )
    words = host.numpy()
    if rule is not None:
        words[:4].view(np.float32)[:] = rules.settings(rule)
    if isinstance(rule, AdamRule):
        words[4:7].view(np.float64)[:] = rule.lr, rule.beta1, rule.beta2
    body = words[header:].reshape(len(rows), columns)
    body[:, 1 : 1 + len(rows[0])] = rows
    chunks = -(-body[:, programs.SIZE.value] // programs.CHUNK.value)
    body[:, programs.FIRST_CHUNK.value] = chunks.cumsum() - chunks
    return host.to(device, non_blocking=True), int(chunks.sum())


def _launching_on(device: torch.device) -> AbstractContextManager[Any]:
    # The interpreter computes with NumPy, which warns of what IEEE arithmetic does by design.
    return torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
