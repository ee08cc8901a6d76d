"""The attention kernel: blocks of fp32 scores that never leave the cache (Dao et al., 2022).

A block of scores has a key in each row and a query in each column, so that every step of the
softmax runs along a row and needs no reduction. One thread takes a whole head, so results do not
depend on the thread count.
"""

import functools
import math
import struct
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import bounds
from halfstep.kernels.attention import laid_out_like
from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import LANES, Array, Variable, loop, sweep, when
from halfstep.kernels.cpu.threads import Plan, Worker
from halfstep.kernels.cpu.tiles import COLUMNS, SQUARE, multiply, prefetch_line, transposed
from halfstep.kernels.cpu.values import (
    F32,
    F64,
    I32,
    Operand,
    Value,
    constant,
    exp,
    fma,
    maximum,
    minimum,
    where,
)
from halfstep.kernels.formats import FP32, KINDS

QUERIES, _KEYS = 64, 96  # of a block
_ROWS = 8 if LANES == 16 else 6  # of a tile; it divides `_KEYS`
# Of the tensors that a span is given, in order.
_Q, _K, _V, _MASK, _STATS, _OUT, _D_Q, _D_K, _D_V = range(9)
_D_OUT = _OUT
_SIZES, _FIELDS = 6, 4  # the arguments before the tensors, and those of each
_ROLE = "an operand of attention"


def _pitch(width: Any) -> Any:
    return (width + (COLUMNS - 1)) // COLUMNS * COLUMNS


class _Head:
    """The scratch memory of one head, and the steps that forward and backward share."""

    def __init__(self, kind: int, tensors: int, given: tuple[Value, ...]) -> None:
        self._kind, self._worker = kind, Worker(*given)
        self._arguments = [self._worker.arguments[i] for i in range(_SIZES + _FIELDS * tensors)]
        self._addresses = [self._worker.addresses[i] for i in range(tensors)]
        self._heads, self._length, self.key_count, self.width = self._arguments[:4]
        self._causal, self.scale = self._arguments[4] != 0, self._arguments[5].view(F64).to(F32)
        self.pitch, self._masked = _pitch(self.width), self._addresses[_MASK] != 0
        self.keys, self.values = self.table(), self.table()
        self.rows, self.queries = self.block(), self.block()

    def scratch(self, count: Operand) -> Array:
        """Zeros, so that the padding, which reaches no result, is not slow to compute with."""
        memory = self._worker.scratch(count)
        self.fill(memory, count, 0)
        return memory

    def table(self) -> Array:
        """Has a row for each key."""
        return self.scratch((self.key_count + _ROWS) * self.pitch)

    def block(self) -> Array:
        """Has a row for each query of a block, or a column."""
        return self.scratch((self.pitch + _ROWS) * QUERIES)

    def fill(self, memory: Array, count: Operand, number: float) -> None:
        builder = self.width.builder
        for i in loop(0, constant(builder, self.width.type, count), LANES):
            memory[i] = constant(builder, F32, number).spread(LANES)

    def each_head(self) -> Iterator[None]:
        """A loop over this thread's heads, with the keys and values of each loaded."""
        for job in self._worker.jobs():
            self._batch, self._head = job // self._heads, job % self._heads
            self._mask_place = self.place(_MASK)
            self.read(_K, 0, self.key_count, self.keys)
            self.read(_V, 0, self.key_count, self.values)
            yield

    def each_query_block(self) -> Iterator[Value]:
        """Where it starts. `here` is its length."""
        for query in loop(0, self._length, QUERIES):
            self._query, self.here = query, minimum(self._length - query, QUERIES)
            self.read(_Q, query, self.here, self.rows)
            self.to_columns(self.rows, self.queries, self.scale)
            yield query

    def each_key_block(self) -> Iterator[tuple[Value, Value]]:
        """Its first key and its length. Those that no query of this block sees are left out."""
        last = minimum(self.key_count, self._query + self.here)
        end = where(self._causal, last, self.key_count)
        for key in loop(0, end, _KEYS):
            count, visible = minimum(end - key, _KEYS), Variable(~self._masked)
            for j in loop(0, where(self._masked, count, 0)):
                with when(~visible.value):
                    for i in self.each_vector():
                        visible.value |= (self._mask(key + j, i) != -math.inf).reduce(Value.__or__)
            with when(visible.value):
                yield key, count

    def _mask(self, key: Value, i: Value) -> Value:
        """One whose rows are a block long serves every block."""
        address, stride = self._mask_place
        start = key * stride + where(stride > QUERIES, self._query, 0)
        return Array(address, F32)[start + i, LANES]

    def seen(self, key: Value, count: Value, i: Value) -> Value:
        """How many of `count` keys from `key` on the tile of query `i` can see."""
        end = self._query + (i - i % COLUMNS) + COLUMNS
        return where(self._causal, maximum(minimum(end - key, count), 0), count)

    def score(self, scores: Array, key: Value, count: Value) -> None:
        """Fill `scores` for `count` keys from `key` on, with the mask applied."""
        self.by_key(scores, self.keys, self.queries, key, count)
        with when(self._masked):
            for j in loop(0, count):
                for i in self.each_vector():
                    at = j * QUERIES + i
                    scores[at] = scores[at, LANES] + self._mask(key + j, i)
        with when(self._causal & (key + count > self._query + 1)):
            for i in self.each_vector():
                for j in loop(maximum(self._query + i - key, 0), self.seen(key, count, i)):
                    ahead, at = (key + j - self._query - i).to(I32), j * QUERIES + i
                    scores[at] = where(ahead > ahead.counting(LANES), -math.inf, scores[at, LANES])

    def each_vector(self) -> Iterator[Value]:
        """Of a row of scores."""
        return loop(0, self.here, LANES)

    def place(self, tensor: int) -> tuple[Value, Value]:
        """The address of this head in a tensor, and the distance between its rows."""
        first = _SIZES + _FIELDS * tensor
        by_batch, by_head, by_row, group = self._arguments[first : first + _FIELDS]
        address = self._addresses[tensor]
        return address + self._batch * by_batch + self._head // group * by_head, by_row

    def read(self, tensor: int, start: Operand, count: Value, rows: Array) -> None:
        """Widen `count` rows of a tensor into scratch memory."""
        address, stride = self.place(tensor)
        values = Floats(self._kind, address)
        for i in loop(0, count):
            for d, lanes in sweep(0, self.width, 16):
                rows[i * self.pitch + d] = values[(start + i) * stride + d, lanes]
                prefetch_line(values.raw + ((start + i + QUERIES) * stride + d))

    def write(
        self, tensor: int, start: Operand, count: Value, rows: Array, factor: Operand, kind: int
    ) -> None:
        """Round `count` rows, times `factor`, into a tensor."""
        address, stride = self.place(tensor)
        values = Floats(kind, address)
        for i in loop(0, count):
            for d, lanes in sweep(0, self.width, 16):
                values[(start + i) * stride + d] = rows[i * self.pitch + d, lanes] * factor
                prefetch_line(values.raw + ((start + i + QUERIES) * stride + d))

    def _each_square(self) -> Iterator[tuple[list[Value], list[Value]]]:
        """Its lines in a block with a query in each row, and with one in each column."""
        for i in loop(0, self.here, SQUARE):
            for d in loop(0, self.width, SQUARE):
                in_rows = [(i + n) * self.pitch + d for n in range(SQUARE)]
                yield in_rows, [(d + n) * QUERIES + i for n in range(SQUARE)]

    def to_columns(self, rows: Array, columns: Array, factor: Operand) -> None:
        for sources, targets in self._each_square():
            lines = transposed([rows[at, SQUARE] for at in sources])
            for at, line in zip(targets, lines, strict=True):
                columns[at] = line * factor

    def to_rows(self, columns: Array, rows: Array) -> None:
        for targets, sources in self._each_square():
            lines = transposed([columns[at, SQUARE] for at in sources])
            for at, line in zip(targets, lines, strict=True):
                rows[at] = line

    def by_key(self, scores: Array, table: Array, columns: Array, key: Value, count: Value) -> None:
        """`scores = table @ columns`, for `count` of the table's rows from `key` on."""
        for i in loop(0, self.here, COLUMNS):
            for j in loop(0, self.seen(key, count, i), _ROWS):
                multiply(
                    scores + (j * QUERIES + i), QUERIES, table + (key + j) * self.pitch,
                    (self.pitch, 1), columns + i, QUERIES, rows=_ROWS, depth=self.width, add=False,
                )  # fmt: skip

    def over_keys(
        self, columns: Array, table: Array, scores: Array, key: Value, count: Value
    ) -> None:
        """`columns += table.T @ scores`"""
        for i in loop(0, self.here, COLUMNS):
            depth = self.seen(key, count, i)
            for d in loop(0, where(depth > 0, self.width, 0), _ROWS):
                multiply(
                    columns + (d * QUERIES + i), QUERIES, table + (key * self.pitch + d),
                    (1, self.pitch), scores + i, QUERIES, rows=_ROWS, depth=depth, add=True,
                )  # fmt: skip

    def over_queries(
        self, table: Array, scores: Array, rows: Array, key: Value, count: Value
    ) -> None:
        """`table += scores @ rows`. The scores must be zero from `seen` up to a whole tile."""
        for d in loop(0, self.width, COLUMNS):
            for j in loop(0, count, _ROWS):
                blind = where(self._causal, maximum(key + j - self._query, 0), 0)
                i = blind - blind % COLUMNS
                multiply(
                    table + ((key + j) * self.pitch + d), self.pitch, scores + (j * QUERIES + i),
                    (QUERIES, 1), rows + (i * self.pitch + d), self.pitch,
                    rows=_ROWS, depth=self.here - i, add=True,
                )  # fmt: skip


def _attend(kind: int, *given: Value) -> None:
    head = _Head(kind, _OUT + 1, given)
    total, tops, sums = head.block(), head.scratch(QUERIES), head.scratch(QUERIES)
    scores = head.scratch(_KEYS * QUERIES)
    for _ in head.each_head():
        for query in head.each_query_block():
            head.fill(total, head.width * QUERIES, 0)
            head.fill(tops, QUERIES, -math.inf)
            head.fill(sums, QUERIES, 0)
            for key, count in head.each_key_block():
                head.score(scores, key, count)
                # Turn scores into weights, and bring earlier blocks' sums to the same maximum.
                for i in head.each_vector():
                    earlier, seen = tops[i, LANES], head.seen(key, count, i)
                    top = Variable(earlier)
                    for j in loop(0, seen):
                        score = scores[j * QUERIES + i, LANES]
                        top.value = where(score > top.value, score, top.value)
                    tops[i], shift = top.value, where(top.value == -math.inf, 0, top.value)
                    decay = exp(earlier - shift)
                    running = Variable(sums[i, LANES] * decay)
                    for j in loop(0, seen):
                        at = j * QUERIES + i
                        scores[at] = weight = exp(scores[at, LANES] - shift)
                        running.value += weight
                    sums[i] = running.value
                    for d in loop(0, head.width):
                        total[d * QUERIES + i] = total[d * QUERIES + i, LANES] * decay
                head.over_keys(total, head.values, scores, key, count)
            # Kept apart: beside a huge mask value, a logarithm added to it would be lost.
            stats = Array(head.place(_STATS)[0], F32) + 2 * query
            for i in loop(0, head.here):
                stats[2 * i] = where(tops[i] == -math.inf, 0, tops[i])
                stats[2 * i + 1] = sums[i] = where(sums[i] == 0, 0, 1 / sums[i])
            for d in loop(0, head.width):
                for i in head.each_vector():
                    total[d * QUERIES + i] = total[d * QUERIES + i, LANES] * sums[i, LANES]
            head.to_rows(total, head.rows)
            head.write(_OUT, query, head.here, head.rows, 1, kind)


def _attend_back(kind: int, grouped: bool, *given: Value) -> None:
    """`grouped`: heads share keys and values, whose gradients stay in fp32 to be added up.

    A query's gradients are centred on their weighted mean. The usual way to get it, from the
    output, has that tensor's 16-bit error, which keys far from zero magnify. So a block of queries
    keeps its weights and their gradients for all keys, and sums the mean from those.
    """
    head = _Head(kind, _D_V + 1, given)
    d_keys, d_values = head.table(), head.table()
    d_rows, d_outs, d_queries = (head.block() for _ in range(3))
    all_scores, all_slopes = (head.scratch((head.key_count + _ROWS) * QUERIES) for _ in range(2))
    shifts, shares, means = (head.scratch(QUERIES) for _ in range(3))
    zero = constant(head.width.builder, F32, 0).spread(LANES)

    def each_key_block() -> Iterator[tuple[Value, Value, Array, Array]]:
        for key, count in head.each_key_block():
            yield key, count, all_scores + key * QUERIES, all_slopes + key * QUERIES

    for _ in head.each_head():
        for table in (d_keys, d_values):
            head.fill(table, head.key_count * head.pitch, 0)
        for query in head.each_query_block():
            head.read(_D_OUT, query, head.here, d_rows)
            head.to_columns(d_rows, d_outs, 1)
            head.fill(d_queries, head.width * QUERIES, 0)
            head.fill(means, QUERIES, 0)
            stats = Array(head.place(_STATS)[0], F32) + 2 * query
            for i in loop(0, head.here):
                shifts[i], shares[i] = stats[2 * i], stats[2 * i + 1]
            for key, count, scores, slopes in each_key_block():
                head.score(scores, key, count)
                head.by_key(slopes, head.values, d_outs, key, count)
                for i in head.each_vector():  # scores become weights
                    shift, share, seen = (
                        shifts[i, LANES],
                        shares[i, LANES],
                        head.seen(key, count, i),
                    )
                    part = Variable(zero)
                    for j in loop(0, seen):
                        at = j * QUERIES + i
                        scores[at] = weight = exp(scores[at, LANES] - shift) * share
                        part.value = fma(weight, slopes[at, LANES], part.value)
                    means[i] = means[i, LANES] + part.value
                    for j in loop(seen, seen + (_KEYS - seen) % _ROWS):
                        scores[j * QUERIES + i] = slopes[j * QUERIES + i] = zero
                head.over_queries(d_values, scores, d_rows, key, count)
            for key, count, scores, slopes in each_key_block():
                for i in head.each_vector():  # the weights' gradients become the scores'
                    mean = means[i, LANES]
                    for j in loop(0, head.seen(key, count, i)):
                        at = j * QUERIES + i
                        slopes[at] = scores[at, LANES] * (slopes[at, LANES] - mean)
                head.over_queries(d_keys, slopes, head.rows, key, count)
                head.over_keys(d_queries, head.keys, slopes, key, count)
            head.to_rows(d_queries, head.rows)
            head.write(_D_Q, query, head.here, head.rows, head.scale, kind)
        head.write(_D_K, 0, head.key_count, d_keys, head.scale, FP32 if grouped else kind)
        head.write(_D_V, 0, head.key_count, d_values, 1, FP32 if grouped else kind)


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """As `kernels.attention.forward`."""
    bounds.check_storages((query, key, value, mask), _ROLE)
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
    bounds.check_incoming(d_out, _ROLE)
    bounds.check_storages((query, key, value, mask, stats), _ROLE)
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
def _plan(layouts: Any, causal: bool, scale: float, backward: bool, threads: int) -> Plan:
    (dtype, (batch, heads, length, width), _), (_, (_, key_heads, key_count, _), _) = layouts[:2]
    mask, stats = layouts[_MASK], layouts[_STATS]
    short_mask = mask is not None and QUERIES != mask[1][3] < length
    if short_mask or stats[1] != (batch, heads, length, 2):
        raise RuntimeError(
            "What attention saved for backward has changed its shape. Do not assign to `.data` "
            "between forward and backward, and have hooks unpack what they packed."
        )
    arguments = [heads, length, key_count, width, causal]
    arguments += struct.unpack("q", struct.pack("d", scale))
    for layout in layouts:
        kind, shape, (by_batch, by_head, by_row, _) = layout or layouts[0]
        arguments += by_batch * kind.itemsize, by_head * kind.itemsize, by_row, heads // shape[1]
    if backward:
        span = span_of(_attend_back, KINDS[dtype], key_heads != heads)
    else:
        span = span_of(_attend, KINDS[dtype])
    # In fp32 elements; no less than `_Head` and the spans take.
    pitch, keys = _pitch(width), key_count + _ROWS
    tables, blocks, scores = (4, 5, 2 * keys) if backward else (2, 3, _KEYS)
    scratch = tables * keys * pitch + (blocks * (pitch + _ROWS) + scores + 3) * QUERIES
    return Plan(span, arguments, batch * heads, scratch, threads)
