"""The 8-bit moments of `kernels.moments`, for a tile of whole groups on the stack.

Each loop does little: the CPU overlaps short rounds, but waits on a long chain of steps.
"""

from collections.abc import Callable, Iterator
from functools import reduce

from halfstep.kernels.cpu.formats import BATCH, SIZE_BITS, narrowed
from halfstep.kernels.cpu.loops import LANES, Array, Variable, loop, on_stack, sweep, when
from halfstep.kernels.cpu.values import (
    F32,
    I8,
    I32,
    I64,
    Combine,
    Value,
    constant,
    maximum,
    minimum,
    unsigned_maximum,
    unsigned_minimum,
    where,
)
from halfstep.kernels.formats import INFINITY
from halfstep.kernels.moments import (
    COARSEST,
    FINEST,
    FIRST_MULTIPLIER,
    GROUP,
    LEAST_SCALE,
    PAST_127,
    PAST_252,
    SECOND_MULTIPLIER,
    TOO_LARGE,
)

_GROUPS = 8  # in a tile
TILE = _GROUPS * GROUP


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


def _vectors(group: Value, lanes: int) -> list[tuple[Value, int]]:
    return [(group * GROUP + lane, lanes) for lane in range(0, GROUP, lanes)]


def _fold(vectors: list[Value], combine: Combine) -> Value:
    """One vector of `_GROUPS` lanes, out of a group's."""
    return reduce(combine, vectors).reduce(combine, _GROUPS)


def _by_group(folded: Array, combine: Combine) -> Value:
    """Reduces each group's folded vector to a lane, for all at once. Two rounds stay in a half."""
    vectors = [folded[group * _GROUPS, _GROUPS] for group in range(_GROUPS)]
    even = 0, 2, 8, 10, 4, 6, 12, 14
    for lanes, apart in ((even, 1), (even, 1), ((0, 1, 2, 3, 8, 9, 10, 11), 4)):
        vectors = [
            combine(a.pick(lanes, b), a.pick([lane + apart for lane in lanes], b))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _is_unfit(size: Value) -> Value:
    return size.to(I64, signed=False) >= TOO_LARGE


class Tile:
    """The fp32 moments and the noise of `count` elements from `first` on.

    `packed` has the addresses of the tensors of `kernels.moments.layout`. The caller fills `means`
    and `squares`, as far as there are moments; the rest of the last group is zero.
    """

    def __init__(self, packed: list[Value], first: Value, count: Value, key: Value) -> None:
        self.means, self.squares = on_stack(first, F32, TILE), on_stack(first, F32, TILE)
        self.noise = on_stack(first, I32, TILE)
        self.first, self.moments, self._count = first, len(packed) // 2, count
        self._groups, self._counter = (count + (GROUP - 1)) // GROUP, key + first.to(I32)
        self._codes = [Array(address, I8) + first for address in packed[::2]]
        self._headers = [Array(address, I32) + first // GROUP for address in packed[1::2]]
        self._chosen = on_stack(first, I32, _GROUPS)  # the headers that are being written
        for j in loop(count, constant(count.builder, I64, TILE)):
            self._clear(j)

    def _clear(self, j: Value) -> None:
        self.means[j] = self.squares[j] = constant(j.builder, F32, 0)

    def _each_group(self, lanes: int) -> Iterator[tuple[Value, list[tuple[Value, int]]]]:
        """Its number, and its vectors."""
        for group in loop(0, self._groups):
            yield group, _vectors(group, lanes)

    def sweep(self) -> Iterator[tuple[Value, int]]:
        """The elements without the padding, which only the moments have."""
        return sweep(0, self._count, BATCH)

    def draw(self) -> Iterator[tuple[Value, int]]:
        """Fills `noise`. Yields each vector, for work that mostly waits and so fits in between."""
        counter = Variable(self._counter + self._counter.counting(LANES))
        for _, vectors in self._each_group(LANES):
            for j, n in vectors:
                self.noise[j] = mix(counter.value)
                counter.value += LANES
                yield j, n

    def read(self, j: Value, lanes: int) -> list[Value]:
        """The stored moments of elements that lie in one group."""
        if not self.moments:
            return []
        scale, *grids = (headers[j // GROUP] for headers in self._headers)
        mean = self._codes[0][j, lanes].to(I32).to(F32) * scale.view(F32)
        if not grids:
            return [mean]
        base, shift = grids[0] & ~31, grids[0] & 31
        above = self._codes[1][j, lanes].to(I32, signed=False) << shift
        bits = where(above == 0, 0, above + (base - (1 << shift)))
        return [mean * _unit(bits), bits.view(F32)]

    def write(self) -> None:
        """Round the moments to 8 bits, and store them."""
        if self.moments == 2:
            self._choose_grids()
            self._write_squares()
        if self.moments:
            self._choose_scales()
            self._write_means()

    def _range(self, size_of: Callable[[Value, int], Value]) -> tuple[Value, Value]:
        """Each group's least size but zero, and its largest, as bits. Clears unfit entries."""
        lows, highs = (on_stack(self._groups, I32, _GROUPS * _GROUPS) for _ in range(2))

        def find() -> Value:
            for group in loop(0, constant(self._groups.builder, I64, _GROUPS)):
                sizes = [size_of(*vector) for vector in _vectors(group, LANES)]
                highs[group * _GROUPS] = _fold(sizes, unsigned_maximum)
                lows[group * _GROUPS] = _fold([size - 1 for size in sizes], unsigned_minimum)
            return _by_group(highs, unsigned_maximum)

        high = Variable(find())
        with when(_is_unfit(high.value.reduce(unsigned_maximum))):
            for j in loop(0, self._groups * GROUP):
                with when(_is_unfit(size_of(j, 1))):
                    self._clear(j)
            high.value = find()
        return _by_group(lows, unsigned_minimum) + 1, high.value  # a zero has wrapped around

    def _choose_grids(self) -> None:
        low, high = self._range(lambda j, n: self.squares[j, n].view(I32))
        spread = (high - low).to(F32).view(I32)
        shift = minimum(maximum(((spread + PAST_252) >> 23) - 134, FINEST), COARSEST)
        self._chosen[0] = low >> shift << shift | shift

    def _write_squares(self) -> None:
        """Also puts the means into their units."""
        for group, vectors in self._each_group(BATCH):
            self._headers[1][group] = grid = self._chosen[group]
            shift = grid & 31
            for j, n in vectors:
                bits = self.squares[j, n].view(I32)
                raised = bits + self.noise[j, n].unsigned_shift(32 - shift)
                level = where(bits == 0, 0, (raised >> shift) - ((grid >> shift) - 1))
                self._codes[1][j] = narrowed(level, I8, signed=False)
                self.means[j] = self.means[j, n] * _inverse_unit(raised)

    def _choose_scales(self) -> None:
        _, largest = self._range(lambda j, n: self.means[j, n].view(I32) & SIZE_BITS)
        self._chosen[0] = maximum(((largest + PAST_127) >> 23) - 6, LEAST_SCALE) << 23

    def _write_means(self) -> None:
        for group, vectors in self._each_group(BATCH):
            self._headers[0][group] = scale = self._chosen[group]
            inverse = _power(254 + 16 - (scale >> 23))
            for j, n in vectors:
                raised = (self.means[j, n] * inverse).to(I32) + (self.noise[j, n] >> 4 & 0xFFFF)
                self._codes[0][j] = narrowed(raised >> 16, I8, signed=True)
