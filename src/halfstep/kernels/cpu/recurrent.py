"""The steps of a recurrent layer: each is a product with the state, and the cell's formulas.

The weight is packed once for all steps. If the batch is large enough, a job takes some
of its rows through all the steps. Otherwise it takes a few hidden units through one step, and each
step is a round of the launch. Either way a product's sums go into the formulas while they are in
cache, and their order is the same, so no result depends on the thread count.
"""

import functools
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import bounds
from halfstep.kernels import recurrent as definition
from halfstep.kernels.cells import CELLS, KEPT
from halfstep.kernels.cpu import linear
from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.formats import SIZE_BITS, Floats
from halfstep.kernels.cpu.loops import Array, Variable, loop, repeat, sweep, when
from halfstep.kernels.cpu.pairs import Pairs
from halfstep.kernels.cpu.panels import Operand, threads_for
from halfstep.kernels.cpu.threads import Plan, Worker
from halfstep.kernels.cpu.tiles import COLUMNS, ROWS, multiply, prefetch
from halfstep.kernels.cpu.values import F32, I32, I64, Value, constant, exp, fma, minimum, where
from halfstep.kernels.formats import BF16, FP32, KINDS
from halfstep.kernels.products import DEPTH
from halfstep.kernels.recurrent import Order

_FEW = ROWS // 3  # rows of the least tile
_ENOUGH = 8 * _FEW  # rows that repay a thread's reading the whole weight
_GROUP, _REACH = 48, 256  # the most rows and units whose sums are made together
_DEEP = 512  # terms of a tile's sums, before the next rows take the same part of the panel
_SKEW = 16  # elements after a row, so that the rows of a tile fall in different sets of the cache
_PITCH = KEPT * _REACH + _SKEW  # of the sums
_PER_UNIT = 32  # multiplications that take as long as moving a value, or applying a formula
_SIZES = 6  # the arguments before the steps
_ROLE = "an operand of a recurrent layer"


def _number(beside: Value, number: int) -> Value:
    return constant(beside.builder, I64, number)


def _size_of(x: Value) -> Value:
    return (x.view(I32) & SIZE_BITS).view(F32)


def _sigmoid(x: Value) -> Value:
    small = exp(0 - _size_of(x))
    return where(x < 0, small, 1) / (1 + small)


def _tanh(x: Value) -> Value:
    """Near zero by its series, since `1 - small` would have lost its digits."""
    size, square = _size_of(x), x * x
    small = exp(size * -2)
    series = fma(square, 62 / 2835, -17 / 315)
    for coefficient in (2 / 15, -1 / 3):
        series = fma(square, series, coefficient)
    far = where(x < 0, small - 1, 1 - small) / (1 + small)
    return where(size < 0.25, fma(x * square, series, x), far)


_FUNCTIONS = SimpleNamespace(sigmoid=_sigmoid, tanh=_tanh)
_PAIRED = SimpleNamespace(
    forward=functools.partial(linear.forward, paired=True),
    backward=functools.partial(linear.backward, paired=True),
    add=functools.partial(linear.add, paired=True),
)


def _pack(kind: int, native: bool, *given: Value) -> None:
    """Panels as deep as the whole product: for each block of units, one for each gate."""
    worker = Worker(*given)
    width, gates, depth, across, along = (worker.arguments[i] for i in range(5))
    weight = (Pairs if native else Operand)(Floats(kind, worker.addresses[0]), across, along)
    most = DEPTH * weight.joined
    for job in worker.jobs():
        unit, panel = (
            job // gates * COLUMNS,
            Array(worker.addresses[1], F32) + job * weight.terms(depth) * COLUMNS,
        )
        start = (job % gates * width + unit) * across
        for k in loop(0, depth, most):
            sizes = minimum(width - unit, COLUMNS), minimum(depth - k, most)
            weight.pack(start + k * along, *sizes, panel + k // weight.joined * COLUMNS, COLUMNS)


def _vectors(count: Value) -> Iterator[tuple[Value, int]]:
    """As `sweep`, but first two registers at once: the formulas are long chains that would wait."""
    whole = count - count % COLUMNS
    for index in loop(0, whole, COLUMNS):
        yield index, COLUMNS
    yield from sweep(whole, count)


class _Ahead:
    """A panel as a tile reads it, which meanwhile fetches a quarter of the panel that follows.

    Otherwise a panel's first tile would wait for the last cache, and leave it idle for the others.
    """

    def __init__(self, panel: Array, following: Array) -> None:
        self._panel, self._following, self._is_first = panel, following, True

    def __getitem__(self, key: tuple[Value, int]) -> Value:
        if self._is_first:  # in the tile's loop, whose rounds have four terms
            prefetch(self._following + key[0] // 4, key[0], 1)
        self._is_first = False
        return self._panel[key]


def _pitch_in_terms(form: type[Operand], depth: Any) -> Any:
    """Of the rows of an operand. The host and the kernels must agree on it."""
    return form.terms(depth) + _SKEW


def _pitch(form: type[Operand], depth: Any) -> Any:
    """In elements."""
    return _pitch_in_terms(form, depth) * form.joined


class _Share:
    """One thread's jobs. `row` and `unit` are the first of the block that it is working on."""

    def __init__(self, given: tuple[Value, ...], tensors: int, native: bool) -> None:
        self._form, self._kind = (Pairs, BF16) if native else (Operand, FP32)
        self.worker = worker = Worker(*given)
        self.batch, self.width, self.rows, *job = (worker.arguments[i] for i in range(_SIZES))
        self._job_rows, self._job_units, self._job_steps = job
        self.arrays = [Array(worker.addresses[i], F32) for i in range(tensors)]
        self._sums = worker.scratch(_GROUP * _PITCH)

    def step(self, number: Value) -> tuple[Value, Value]:
        """Its first row in the chunk, and its number of rows."""
        at = _SIZES + 2 * number
        return self.worker.arguments[at], self.worker.arguments[at + 1]

    def pitch(self, depth: Value) -> Value:
        return _pitch(self._form, depth)

    def operand(self, array: Array) -> Floats:
        return Floats(self._kind, array.address)

    def halves(self, both: Array, depth: Value, number: Value) -> tuple[Array, Floats]:
        """What the last step wrote for this one's product, and where this one writes."""
        half, odd = (self.batch + ROWS) * _pitch_in_terms(self._form, depth), number & 1
        return both + odd * half, self.operand(both + (1 - odd) * half)

    def each_block(self) -> Iterator[Value]:
        """The number of its step."""
        across = (self.width + self._job_units - 1) // self._job_units
        first = self.worker.round * self._job_steps
        for job in self.worker.jobs():
            self.row, start = job // across * self._job_rows, job % across * self._job_units
            stop = minimum(start + self._job_units, self.width)
            for number in loop(first, first + self._job_steps):
                for unit in loop(start, stop, _REACH):
                    self.unit, self._units = unit, minimum(stop - unit, _REACH)
                    yield number

    def each_vector(self, size: Value) -> Iterator[tuple[Value, Value, int, Array]]:
        """Of the block's part of a step: its row, its first unit, its lanes and its sums."""
        for i in loop(0, minimum(size - self.row, self._job_rows)):
            for j, lanes in _vectors(self._units):
                yield self.row + i, self.unit + j, lanes, self._sums + (i * _PITCH + j)

    def multiply(self, left: Array, panels: Array, gates: int, depth: Value, size: Value) -> None:
        """Fill the sums. Rows of `left` after the step's own are read, to fill a tile."""
        pitch, depth = _pitch_in_terms(self._form, depth), self._form.terms(depth)
        height = minimum(size - self.row, self._job_rows)
        for j in loop(0, self._units, COLUMNS):
            for gate in loop(0, _number(j, gates)):
                for k in loop(0, depth, _DEEP):
                    deep = minimum(depth - k, _DEEP)
                    panel = panels + (
                        ((self.unit + j) * gates + gate * COLUMNS) * depth + k * COLUMNS
                    )
                    for i, rows in _tiles(height):
                        following = panel + (4 + (i + ROWS // 2) // ROWS) * deep * (COLUMNS // 4)
                        right: Any = _Ahead(panel, following)
                        multiply(
                            self._sums + (i * _PITCH + gate * _REACH + j), _PITCH,
                            left + ((self.row + i) * pitch + k), (pitch, 1), right, COLUMNS,
                            rows=rows, depth=deep, add=k > 0, multiply_add=self._form.multiply_add,
                        )  # fmt: skip


def _tiles(height: Value) -> Iterator[tuple[Value, int]]:
    """The first row of each, and its rows: a third of `ROWS`, two thirds, or all."""
    few, done = _FEW, Variable(_number(height, 0))
    for i in repeat(height, lambda: done.value):
        rest = height - i
        # The least tile waits for its own sums, so two of the next size are quicker.
        middle = (rest <= 2 * few) | ((rest > ROWS) & (rest <= 4 * few))
        count = where(rest <= few, few, where(middle, 2 * few, _number(i, ROWS)))
        for rows in (few, 2 * few, ROWS):
            with when(count == rows):
                yield i, rows
        done.value = i + count


def _read(array: Array, at: Value, apart: Any, count: int, lanes: int) -> list[Value]:
    return [array[at + i * apart, lanes] for i in range(count)]


def _write(array: Array | Floats, at: Value, apart: Value, values: Any, lanes: int) -> None:
    for i, value in enumerate(values):
        array[at + i * apart] = constant(at.builder, F32, value).spread(lanes)


def _advance(kind: str, native: bool, *given: Value) -> None:
    cell, now = CELLS[kind], _Share(given, 7, native)
    panels, both, driven, bias, state, kept, out = now.arrays
    width, pitch, gates = now.width, now.pitch(now.width), cell.gates
    for number in now.each_block():
        (first, size), (hidden, following) = now.step(number), now.halves(both, width, number)
        now.multiply(hidden, panels, gates, width, size)
        for row, unit, lanes, sums in now.each_vector(size):
            start, own, apart = (first + row) * width, row * width + unit, now.batch * width
            fed = [
                sums[gate * _REACH, lanes] + bias[unit + gate * width, lanes]
                for gate in range(gates)
            ]
            values = cell.activate(
                _read(driven, start * gates + unit, width, gates, lanes), fed, _FUNCTIONS
            )
            after = cell.advance(values, _read(state, own, apart, cell.parts, lanes), _FUNCTIONS)
            _write(state, own, apart, after, lanes)
            out[start + unit] = following[row * pitch + unit] = after[0]
            with when(kept.address != 0):
                _write(kept, start * KEPT + unit, width, values, lanes)


def _retrace(kind: str, native: bool, *given: Value) -> None:
    cell, now = CELLS[kind], _Share(given, 3, native)
    (kept, state, before), width = now.arrays, now.width
    for number in now.each_block():
        first, size = now.step(number)
        for row, unit, lanes, _ in now.each_vector(size):
            start, own, apart = (first + row) * width, row * width + unit, now.batch * width
            earlier = _read(state, own, apart, cell.parts, lanes)
            values = _read(kept, start * KEPT + unit, width, KEPT, lanes)
            _write(before, start + unit, now.rows * width, earlier, lanes)
            _write(state, own, apart, cell.advance(values, earlier, _FUNCTIONS), lanes)


def _retreat(kind: str, native: bool, *given: Value) -> None:
    """A step first finishes the last one with its product, so one of no rows comes last."""
    cell, now = CELLS[kind], _Share(given, 8, native)
    panels, both, kept, before, d_out, d_state = now.arrays[:6]
    d_driven, d_fed = map(now.operand, now.arrays[6:])
    width, depth = now.width, now.width * cell.gates
    pitch = now.pitch(depth)
    for number in now.each_block():
        (_, finished), (first, size) = now.step(number), now.step(number + 1)
        slopes, following = now.halves(both, depth, number)
        now.multiply(slopes, panels, 1, depth, finished)
        for row, unit, lanes, sums in now.each_vector(finished):
            d_state[row * width + unit] = d_state[row * width + unit, lanes] + sums[0, lanes]
        for row, unit, lanes, _ in now.each_vector(size):
            start, own, apart = (first + row) * width, row * width + unit, now.batch * width
            d_next = _read(d_state, own, apart, cell.parts, lanes)
            d_next[0] += d_out[start + unit, lanes]
            of_driven, of_fed, earlier = cell.differentiate(
                _read(kept, start * KEPT + unit, width, KEPT, lanes),
                _read(before, start + unit, now.rows * width, cell.parts, lanes),
                d_next,
                _FUNCTIONS,
            )
            _write(d_state, own, apart, earlier, lanes)
            _write(following, row * pitch + unit, width, of_fed, lanes)
            _write(d_driven, (first + row) * pitch + unit, width, of_driven, lanes)
            if not cell.sums_alike:
                _write(d_fed, (first + row) * pitch + unit, width, of_fed, lanes)


@functools.lru_cache(maxsize=256)
def _plan(
    body: Any, kind: str, native: bool, batch: int, width: int, order: Order, threads: int
) -> Plan:
    rows, most = sum(size for _, size in order), max(size for _, size in order)
    steps, depth = len(order), CELLS[kind].gates * width
    if body is _retrace:  # it has no product, so one compiled form serves
        depth, native = _PER_UNIT, False
    if body is _retreat:
        order, steps = ((0, 0), *order[::-1], (0, 0)), steps + 1
    for_a_step = threads_for(most * width * depth, threads)
    if for_a_step > max(1, most // _ENOUGH):
        job, threads = (_GROUP, COLUMNS, 1), for_a_step
    else:
        threads = threads_for(rows * width * depth, threads)
        groups = -(-most // (_GROUP * threads)) * threads
        job = max(-(-most // (groups * _FEW)), 2) * _FEW, width, steps
    jobs, rounds = -(-most // job[0]) * -(-width // job[1]), steps // job[2]
    arguments = [batch, width, rows, *job, *itertools.chain.from_iterable(order)]
    return Plan(span_of(body, kind, native), arguments, jobs, _GROUP * _PITCH, threads, rounds)


class Steps:
    """As `kernels.recurrent.Steps`, for contiguous tensors."""

    def __init__(self, kind: str, weight: Tensor, backward: bool, native: bool) -> None:
        bounds.check_storages([weight], _ROLE)
        self._kind, self._native, (lines, width) = kind, native, weight.shape
        self.products: Any = _PAIRED if native else linear
        self._dtype, form = (torch.bfloat16, Pairs) if native else (torch.float32, Operand)
        weight = self.operand(weight) if native else weight
        gates, depth = (1, lines) if backward else (lines // width, width)
        strides, jobs = weight.stride()[:: -1 if backward else 1], -(-width // COLUMNS) * gates
        self._depth, self._pitch = depth, _pitch(form, depth)
        self._panels = weight.new_empty((jobs, form.terms(depth), COLUMNS), dtype=torch.float32)
        threads = threads_for(_PER_UNIT * weight.numel(), torch.get_num_threads())
        span = span_of(_pack, KINDS[weight.dtype], native)
        Plan(span, [width, gates, depth, *strides], jobs, 0, threads).run(weight, self._panels)

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype)

    def _launch(self, body: Any, order: Order, state: Tensor, *tensors: Tensor | None) -> None:
        sizes = *state.shape[1:], order, torch.get_num_threads()
        _plan(body, self._kind, self._native, *sizes).run(*tensors)

    def _halves(self, state: Tensor) -> Tensor:
        return state.new_zeros(2, state.shape[1] + ROWS, self._pitch, dtype=self._dtype)

    def advance(
        self, order: Order, driven: Tensor, bias: Tensor, state: Tensor, kept: Tensor | None
    ) -> Tensor:
        _, batch, width = state.shape
        both, out = self._halves(state), driven.new_empty(len(driven), width)
        both[:, :batch, :width] = state[0]  # in reverse, a sequence may begin at any step
        self._launch(_advance, order, state, self._panels, both, driven, bias, state, kept, out)
        return out

    def retrace(self, order: Order, kept: Tensor, state: Tensor) -> Tensor:
        bounds.check_storages([kept], _ROLE)
        before = kept.new_empty(len(state), len(kept), state.shape[2])
        self._launch(_retrace, order, state, kept, state, before)
        return before

    def retreat(
        self, order: Order, kept: Tensor, before: Tensor, d_out: Tensor, d_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        bounds.check_incoming(d_out, _ROLE)
        count = 1 if CELLS[self._kind].sums_alike else 2
        padded = kept.new_empty(count, len(kept), self._pitch, dtype=self._dtype)
        slopes = padded[..., : self._depth]
        tensors = self._halves(d_state), kept, before, d_out, d_state, slopes[0], slopes[-1]
        self._launch(_retreat, order, d_state, self._panels, *tensors)
        return slopes[0], slopes[-1]


forward = functools.partial(definition.forward, steps_of=Steps)
backward = functools.partial(definition.backward, steps_of=Steps)
