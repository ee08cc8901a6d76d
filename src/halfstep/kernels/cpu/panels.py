"""Blocks and panels: how the matrix kernels share out a product, and pack its operands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import Array, loop, sweep, when
from halfstep.kernels.cpu.threads import Worker
from halfstep.kernels.cpu.tiles import COLUMNS, ROWS, SQUARE, multiply, prefetch_line, transposed
from halfstep.kernels.cpu.values import I64, Value, constant, fma, minimum, where
from halfstep.kernels.products import DEPTH

_MOST_ROWS, _MOST_COLUMNS = 528, 384  # of a block; the panels of its columns stay in L2
_GROUP = 96  # rows that are packed at once, just before they are used
_PITCH = DEPTH + 16  # of rows that are only widened; a power of two would crowd L1's sets
_AHEAD = 16  # rows of an operand in memory; no CPU foresees reads that lie so far apart
_LINE = 32  # elements of 16 bits in a cache line
_WORK_FOR_A_THREAD = 1 << 19  # multiplications; fewer do not repay waking it
_Depth = TypeVar("_Depth", int, Value)


@dataclass
class Operand:
    """One side of a product. Its lines are rows of the input or weight; strides count elements.

    A tile multiplies terms, of 32 bits each. Here a term is one element, in fp32.
    """

    values: Floats
    across: Value  # from one line to the next
    along: Value

    joined: ClassVar[int] = 1  # elements in a term
    multiply_add = staticmethod(fma)

    @classmethod
    def terms(cls, depth: _Depth) -> _Depth:
        return (depth + (cls.joined - 1)) // cls.joined

    def _of_one_line(self, start: Value, k: Value, lanes: int) -> Value:
        """The terms from `k` on, of a contiguous line."""
        return self.values[start + k, lanes]

    def _of_each_line(self, start: Value, k: Value, lanes: int, depth: Value | None) -> Value:
        """Term `k` of lines that lie side by side. With `depth`, the lines may end within it."""
        return self.values[start + k * self.along, lanes]

    def pack(self, start: Value, lines: Value, depth: Value, panels: Array, width: int) -> None:
        """Into panels of `width` lines, which are interleaved. The last line fills the last up."""
        values, across, along, joined = self.values, self.across, self.along, self.joined

        def line(index: Value) -> Value:
            return start + minimum(index, lines - 1) * across

        squares, whole = depth // (joined * SQUARE) * SQUARE, lines - lines % width
        with when(along == 1):
            for first in loop(0, lines, width):
                for part in range(0, width, SQUARE):
                    count = min(SQUARE, width - part)
                    starts = [line(first + part + min(i, count - 1)) for i in range(SQUARE)]
                    for k in loop(0, squares, SQUARE):
                        with when(k * joined % _LINE == 0):
                            for begin in starts[:count]:
                                prefetch_line(values.raw + (begin + k * joined + _AHEAD * across))
                        target = panels + (first * DEPTH + k * width + part)
                        square = [self._of_one_line(begin, k, SQUARE) for begin in starts]
                        for i, each in enumerate(transposed(square)):
                            target[i * width] = each.pick(range(count))
        side_by_side, span = (across == 1) & (along != 1), width + -width % SQUARE
        with when(side_by_side):
            for k in loop(0, squares, SQUARE):
                for first in loop(0, lines + _LINE, _LINE):
                    for i in range(_AHEAD, _AHEAD + joined * SQUARE):
                        prefetch_line(values.raw + (start + first + (k * joined + i) * along))
                for first in loop(0, whole, width):
                    target = panels + (first * DEPTH + k * width)
                    # Whole vectors are quicker, and the next line overwrites what is too much.
                    fits = first + span <= lines
                    for lanes, applies in {width: ~fits, span: fits}.items():
                        with when(applies):
                            for i in range(SQUARE):
                                count = width if i == SQUARE - 1 else lanes
                                target[i * width] = self._of_each_line(
                                    start + first, k + i, count, None
                                )
        for first in loop(0, lines, width):
            done = where((along == 1) | side_by_side & (first < whole), squares, 0)
            for k in loop(done, self.terms(depth)):
                for index in loop(first, first + width):
                    place = first * (DEPTH - 1) + k * width + index
                    panels[place] = self._of_each_line(line(index), k, 1, depth)

    def widen(self, start: Value, lines: Value, depth: Value, rows: Array) -> None:
        """The contiguous lines of one tile, as they lie. The last line fills the tile up."""
        for index in loop(0, constant(lines.builder, I64, ROWS)):
            source = start + minimum(index, lines - 1) * self.across
            whole = depth // self.joined
            for k, lanes in sweep(0, whole, _LINE // 2):
                rows[index * _PITCH + k] = self._of_one_line(source, k, lanes)
                prefetch_line(self.values.raw + (source + k * self.joined + ROWS * self.across))
            for k in loop(whole, self.terms(depth)):
                rows[index * _PITCH + k] = self._of_each_line(source, k, 1, depth)


class Strip(NamedTuple):
    """The finished sums of up to `ROWS` rows of a block, tile by tile."""

    sums: Array
    top: Value  # its first row, in the result
    height: Value

    def row(self, line: Value, width: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the first `width` columns of one row: where each vector starts, and it."""
        for j, lanes in sweep(0, width, COLUMNS):
            beside = j % COLUMNS if lanes == 1 else 0
            yield j, self.sums[(j - beside) * ROWS + line * COLUMNS + beside, lanes]


class Blocks:
    """One thread's scratch memory, in which it multiplies a block at a time."""

    def __init__(self, worker: Worker, most_rows: Value, most_columns: Value) -> None:
        self._lefts = worker.scratch(_GROUP * DEPTH)
        self._rights = worker.scratch(most_columns * DEPTH)
        self._sums, self._pitch = worker.scratch(most_rows * most_columns), most_columns

    @staticmethod
    def scratch(most_rows: int, most_columns: int) -> int:
        return (_GROUP + most_columns) * DEPTH + most_rows * most_columns

    def multiply(
        self, left: Operand, right: Operand, corner: tuple[Value, Value], height: Value,
        width_above: Callable[[Value], Value], depth: Value,
        before_last: Callable[[Value, Value], None] | None = None,
    ) -> Iterator[Strip]:  # fmt: skip
        """A loop over the strips of a block of `left @ right.T`.

        Args:
            width_above: How many of the block's columns the result's rows before some row need.
            before_last: Gets the row and column of a tile whose last terms are about to be added.
        """
        row, column = corner
        width, as_rows = width_above(row + height), left.along == 1
        most = DEPTH * left.joined
        for k in loop(0, where(width > 0, depth, 0), most):
            deep = minimum(depth - k, most)
            last = k + deep == depth
            right.pack(column * right.across + k * right.along, width, deep, self._rights, COLUMNS)
            for i in loop(0, height, ROWS):
                top, high = row + i, minimum(height - i, ROWS)
                sums = self._sums + where(depth > most, i * self._pitch, 0)  # else it stays in L1
                start = top * left.across + k * left.along
                with when(as_rows):
                    left.widen(start, high, deep, self._lefts)
                with when(~as_rows & (i % _GROUP == 0)):
                    left.pack(start, minimum(height - i, _GROUP), deep, self._lefts, ROWS)
                for j in loop(0, width_above(top + high), COLUMNS):
                    if before_last is not None:
                        with when(last):
                            before_last(top, column + j)
                    tile, panel = sums + j * ROWS, self._rights + j * DEPTH
                    with when(as_rows):
                        _multiply(left, tile, self._lefts, panel, high, deep, k > 0, (_PITCH, 1))
                    with when(~as_rows):
                        lefts = self._lefts + i % _GROUP * DEPTH
                        _multiply(left, tile, lefts, panel, high, deep, k > 0)
                with when(last):
                    yield Strip(sums, top, high)


def _multiply(
    form: Operand, tile: Array, left: Array, right: Array, rows: Value, depth: Value, add: Value,
    strides: tuple[int, int] = (1, ROWS),
) -> None:  # fmt: skip
    """One tile from two panels. A last tile of few rows does not compute the others."""
    few = ROWS // 3
    for count, fits in ((few, rows <= few), (ROWS, rows > few)):
        with when(fits):
            multiply(
                tile, COLUMNS, left, strides, right, COLUMNS,
                rows=count, depth=form.terms(depth), add=add, multiply_add=form.multiply_add,
            )  # fmt: skip


def blocks(rows: int, columns: int, threads: int) -> tuple[int, int, int]:
    """The height and width of a block, and how many there are: enough to keep all threads busy."""
    down, across = -(-rows // _MOST_ROWS), -(-columns // _MOST_COLUMNS)
    while True:
        height = -(-rows // (down * ROWS)) * ROWS
        width = -(-columns // (across * COLUMNS)) * COLUMNS
        count = -(-rows // height) * -(-columns // width)
        if -count % threads <= count // 8 or (height <= 4 * ROWS and width <= 2 * COLUMNS):
            return height, width, count
        if height > 4 * ROWS and (height > width or width <= 2 * COLUMNS):
            down += 1
        else:
            across += 1


def threads_for(multiplications: int, most: int) -> int:
    return min(most, 1 + multiplications // _WORK_FOR_A_THREAD)
