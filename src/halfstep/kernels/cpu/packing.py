"""`kernels.packing` and `kernels.noise`, for a tile of whole groups that is on the stack.

Each loop does one thing: the CPU overlaps short rounds, but waits on a long chain of steps.
"""

from collections.abc import Callable, Iterator
from functools import reduce

from halfstep.kernels.cpu.emitting import LANES, Array, Variable, loop, on_stack, when
from halfstep.kernels.cpu.formats import SIZE_BITS
from halfstep.kernels.cpu.values import (
    F32,
    I8,
    I32,
    I64,
    Value,
    constant,
    maximum,
    minimum,
    unsigned_maximum,
    unsigned_minimum,
    where,
)
from halfstep.kernels.formats import INFINITY
from halfstep.kernels.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER
from halfstep.kernels.packing import (
    COARSEST,
    FINEST,
    GROUP,
    LEAST_SCALE,
    PAST_127,
    PAST_252,
    TOO_LARGE,
)

TILE = 8 * GROUP
BATCH = 32  # lanes that are narrowed together: a register of bytes, which takes fewest shuffles


def mix(bits: Value) -> Value:
    bits = (bits ^ bits.unsigned_shift(16)) * FIRST_MULTIPLIER
    bits = (bits ^ bits.unsigned_shift(15)) * SECOND_MULTIPLIER
    return bits ^ bits.unsigned_shift(16)


def _power(exponent_field: Value) -> Value:
    return (exponent_field << 23).view(F32)


def _unit(square_bits: Value) -> Value:
    """The power of two in which a first moment is stored."""
    return ((square_bits + (127 << 23)).unsigned_shift(1) & INFINITY).view(F32)


def _inverse_unit(square_bits: Value) -> Value:
    return (((383 << 23) - 1 - square_bits).unsigned_shift(1) & INFINITY).view(F32)


def _as_bytes(codes: Value, least: int) -> Value:
    """Those that count fit already, but x86 narrows fastest when it may saturate."""
    return minimum(maximum(codes, least), least + 255).to(I8)


class Tile:
    """The fp32 moments and the noise of `count` elements from `first` on.

    `packed` has the addresses of the tensors of `kernels.packing.layout`.
    """

    def __init__(self, packed: list[Value], first: Value, count: Value) -> None:
        self.means, self.squares = on_stack(first, F32, TILE), on_stack(first, F32, TILE)
        self.noise = on_stack(first, I32, TILE)
        self._first, self._groups = first, (count + (GROUP - 1)) // GROUP
        self._codes = [Array(address, I8) + first for address in packed[::2]]
        self._headers = [Array(address, I32) + first // GROUP for address in packed[1::2]]

    def _each_group(self, lanes: int) -> Iterator[tuple[Value, list[tuple[Value, int]]]]:
        """Its number, and its vectors."""
        for group in loop(0, self._groups):
            yield group, [(group * GROUP + lane, lanes) for lane in range(0, GROUP, lanes)]

    def draw(self, key: Value) -> None:
        counter = Variable(key + self._first.to(I32) + key.counting(LANES))
        for _, vectors in self._each_group(LANES):
            for j, _ in vectors:
                self.noise[j] = mix(counter.value)
                counter.value += LANES

    def read(self) -> None:
        if not self._codes:
            return
        for group, vectors in self._each_group(LANES):
            scale = self._headers[0][group].view(F32)
            grid = self._headers[-1][group]
            shift = grid & 31
            below = (grid & ~31) - (1 << shift)
            for j, n in vectors:
                mean = self._codes[0][j, n].to(I32).to(F32) * scale
                if len(self._codes) == 2:
                    above = self._codes[1][j, n].to(I32, signed=False) << shift
                    bits = where(above == 0, 0, below + above)
                    self.squares[j], mean = bits.view(F32), mean * _unit(bits)
                self.means[j] = mean

    def write(self) -> None:
        if len(self._codes) == 2:
            self._choose_grids()
            self._write_squares()
        if self._codes:
            self._choose_scales()
            self._write_means()

    def _largest(self, group: Value, size_of: Callable[[Value, int], Value]) -> Value:
        """Of a group's sizes, as bits. Entries that are unfit first become zero."""

        def find() -> Value:
            sizes = [size_of(group * GROUP + lane, LANES) for lane in range(0, GROUP, LANES)]
            return reduce(unsigned_maximum, sizes).reduce(unsigned_maximum)

        def is_unfit(size: Value) -> Value:
            return size.to(I64, signed=False) >= TOO_LARGE

        largest = Variable(find())
        with when(is_unfit(largest.value)):
            for j in loop(group * GROUP, group * GROUP + GROUP):
                with when(is_unfit(size_of(j, 1))):
                    self.means[j] = self.squares[j] = constant(j.builder, F32, 0)
            largest.value = find()
        return largest.value

    def _choose_grids(self) -> None:
        for group, vectors in self._each_group(LANES):
            high = self._largest(group, lambda j, n: self.squares[j, n].view(I32))
            below = [self.squares[vector].view(I32) - 1 for vector in vectors]  # a zero wraps
            low = reduce(unsigned_minimum, below).reduce(unsigned_minimum) + 1
            spread = (high - low).to(F32).view(I32)
            shift = minimum(maximum(((spread + PAST_252) >> 23) - 134, FINEST), COARSEST)
            self._headers[1][group] = low >> shift << shift | shift

    def _write_squares(self) -> None:
        """Also puts the means into their units."""
        for group, vectors in self._each_group(BATCH):
            grid = self._headers[1][group]
            shift = grid & 31
            for j, n in vectors:
                bits = self.squares[j, n].view(I32)
                raised = bits + self.noise[j, n].unsigned_shift(32 - shift)
                level = _as_bytes((raised >> shift) - ((grid >> shift) - 1), 0)
                self._codes[1][j] = where(bits == 0, 0, level)
                self.means[j] = self.means[j, n] * _inverse_unit(raised)

    def _choose_scales(self) -> None:
        for group in loop(0, self._groups):
            largest = self._largest(group, lambda j, n: self.means[j, n].view(I32) & SIZE_BITS)
            self._headers[0][group] = maximum(((largest + PAST_127) >> 23) - 6, LEAST_SCALE) << 23

    def _write_means(self) -> None:
        for group, vectors in self._each_group(BATCH):
            inverse = _power(254 + 16 - (self._headers[0][group] >> 23))
            for j, n in vectors:
                fixed = (self.means[j, n] * inverse).to(I32)
                self._codes[0][j] = _as_bytes(
                    (fixed + (self.noise[j, n] >> 4 & 0xFFFF)) >> 16, -128
                )
