"""The 8-bit moments of `kernels.moments`, for a block with one group in each row.

`cells` points to a table's addresses of the codes and of the groups' scales or grids.
"""

import triton
import triton.language as tl

from halfstep.kernels import moments
from halfstep.kernels.gpu.formats import as_bits, as_float, pointer

GROUP = tl.constexpr(moments.GROUP)

_TOO_LARGE, _LEAST_SCALE = tl.constexpr(moments.TOO_LARGE), tl.constexpr(moments.LEAST_SCALE)
_FINEST, _COARSEST = tl.constexpr(moments.FINEST), tl.constexpr(moments.COARSEST)
_PAST_127, _PAST_252 = tl.constexpr(moments.PAST_127), tl.constexpr(moments.PAST_252)
_FIRST_MULTIPLIER = tl.constexpr(moments.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(moments.SECOND_MULTIPLIER)


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16) & 0xFFFF) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16) & 0xFFFF


@triton.jit
def _root_exponent(bits: tl.tensor) -> tl.tensor:
    return ((bits >> 23) + 127) >> 1


@triton.jit
def read_means(
    cells: tl.tensor, at: tl.tensor, group: tl.tensor, used: tl.tensor, aligned: tl.constexpr
) -> tl.tensor:
    codes = tl.load(pointer(cells, tl.int8, aligned) + at, used[:, None], 0)
    scales = tl.load(pointer(cells + 1, tl.float32, False) + group, used, 0)
    return codes.to(tl.float32) * scales[:, None]


@triton.jit
def read_squares(
    cells: tl.tensor,
    at: tl.tensor,
    group: tl.tensor,
    used: tl.tensor,
    means: tl.tensor,
    aligned: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the means out of their units, and the squares."""
    codes = tl.load(pointer(cells, tl.uint8, aligned) + at, used[:, None], 0).to(tl.int32)
    grids = tl.load(pointer(cells + 1, tl.int32, False) + group, used, 0)[:, None]
    bits = tl.where(codes == 0, 0, (grids & -32) + ((codes - 1) << (grids & 31)))
    return means * as_float(_root_exponent(bits) << 23), as_float(bits)


@triton.jit
def write_squares(
    cells: tl.tensor,
    at: tl.tensor,
    group: tl.tensor,
    used: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    noise: tl.tensor,
    aligned: tl.constexpr,
) -> tl.tensor:
    """Returns the means in their units."""
    bits = as_bits(squares)
    fits = (bits >= 0) & (bits < _TOO_LARGE)
    bits = tl.where(fits, bits, 0)
    high = tl.max(bits, 1)
    low = tl.min(tl.where(bits == 0, high[:, None], bits), 1)
    spread = as_bits((high - low).to(tl.float32))
    shift = tl.minimum(tl.maximum(((spread + _PAST_252) >> 23) - 134, _FINEST), _COARSEST)
    base, drop = low >> shift << shift, shift[:, None]
    rounded = (bits + ((noise >> 1 & 0x7FFFFFFF) >> (31 - drop))) >> drop << drop
    codes = tl.where(bits == 0, 0, ((rounded - base[:, None]) >> drop) + 1)
    tl.store(pointer(cells, tl.uint8, aligned) + at, codes.to(tl.uint8), used[:, None])
    tl.store(pointer(cells + 1, tl.int32, False) + group, base | shift, used)
    return tl.where(fits, means, 0.0) * as_float((254 - _root_exponent(rounded)) << 23)


@triton.jit
def write_means(
    cells: tl.tensor,
    at: tl.tensor,
    group: tl.tensor,
    used: tl.tensor,
    means: tl.tensor,
    noise: tl.tensor,
    aligned: tl.constexpr,
) -> None:
    sizes = as_bits(means) & 0x7FFFFFFF
    fits = sizes < _TOO_LARGE
    largest = tl.max(tl.where(fits, sizes, 0), 1)
    exponent = tl.maximum(((largest + _PAST_127) >> 23) - 6, _LEAST_SCALE)
    fixed = tl.where(fits, means, 0.0) * as_float((254 + 16 - exponent) << 23)[:, None]
    codes = (fixed.to(tl.int32) + (noise >> 4 & 0xFFFF)) >> 16
    tl.store(pointer(cells, tl.int8, aligned) + at, codes.to(tl.int8), used[:, None])
    tl.store(pointer(cells + 1, tl.int32, False) + group, exponent << 23, used)
