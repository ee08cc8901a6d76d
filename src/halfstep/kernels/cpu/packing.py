"""`kernels.packing` and `kernels.noise`, for a tile of whole groups that is on the stack.

Each loop writes through at most one outside pointer and does one thing, which lets LLVM vectorise
it with no checks for overlap. `first` is the index of the tile's first element in its tensor.
"""

from typing import Any

from numpy import float32, int8, int32, uint8, uint32

from halfstep.kernels.cpu.formats import inlined
from halfstep.kernels.cpu.intrinsics import as_bits, as_float, pointer, shift_right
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

TILE = 4 * GROUP  # measured: longer ones are slower, and prefetching gains nothing


@inlined
def mix(bits: Any) -> Any:
    bits = uint32(bits)
    bits = uint32(uint32(bits ^ uint32(bits >> 16)) * FIRST_MULTIPLIER)
    bits = uint32(uint32(bits ^ uint32(bits >> 15)) * SECOND_MULTIPLIER)
    return uint32(bits ^ uint32(bits >> 16))


@inlined
def draw(noise: Any, key: Any, first: int) -> None:
    counter = uint32(key + first)
    for j in range(TILE):
        noise[j] = mix(counter)
        counter = uint32(counter + 1)


@inlined
def _power(exponent_field: Any) -> Any:
    return as_float(uint32(uint32(exponent_field) << 23))


@inlined
def _root_exponent(bits: Any) -> Any:
    return uint32(uint32(uint32(bits >> 23) + 127) >> 1)


@inlined
def read_means(means: Any, codes_at: int, scales_at: int, first: int, groups: int) -> None:
    codes = pointer(codes_at + first, int8)
    for group in range(groups):
        scale = pointer(scales_at, float32)[first // GROUP + group]
        for lane in range(GROUP):
            j = group * GROUP + lane
            means[j] = float32(codes[j]) * scale


@inlined
def read_squares(
    squares: Any, means: Any, codes_at: int, grids_at: int, first: int, groups: int
) -> None:
    """Also takes `means` out of their units."""
    codes, grids = pointer(codes_at + first, uint8), pointer(grids_at, uint32)
    for group in range(groups):
        grid = grids[first // GROUP + group]
        pitch = uint32(1 << (grid & 31))
        below = uint32(uint32(grid & 0xFFFFFFE0) - pitch)
        for lane in range(GROUP):
            j = group * GROUP + lane
            code = uint32(codes[j])
            bits = uint32(below + uint32(code * pitch)) if code != 0 else uint32(0)
            squares[j] = as_float(bits)
            means[j] *= _power(_root_exponent(bits))


@inlined
def write_squares(
    squares: Any, means: Any, noise: Any, codes_at: int, grids_at: int, first: int, groups: int
) -> None:
    """Also puts `means` into their units."""
    codes, grids = pointer(codes_at + first, uint8), pointer(grids_at, uint32)
    for group in range(groups):
        high, below_low = uint32(0), uint32(0xFFFFFFFF)
        for lane in range(GROUP):
            bits = as_bits(squares[group * GROUP + lane])
            bits = bits if bits < uint32(TOO_LARGE) else uint32(0)
            high, below_low = max(high, bits), min(below_low, uint32(bits - 1))  # a zero wraps
        low = uint32(below_low + 1)
        spread = int32(as_bits(float32(int32(high - low))))
        shift: Any = min(max(((spread + PAST_252) >> 23) - 134, FINEST), COARSEST)
        grids[first // GROUP + group] = uint32(low >> shift << shift | shift)
    for group in range(groups):
        grid = grids[first // GROUP + group]
        drop = uint32(grid & 31)
        below, rest = uint32(shift_right(grid, drop) - 1), uint32(32 - drop)
        kept = uint32(0xFFFFFFFF << drop)
        for lane in range(GROUP):
            j = group * GROUP + lane
            bits, mean = as_bits(squares[j]), means[j]
            fits = bits < uint32(TOO_LARGE)
            bits, mean = bits if fits else uint32(0), mean if fits else float32(0)
            rounded = uint32(uint32(bits + shift_right(noise[j], rest)) & kept)
            code = uint8(shift_right(rounded, drop) - below)
            codes[j] = code if bits != 0 else uint8(0)
            means[j] = mean * _power(254 - _root_exponent(rounded))


@inlined
def _scale_for(means: Any, start: int) -> Any:
    """Of one group, whose unfit entries become zero."""
    largest = uint32(0)
    for lane in range(GROUP):
        bits = as_bits(means[start + lane])
        bits = bits if uint32(bits & 0x7FFFFFFF) < uint32(TOO_LARGE) else uint32(0)
        means[start + lane] = as_float(bits)
        largest = max(largest, uint32(bits & 0x7FFFFFFF))
    return _power(max(((int32(largest) + PAST_127) >> 23) - 6, LEAST_SCALE))


@inlined
def write_means(
    means: Any, noise: Any, codes_at: int, scales_at: int, first: int, groups: int
) -> None:
    codes = pointer(codes_at + first, int8)
    scales = pointer(scales_at + 4 * (first // GROUP), float32)
    for group in range(groups):  # apart from the next loop, so that the reductions overlap
        scales[group] = _scale_for(means, group * GROUP)
    for group in range(groups):
        inverse = _power(254 + 16 - uint32(as_bits(scales[group]) >> 23))
        for lane in range(GROUP):
            j = group * GROUP + lane
            fraction = int32(uint32(noise[j] >> 4) & 0xFFFF)
            codes[j] = int8(int32(int32(means[j] * inverse) + fraction) >> 16)
