"""Attention in blocks, with fp32 scores that never leave the cache (Dao et al., 2022).

A block of scores has a key in each row and a query in each column, so that every step of the
softmax runs along a row and vectorises without a reduction. One thread takes a whole head, so
results do not depend on the thread count.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import cfunc, njit
from numpy import float32, float64, int32, int64, uint32
from torch import Tensor

from halfstep.kernels.attention import laid_out_like
from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.formats import BF16, FP16, inlined, load
from halfstep.kernels.cpu.intrinsics import SPAN_SIGNATURE, as_float, pointer
from halfstep.kernels.cpu.launch import launch
from halfstep.kernels.cpu.products import COLUMN_MULTIPLE, product

_B = 64  # queries, and keys, in a block
# The columns of a launch table, after the span and its size. A tensor takes two: the address of
# its head, and the distance between its rows.
_QUERIES, _KEYS, _WIDTH, _CAUSAL = range(2, 6)
_Q, _K, _V, _MASK, _OUT, _STATS, _D_OUT, _D_Q, _D_K, _D_V = range(6, 26, 2)

_looped: Any = njit(error_model="numpy", fastmath={"contract"})


@inlined
def _exp(x: Any) -> Any:
    """For x <= 0, to fp32's precision; zero where the result would be too small to count."""
    bounded = float32(-69) if x < float32(-69) else x  # keeps NaN
    whole = np.floor(bounded * float32(1.442695041) + float32(0.5))
    r = bounded - whole * float32(0.693359375) + whole * float32(2.12194440e-4)
    series = float32(1 / 24) + r * (float32(1 / 120) + r * float32(1 / 720))
    series = float32(1) + r * (float32(1) + r * (float32(0.5) + r * (float32(1 / 6) + r * series)))
    power = int32(whole if whole == whole else float32(0))
    return float32(0) if x < float32(-69) else series * as_float(uint32(int32(power + 127) << 23))


@inlined
def _read(kind: int, row: int, tensor: int, start: int, count: int, to: int, pitch: int) -> None:
    """Widen `count` rows of a 16-bit tensor."""
    at = pointer(row, int64)
    width = at[_WIDTH]
    for i in range(count):
        source, target = at[tensor] + 2 * (start + i) * at[tensor + 1], to + 4 * i * pitch
        for d in range(width):
            pointer(target, float32)[d] = load(kind, source, d)


@_looped
def _transpose(
    source: int, source_row: int, target: int, target_row: int, rows: int, columns: int, factor: Any
) -> None:
    for i in range(rows):
        for j in range(columns):
            value = pointer(source, float32)[i * source_row + j]
            pointer(target, float32)[j * target_row + i] = value * factor


@_looped
def _fill(address: int, count: int, value: Any) -> None:
    for i in range(count):
        pointer(address, float32)[i] = value


@_looped
def _scores(
    row: int, scores: int, keys: int, pitch: int, queries: int, query: int, key: int, count: int
) -> bool:
    """Of `count` keys from `key` on, for the block at `query`. False if all are masked."""
    at, s = pointer(row, int64), pointer(scores, float32)
    mask_row = at[_MASK + 1]
    mask = at[_MASK] + 4 * (key * mask_row + (query if mask_row > _B else 0))
    if at[_MASK]:
        visible = 0
        for j in range(count):
            for i in range(_B):
                visible += pointer(mask, float32)[j * mask_row + i] != -np.inf
            if visible:
                break
        if not visible:
            return False
    product(scores, keys + 4 * key * pitch, pitch, 1, queries, _B, count, _B, at[_WIDTH], False)
    if at[_MASK]:
        for j in range(count):
            for i in range(_B):
                s[j * _B + i] += pointer(mask, float32)[j * mask_row + i]
    if at[_CAUSAL] and key == query:
        for j in range(count):
            _fill(scores + 4 * j * _B, j, float32(-np.inf))
    return True


@_looped
def _softmax_step(scores: int, count: int, running: int, total: int, width: int) -> None:
    """Turn scores into weights, and bring what earlier blocks have summed to the same maximum."""
    s, out = pointer(scores, float32), pointer(total, float32)
    top, sums = pointer(running, float32), pointer(running + 4 * _B, float32)
    shift, decay = pointer(running + 8 * _B, float32), pointer(running + 12 * _B, float32)
    for i in range(_B):
        shift[i] = top[i]
    for j in range(count):
        for i in range(_B):
            shift[i] = s[j * _B + i] if s[j * _B + i] > shift[i] else shift[i]
    for i in range(_B):
        earlier, top[i] = top[i], shift[i]
        shift[i] = float32(0) if shift[i] == -np.inf else shift[i]
        decay[i] = _exp(earlier - shift[i])
        sums[i] *= decay[i]
    for j in range(count):
        for i in range(_B):
            s[j * _B + i] = _exp(s[j * _B + i] - shift[i])
    for j in range(count):
        for i in range(_B):
            sums[i] += s[j * _B + i]
    for d in range(width):
        for i in range(_B):
            out[d * _B + i] *= decay[i]


@_looped
def _softmax_backward(scores: int, slopes: int, count: int, running: int) -> None:
    """Scores become weights, and the weights' gradients become the scores'."""
    s, g = pointer(scores, float32), pointer(slopes, float32)
    shift, share = pointer(running, float32), pointer(running + 4 * _B, float32)
    mean = pointer(running + 8 * _B, float32)
    for j in range(count):
        for i in range(_B):
            s[j * _B + i] = _exp(s[j * _B + i] - shift[i]) * share[i]
    for j in range(count):
        for i in range(_B):
            g[j * _B + i] = s[j * _B + i] * (g[j * _B + i] - mean[i])


@inlined
def _rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@functools.cache
def _forward(kind: int) -> Any:
    def attend(row: int, start: int, stop: int, scalars: int) -> Any:
        at, scale = pointer(row, int64), float32(pointer(scalars, float64)[0])
        length, key_count, width = at[_QUERIES], at[_KEYS], at[_WIDTH]
        pitch = _rounded_up(width, COLUMN_MULTIPLE)
        table, block = 4 * _rounded_up(key_count, _B) * pitch, 4 * _B * pitch
        memory = np.zeros(2 * table + 3 * block + 4 * _B * (_B + 4) + 64, np.uint8)
        keys = _rounded_up(int64(memory.ctypes.data), 64)
        values, rows = keys + table, keys + 2 * table
        queries, total, scores = rows + block, rows + 2 * block, rows + 3 * block
        running = scores + 4 * _B * _B
        _read(kind, row, _K, 0, key_count, keys, pitch)
        _read(kind, row, _V, 0, key_count, values, pitch)
        for query in range(0, length, _B):
            here = min(_B, length - query)
            _read(kind, row, _Q, query, here, rows, pitch)
            _transpose(rows, pitch, queries, _B, here, width, scale)
            _fill(total, pitch * _B, float32(0))
            _fill(running, _B, float32(-np.inf))
            _fill(running + 4 * _B, _B, float32(0))
            for key in range(0, min(key_count, query + _B) if at[_CAUSAL] else key_count, _B):
                count = min(_B, key_count - key)
                if _scores(row, scores, keys, pitch, queries, query, key, count):
                    _softmax_step(scores, count, running, total, width)
                    some = values + 4 * key * pitch
                    product(total, some, 1, pitch, scores, _B, width, _B, count, True)
            found, stats = pointer(running, float32), pointer(at[_STATS] + 8 * query, float32)
            for i in range(here):
                # Kept apart: beside a huge mask value, a logarithm added to it would be lost.
                share = float32(0) if found[_B + i] == 0 else float32(1) / found[_B + i]
                stats[2 * i], stats[2 * i + 1] = 0 if found[i] == -np.inf else found[i], share
                out = at[_OUT] + 4 * (query + i) * at[_OUT + 1]
                _transpose(total + 4 * i, _B, out, 0, width, 1, share)
        return float64(memory[0])  # a use, or it would be freed early

    return compiled(functools.partial(cfunc, SPAN_SIGNATURE), attend, kind)


@functools.cache
def _backward(kind: int) -> Any:
    def attend_back(row: int, start: int, stop: int, scalars: int) -> Any:
        at, scale = pointer(row, int64), float32(pointer(scalars, float64)[0])
        length, key_count, width = at[_QUERIES], at[_KEYS], at[_WIDTH]
        pitch = _rounded_up(width, COLUMN_MULTIPLE)
        table, block = 4 * _rounded_up(key_count, _B) * pitch, 4 * _B * pitch
        memory = np.zeros(4 * table + 6 * block + 4 * _B * (2 * _B + 3) + 64, np.uint8)
        keys = _rounded_up(int64(memory.ctypes.data), 64)
        values, d_keys, d_values = keys + table, keys + 2 * table, keys + 3 * table
        rows = keys + 4 * table
        queries, d_rows, d_outs = rows + block, rows + 2 * block, rows + 3 * block
        outs, d_queries, scores = rows + 4 * block, rows + 5 * block, rows + 6 * block
        slopes, running = scores + 4 * _B * _B, scores + 8 * _B * _B
        _read(kind, row, _K, 0, key_count, keys, pitch)
        _read(kind, row, _V, 0, key_count, values, pitch)
        for query in range(0, length, _B):
            here = min(_B, length - query)
            _read(kind, row, _Q, query, here, rows, pitch)
            _read(kind, row, _D_OUT, query, here, d_rows, pitch)
            _read(kind, row, _OUT, query, here, outs, pitch)
            _transpose(rows, pitch, queries, _B, here, width, scale)
            _transpose(d_rows, pitch, d_outs, _B, here, width, float32(1))
            _fill(d_queries, pitch * _B, float32(0))
            given, stats = pointer(running, float32), pointer(at[_STATS] + 8 * query, float32)
            for i in range(here):
                mean = float32(0)
                for d in range(i * pitch, i * pitch + width):
                    mean += pointer(outs, float32)[d] * pointer(d_rows, float32)[d]
                given[i], given[_B + i], given[2 * _B + i] = stats[2 * i], stats[2 * i + 1], mean
            for key in range(0, min(key_count, query + _B) if at[_CAUSAL] else key_count, _B):
                count, skip = min(_B, key_count - key), 4 * key * pitch
                if _scores(row, scores, keys, pitch, queries, query, key, count):
                    product(slopes, values + skip, pitch, 1, d_outs, _B, count, _B, width, False)
                    _softmax_backward(scores, slopes, count, running)
                    product(d_values + skip, scores, _B, 1, d_rows, pitch, count, pitch, here, True)
                    product(d_keys + skip, slopes, _B, 1, rows, pitch, count, pitch, here, True)
                    product(d_queries, keys + skip, 1, pitch, slopes, _B, width, _B, count, True)
            out = at[_D_Q] + 4 * query * at[_D_Q + 1]
            _transpose(d_queries, _B, out, at[_D_Q + 1], width, here, scale)
        for j in range(key_count):
            d_k = pointer(at[_D_K] + 4 * j * at[_D_K + 1], float32)
            d_v = pointer(at[_D_V] + 4 * j * at[_D_V + 1], float32)
            for d in range(width):
                d_k[d] = pointer(d_keys, float32)[j * pitch + d] * scale
                d_v[d] = pointer(d_values, float32)[j * pitch + d]
        return float64(memory[0])

    return compiled(functools.partial(cfunc, SPAN_SIGNATURE), attend_back, kind)


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """As `kernels.attention.forward`."""
    out = laid_out_like(query, torch.float32)
    stats = query.new_empty((*query.shape[:3], 2), dtype=torch.float32)
    _launch(_forward, [query, key, value, _additive(mask, query, key), out, stats], causal, scale)
    return out.to(query.dtype), stats


def backward(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    out: Tensor, stats: Tensor, causal: bool, scale: float,
) -> list[Tensor]:  # fmt: skip
    """As `kernels.attention.backward`."""
    each_head = key[:, :1].expand(-1, query.shape[1], -1, -1)
    grads = [_by_position(query), _by_position(each_head), _by_position(each_head)]
    given = [query, key, value, _additive(mask, query, key), out, stats.contiguous(), d_out]
    _launch(_backward, [*given, *grads], causal, scale)
    if key.shape[1] != query.shape[1]:
        grads[1:] = [grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in grads[1:]]
    return [grads.pop(0).to(query.dtype) for _ in range(3)]


def _by_position(like: Tensor) -> Tensor:
    """fp32, with each position's heads side by side, as the layer before made them."""
    batch, heads, length, width = like.shape
    return like.new_empty((batch, length, heads, width), dtype=torch.float32).transpose(1, 2)


def _additive(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """In fp32, with a key in each row, and padded to whole blocks of queries.

    One that is the same for all queries gets a single block.
    """
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    columns = _B if mask.shape[2] == 1 else mask.shape[2]
    mask = mask.expand(-1, -1, columns, key.shape[2]).mT
    if mask.dtype is torch.bool:
        mask = torch.zeros(mask.shape, dtype=torch.float32).masked_fill_(~mask, -torch.inf)
    padded = F.pad(mask.float(), (0, -columns % _B), value=-torch.inf)
    return padded.contiguous().expand(*query.shape[:2], -1, -1)


def _launch(factory: Any, tensors: list[Any], causal: bool, scale: float) -> None:
    tensors = [t if t is None or t.stride(3) == 1 else t.contiguous() for t in tensors]
    batch, heads, length, width = tensors[0].shape
    span = factory(BF16 if tensors[0].dtype is torch.bfloat16 else FP16).address
    table = np.zeros((batch, heads, _Q + 2 * len(tensors)), np.int64)
    table[..., :_Q] = span, 1, length, tensors[1].shape[2], width, causal
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            head = np.arange(heads) // (heads // tensor.shape[1])
            offset = np.arange(batch)[:, None] * tensor.stride(0) + head * tensor.stride(1)
            table[..., _Q + 2 * index] = tensor.data_ptr() + offset * tensor.element_size()
            table[..., _Q + 2 * index + 1] = tensor.stride(2)
    launch(table.reshape(batch * heads, -1), (scale,), heavy=True)
