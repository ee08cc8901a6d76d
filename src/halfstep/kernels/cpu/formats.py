"""`kernels.formats`, one element at a time.

`kind` is a constant in every caller, so the branches on it compile away. Conversions use integer
operations, which vectorise on every CPU. Numba widens integers to 64 bits unless told otherwise,
hence the casts.
"""

from typing import Any

from numba import njit
from numpy import float32, int16, uint16, uint32

from halfstep.kernels.cpu.intrinsics import as_bits, as_float, pointer

FP32, BF16, FP16 = range(3)

inlined: Any = njit(forceinline=True, error_model="numpy")

_REBIAS = (127 - 15) << 23  # between the exponents of fp32 and fp16
_FP16_SMALLEST_NORMAL = 113 << 23
_FP16_LARGEST = 0x477FE000
_INFINITY = 0x7F800000


@inlined
def _from_fp16(half: Any) -> Any:
    shifted = uint32(uint32(half & 0x7FFF) << 13)
    exponent = uint32(half & 0x7C00)
    bits = uint32(shifted + _REBIAS)
    if exponent == 0x7C00:
        bits = uint32(shifted | _INFINITY)
    if exponent == 0:
        offset = uint32(_FP16_SMALLEST_NORMAL)
        bits = as_bits(as_float(uint32(shifted + offset)) - as_float(offset))
    return as_float(uint32(bits | uint32(uint32(half & 0x8000) << 16)))


@inlined
def _to_fp16(value: Any) -> Any:
    bits = as_bits(value)
    size = uint32(bits & 0x7FFFFFFF)
    capped = min(size, uint32(_FP16_LARGEST))
    odd = uint32(uint32(capped >> 13) & 1)
    half = uint32(uint32(uint32(capped - _REBIAS + 0xFFF) + odd) >> 13)
    if size < _FP16_SMALLEST_NORMAL:  # adding a half leaves the subnormal, rounded, in the low bits
        half = uint32(as_bits(as_float(size) + float32(0.5)) - 0x3F000000)
    if size >= _INFINITY:
        half = uint32(0x7E00) if size > _INFINITY else uint32(0x7C00)
    return uint16(half | uint32(uint32(bits >> 16) & 0x8000))


@inlined
def load(kind: int, address: int, i: int) -> Any:
    if kind == FP32:
        return pointer(address, float32)[i]
    half = pointer(address, uint16)[i]
    if kind == BF16:
        return as_float(uint32(uint32(half) << 16))
    return _from_fp16(half)


@inlined
def read_master(kind: int, weight: int, extra: int, i: int) -> Any:
    value = load(kind, weight, i)
    if kind == FP32:
        return value
    if kind == FP16:
        master = pointer(extra, float32)[i]
        return master if _to_fp16(master) == pointer(weight, uint16)[i] else value
    bits, remainder = as_bits(value), pointer(extra, int16)[i]
    size = uint32(bits & 0x7FFFFFFF)
    stale = (size == 0) | ((size >= _INFINITY) & (remainder > 0))
    return value if stale else as_float(uint32(bits + remainder))


@inlined
def write_master(kind: int, weight: int, extra: int, i: int, master: Any) -> None:
    if kind == FP32:
        pointer(weight, float32)[i] = master
    elif kind == FP16:
        pointer(extra, float32)[i] = master
        pointer(weight, uint16)[i] = _to_fp16(master)
    else:
        bits = as_bits(master) if master == master else uint32(0x7FC00000)
        pointer(extra, uint16)[i] = uint16(bits)
        pointer(weight, uint16)[i] = uint16(uint32(bits + 0x8000) >> 16)
