"""Hand tensors to the attention kernel."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.attention import laid_out_like
from halfstep.kernels.cpu import job_queue
from halfstep.kernels.cpu.attention_blocks import QUERIES, attend, attend_back, scratch_size
from halfstep.kernels.cpu.emitting import span_of
from halfstep.kernels.formats import KINDS


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """As `kernels.attention.forward`."""
    out = laid_out_like(query)
    stats = query.new_empty((*query.shape[:3], 2), dtype=torch.float32)
    tensors = [query, key, value, _additive(mask, query, key), stats, out]
    _launch(tensors, causal, scale, backward=False)
    return out, stats


def backward(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    stats: Tensor, causal: bool, scale: float,
) -> list[Tensor]:  # fmt: skip
    """As `kernels.attention.backward`."""
    grouped = key.shape[1] != query.shape[1]
    shared = key.shape[2], torch.float32 if grouped else query.dtype
    grads = [_by_position(query, *each) for each in ((query.shape[2], query.dtype), shared, shared)]
    tensors = [query, key, value, _additive(mask, query, key), stats.contiguous(), d_out]
    _launch([*tensors, *grads], causal, scale, backward=True)
    if grouped:
        grads[1:] = [g.unflatten(1, (key.shape[1], -1)).sum(2).to(query.dtype) for g in grads[1:]]
    return grads


def _by_position(query: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """With each position's heads side by side, as the layer before made them."""
    batch, heads, _, width = query.shape
    strides = (length * heads * width, width, heads * width, 1)
    return query.new_empty_strided((batch, heads, length, width), strides, dtype=dtype)


def _additive(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """In fp32, with a key in each row, and padded to whole blocks of queries.

    One that is the same for all queries gets a single block.
    """
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    columns = QUERIES if mask.shape[2] == 1 else mask.shape[2]
    mask = mask.expand(-1, -1, columns, key.shape[2]).mT
    shape = (*mask.shape[:3], columns + -columns % QUERIES)
    padded = mask.new_full(shape, -torch.inf, dtype=torch.float32)
    if mask.dtype is torch.bool:
        padded[..., :columns].masked_fill_(mask, 0)
    else:
        padded[..., :columns] = mask
    return padded.expand(*query.shape[:2], -1, -1)


def _launch(tensors: list[Any], causal: bool, scale: float, backward: bool) -> None:
    tensors = [t if t is None or t.stride(3) == 1 else t.contiguous() for t in tensors]
    layouts = tuple([t if t is None else (t.dtype, t.shape, t.stride()) for t in tensors])
    _plan(layouts, causal, scale, backward, torch.get_num_threads()).run(*tensors)


@functools.lru_cache(maxsize=256)
def _plan(layouts: Any, causal: bool, scale: float, backward: bool, threads: int) -> job_queue.Plan:
    (dtype, (batch, heads, length, width), _), (_, (_, key_heads, key_count, _), _) = layouts[:2]
    arguments = [heads, length, key_count, width, causal]
    arguments += struct.unpack("q", struct.pack("d", scale))
    for layout in layouts:
        kind, shape, (by_batch, by_head, by_row, _) = layout or layouts[0]
        arguments += by_batch * kind.itemsize, by_head * kind.itemsize, by_row, heads // shape[1]
    if backward:
        span = span_of(attend_back, KINDS[dtype], key_heads != heads)
    else:
        span = span_of(attend, KINDS[dtype])
    scratch = scratch_size(key_count, width, backward)
    return job_queue.Plan(span, arguments, batch * heads, scratch, threads)
