"""A matrix product that reads and writes 16 bits, and computes in fp32.

A fast product first copies blocks of its operands into the order that it reads them in (Goto and
van de Geijn, 2008). This one widens them as it does so, which costs nothing and leaves no fp32 copy
of a whole tensor. One thread takes a block of the output, and adds its terms in a fixed order: so
results depend on neither the thread count nor the width of the registers.
"""

from typing import NamedTuple

import torch

from halfstep.kernels.cpu import job_queue
from halfstep.kernels.cpu.emitting import (
    LANES,
    Array,
    Variable,
    loop,
    on_stack,
    repeat,
    span_of,
    sweep,
    when,
)
from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.tiles import COLUMNS, SQUARE, multiply, transposed
from halfstep.kernels.cpu.values import F32, I64, Value, constant, minimum, where
from halfstep.kernels.formats import KINDS

_ROWS = 3 * LANES // 4  # of a tile: its sums then fill three quarters of the registers
_DEPTH, _MOST_ROWS, _MOST_COLUMNS = 256, 384, 512  # of a block
_WORK_FOR_A_THREAD = 1 << 19  # multiplications; fewer do not repay waking it
_FIELDS = 15  # the arguments of one product


class Product(NamedTuple):
    """`out = left @ right.T + bias`. Tensors are known by their places in `Plan.run`."""

    rows: int
    columns: int
    depth: int
    out: int  # contiguous
    bias: int  # contiguous, or None there
    left: tuple[int, int, int]  # with its strides; None there stands for the number 1
    right: tuple[int, int, int]


class _Operand(NamedTuple):
    """Its lines are the rows of the input or of the weight. Strides are in elements."""

    values: Floats
    across: Value  # from one line to the next
    along: Value

    def pack(self, start: Value, lines: Value, depth: Value, panels: Array, width: int) -> None:
        """Into panels of `width` lines, which are interleaved. The last line fills the last up."""
        values, across, along = self

        def line(index: Value) -> Value:
            return start + minimum(index, lines - 1) * across

        squares, whole = depth - depth % SQUARE, lines - lines % width
        with when(along == 1):
            for first in loop(0, lines, width):
                for part in range(0, width, SQUARE):
                    count = min(SQUARE, width - part)
                    starts = [line(first + part + min(i, count - 1)) for i in range(SQUARE)]
                    for k in loop(0, squares, SQUARE):
                        target = panels + (first * _DEPTH + k * width + part)
                        square = [values[begin + k, SQUARE] for begin in starts]
                        for i, each in enumerate(transposed(square)):
                            target[i * width] = each.pick(range(count))
        side_by_side = (across == 1) & (along != 1)
        with when(side_by_side):
            for k in loop(0, squares, SQUARE):
                for first in loop(0, whole, width):
                    target = panels + (first * _DEPTH + k * width)
                    for i in range(SQUARE):
                        target[i * width] = values[start + first + (k + i) * along, width]
        for first in loop(0, lines, width):
            done = where((along == 1) | side_by_side & (first < whole), squares, 0)
            for k in loop(done, depth):
                for index in loop(first, first + width):
                    place = first * (_DEPTH - 1) + k * width + index
                    panels[place] = values[line(index) + k * along, 1]


def _products(kind: int, *given: Value) -> None:
    member = job_queue.Member(*given)
    addresses = member.addresses
    most_rows, most_columns = member.arguments[0], member.arguments[1]
    lefts, rights = member.scratch(most_rows * _DEPTH), member.scratch(most_columns * _DEPTH)
    sums = member.scratch(most_rows * most_columns)  # in panels of `COLUMNS`
    one = Floats(kind, on_stack(most_rows, F32, 1).address)
    one[0] = constant(most_rows.builder, F32, 1)
    passed = Variable(constant(most_rows.builder, I64, 2))  # of the arguments
    for number in member.jobs():
        for _ in repeat(number + 1, lambda: member.arguments[passed.value + 1]):
            passed.value += _FIELDS  # all that product's jobs are taken
        first, _, block_rows, block_columns, rows, columns, depth, out, bias, *rest = (
            member.arguments[passed.value + i] for i in range(_FIELDS)
        )
        start = where(addresses[rest[0]] == 0, one.raw.address, addresses[rest[0]])
        left = _Operand(Floats(kind, start), *rest[1:3])
        right = _Operand(Floats(kind, addresses[rest[3]]), *rest[4:])
        results, biases = Floats(kind, addresses[out]), Floats(kind, addresses[bias])
        job, blocks_down = number - first, (rows + block_rows - 1) // block_rows
        row, column = job % blocks_down * block_rows, job // blocks_down * block_columns
        height, width = minimum(rows - row, block_rows), minimum(columns - column, block_columns)
        for k in loop(0, depth, _DEPTH):
            deep = minimum(depth - k, _DEPTH)
            left.pack(row * left.across + k * left.along, height, deep, lefts, _ROWS)
            right.pack(column * right.across + k * right.along, width, deep, rights, COLUMNS)
            for j in loop(0, width, COLUMNS):
                for i in loop(0, height, _ROWS):
                    multiply(
                        sums + (j * block_rows + i * COLUMNS), COLUMNS,
                        lefts + i * _DEPTH, (1, _ROWS), rights + j * _DEPTH, COLUMNS,
                        rows=_ROWS, depth=deep, add=k > 0,
                    )  # fmt: skip
        for i in loop(0, height):
            for j, lanes in sweep(0, width, COLUMNS):
                place = (j - j % COLUMNS) * block_rows + i * COLUMNS + j % COLUMNS
                total = Variable(sums[place, lanes])
                with when(biases.raw.address != 0):
                    total.value += biases[column + j, lanes]
                results[(row + i) * columns + column + j] = total.value


def _blocks(rows: int, columns: int, threads: int) -> tuple[int, int, int]:
    """The height and width of a block, and how many there are: enough to keep all threads busy."""
    down, across = -(-rows // _MOST_ROWS), -(-columns // _MOST_COLUMNS)
    while True:
        height = -(-rows // (down * _ROWS)) * _ROWS
        width = -(-columns // (across * COLUMNS)) * COLUMNS
        count = -(-rows // height) * -(-columns // width)
        if -count % threads <= count // 8 or (height <= 4 * _ROWS and width <= 2 * COLUMNS):
            return height, width, count
        if height > 4 * _ROWS and (height > width or width <= 2 * COLUMNS):
            down += 1
        else:
            across += 1


def plan(dtype: torch.dtype, products: list[Product], threads: int) -> job_queue.Plan:
    """One launch for all of them."""
    work = sum(each.rows * each.columns * each.depth for each in products)
    threads = min(threads, 1 + work // _WORK_FOR_A_THREAD)
    arguments: list[int] = []
    jobs = most_rows = most_columns = 0
    for product in products:
        height, width, count = _blocks(product.rows, product.columns, threads)
        arguments += jobs, jobs + count, height, width, *product[:5], *product.left, *product.right
        most_rows, most_columns = max(most_rows, height), max(most_columns, width)
        jobs += count
    scratch = (most_rows + most_columns) * _DEPTH + most_rows * most_columns
    span = span_of(_products, KINDS[dtype])
    return job_queue.Plan(span, [most_rows, most_columns, *arguments], jobs, scratch, threads)
