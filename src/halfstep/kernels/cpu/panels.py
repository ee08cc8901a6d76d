"""Blocks and panels: how the matrix kernels share out a product, and pack its operands."""

from typing import NamedTuple

from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import LANES, Array, loop, when
from halfstep.kernels.cpu.tiles import COLUMNS, SQUARE, multiply, transposed
from halfstep.kernels.cpu.values import Value, minimum, where
from halfstep.kernels.products import DEPTH

ROWS = 3 * LANES // 4  # of a tile: its sums then fill three quarters of the registers
_MOST_ROWS, _MOST_COLUMNS = 384, 512  # of a block
_WORK_FOR_A_THREAD = 1 << 19  # multiplications; fewer do not repay waking it


class Operand(NamedTuple):
    """One side of a product. Its lines are rows of the input or weight; strides count elements."""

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
                        target = panels + (first * DEPTH + k * width + part)
                        square = [values[begin + k, SQUARE] for begin in starts]
                        for i, each in enumerate(transposed(square)):
                            target[i * width] = each.pick(range(count))
        side_by_side = (across == 1) & (along != 1)
        with when(side_by_side):
            for k in loop(0, squares, SQUARE):
                for first in loop(0, whole, width):
                    target = panels + (first * DEPTH + k * width)
                    for i in range(SQUARE):
                        target[i * width] = values[start + first + (k + i) * along, width]
        for first in loop(0, lines, width):
            done = where((along == 1) | side_by_side & (first < whole), squares, 0)
            for k in loop(done, depth):
                for index in loop(first, first + width):
                    place = first * (DEPTH - 1) + k * width + index
                    panels[place] = values[line(index) + k * along, 1]


def multiply_panels(
    tile: Array, left: Array, right: Array, rows: Value, depth: Value, add: Value
) -> None:
    """One tile from two panels. A last tile of few rows does not compute the others."""
    few = ROWS // 3
    for count, fits in ((few, rows <= few), (ROWS, rows > few)):
        with when(fits):
            multiply(
                tile, COLUMNS, left, (1, ROWS), right, COLUMNS, rows=count, depth=depth, add=add
            )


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
