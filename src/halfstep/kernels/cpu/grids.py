"""Copy a part of a tensor with four dimensions and any strides to fp32 scratch memory, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import Array, loop, when
from halfstep.kernels.cpu.tiles import SQUARE, transposed
from halfstep.kernels.cpu.values import I32, Operand, Value, minimum, where


class _Spaced(Array):
    """An array whose vectors take elements that lie `step` apart."""

    def __init__(self, array: Array, step: Value) -> None:
        super().__init__(array.address, array.type)
        self._array, self._step = array, step

    def __getitem__(self, key: Any) -> Value:
        (index, lanes), builder = key, self._builder
        vector = ir.VectorType(self.type, lanes)(None)
        for lane in range(lanes):
            element = (self._array + index)[lane * self._step]
            vector = builder.insert_element(vector, element.raw, I32(lane))
        return Value(builder, vector)

    def __setitem__(self, index: Operand, value: Value) -> None:
        for lane in range(value.lanes):
            (self._array + index)[lane * self._step] = value.pick([lane])


class Grid(NamedTuple):
    """A part of a tensor. In scratch memory its last dimension is contiguous."""

    values: Floats
    start: Value
    sizes: Sequence[Value]  # any may be zero
    strides: Sequence[Value]

    def read(self, scratch: Array, steps: Sequence[Operand]) -> None:
        """`steps` are the strides of the other three dimensions there."""
        self._copy(scratch, steps, reading=True)

    def write(self, scratch: Array, steps: Sequence[Operand]) -> None:
        """Rounds each value."""
        self._copy(scratch, steps, reading=False)

    def _copy(self, scratch: Array, steps: Sequence[Any], reading: bool) -> None:
        (planes, rows, lines, length), strides = self.sizes, self.strides
        # Short rows that follow each other on both sides make one long row.
        joined = (strides[1] == lines * strides[2]) & (lines * steps[2] == steps[1])
        rows, lines = where(joined, 1, rows), where(joined, rows * lines, lines)
        for plane in loop(0, planes):
            for row in loop(0, rows):
                start = self.start + plane * strides[0] + row * strides[1]
                near = scratch + (plane * steps[0] + row * steps[1])
                part = Grid(self.values, start, (lines, length), strides[2:])
                _copy_matrix(part, near, steps[2], reading)


def _copy_matrix(matrix: Grid, scratch: Array, step: Operand, reading: bool) -> None:
    values, start, (lines, length), (across, along) = matrix

    def copy(far: Floats, line: Value, first: Value, lanes: int) -> None:
        there, here = start + line * across + first * along, line * step + first
        if reading:
            scratch[here] = far[there, lanes]
        else:
            far[there] = scratch[here, lanes]

    def pieces(size: Value) -> Any:
        """The last one overlaps the one before, in place of a loop over what is left."""
        return (minimum(first, size - SQUARE) for first in loop(0, size, SQUARE))

    is_long, in_squares = length >= SQUARE, (across == 1) & (lines >= SQUARE)
    with when(is_long & (along == 1)):
        for line in loop(0, lines):
            for first in pieces(length):
                copy(values, line, first, SQUARE)
    with when(is_long & (along != 1) & in_squares):
        for first in pieces(length):
            for line in pieces(lines):
                there = [start + (first + i) * along + line for i in range(SQUARE)]
                here = [(line + i) * step + first for i in range(SQUARE)]
                source, target = (values, scratch) if reading else (scratch, values)
                origins, places = (there, here) if reading else (here, there)
                square = transposed([source[origin, SQUARE] for origin in origins])
                for place, vector in zip(places, square, strict=True):
                    target[place] = vector
    with when(is_long & (along != 1) & ~in_squares):
        spaced = Floats(values.kind, values.raw.address)
        spaced.raw = _Spaced(values.raw, along)
        for first in pieces(length):
            for line in loop(0, lines):
                copy(spaced, line, first, SQUARE)
    with when(~is_long):
        for first in loop(0, length):
            for line in loop(0, lines):
                copy(values, line, first, 1)
