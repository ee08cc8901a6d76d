"""`kernels.formats`, one element at a time.

`kind` is a constant in every caller, so the branches on it compile away. Conversions use integer
operations, which vectorise on every CPU. Numba widens integers to 64 bits unless told otherwise,
hence the casts.
"""

from typing import Any

from numba import njit
from numpy import float32, int8, int16, int32, uint8, uint16, uint32

from halfstep.kernels.cpu.intrinsics import as_bits, as_float, pointer
from halfstep.kernels.formats import FP16_LARGEST, FP16_SMALLEST_NORMAL, INFINITY, REBIAS

FP32, BF16, FP16 = range(3)

inlined: Any = njit(forceinline=True, error_model="numpy")


@inlined
def _from_fp16(half: Any) -> Any:
    shifted = uint32(uint32(half & 0x7FFF) << 13)
    exponent = uint32(half & 0x7C00)
    bits = uint32(shifted + REBIAS)
    if exponent == 0x7C00:
        bits = uint32(shifted | INFINITY)
    if exponent == 0:
        offset = uint32(FP16_SMALLEST_NORMAL)
        bits = as_bits(as_float(uint32(shifted + offset)) - as_float(offset))
    return as_float(uint32(bits | uint32(uint32(half & 0x8000) << 16)))


@inlined
def _to_fp16(value: Any) -> Any:
    bits = as_bits(value)
    size = uint32(bits & 0x7FFFFFFF)
    capped = min(size, uint32(FP16_LARGEST))
    odd = uint32(uint32(capped >> 13) & 1)
    half = uint32(uint32(uint32(capped - REBIAS + 0xFFF) + odd) >> 13)
    if size < FP16_SMALLEST_NORMAL:  # adding a half leaves the subnormal, rounded, in the low bits
        half = uint32(as_bits(as_float(size) + float32(0.5)) - 0x3F000000)
    if size >= INFINITY:
        half = uint32(0x7E00) if size > INFINITY else uint32(0x7C00)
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
    return _completed_bf16(value, pointer(extra, int16)[i])


@inlined
def _completed_bf16(value: Any, remainder: Any) -> Any:
    bits = as_bits(value)
    size = uint32(bits & 0x7FFFFFFF)
    stale = (size == 0) | ((size >= INFINITY) & (remainder > 0))
    return value if stale else as_float(uint32(bits + remainder))


@inlined
def write_master(kind: int, weight: int, extra: int, i: int, master: Any) -> None:
    if kind == FP32:
        pointer(weight, float32)[i] = master
    elif kind == FP16:
        pointer(extra, float32)[i] = master
        pointer(weight, uint16)[i] = _to_fp16(master)
    else:
        bits = _bits(master)
        pointer(extra, uint16)[i] = uint16(bits)
        pointer(weight, uint16)[i] = uint16(uint32(bits + 0x8000) >> 16)


@inlined
def _bits(master: Any) -> Any:
    return as_bits(master) if master == master else uint32(0x7FC00000)


@inlined
def read_compact_master(kind: int, weight: int, extra: int, i: int) -> Any:
    value = load(kind, weight, i)
    if kind == FP32:
        return value
    remainder = int32(pointer(extra, int8)[i])
    if kind == BF16:
        return _completed_bf16(value, int32(remainder << 8))
    half = uint32(pointer(weight, uint16)[i] & 0x7FFF)
    long = int32(int32(half << 8) + remainder)
    tiny = as_bits(float32(long) * float32(2.0**-32))
    size = tiny if long < int32(1 << 18) else uint32(uint32(long << 5) + REBIAS)
    master = as_float(uint32(size | uint32(as_bits(value) & 0x80000000)))
    return value if (half == 0) | (half >= 0x7C00) else master


@inlined
def write_compact_master(
    kind: int, weight: int, extra: int, i: int, master: Any, noise: Any
) -> None:
    if kind == FP32:
        pointer(weight, float32)[i] = master
        return
    bits = _bits(master)
    if kind == BF16:
        long = uint32(uint32(bits + uint32(noise & 0xFF)) >> 8)
    else:
        size = uint32(bits & 0x7FFFFFFF)
        tiny = int32(as_float(min(size, uint32(FP16_SMALLEST_NORMAL))) * float32(2.0**37))
        normal = uint32(min(size, uint32(FP16_LARGEST)) - REBIAS)
        longer = uint32(tiny) if size < FP16_SMALLEST_NORMAL else normal
        dropped = uint32(0xFFF) if longer < 1 << 12 else uint32(0x1F)
        long = uint32(uint32(uint32(longer + uint32(noise & dropped)) & ~dropped) >> 5)
        if size >= INFINITY:
            long = uint32(0x7E0000) if size > INFINITY else uint32(0x7C0000)
        long = uint32(long | uint32(uint32(bits >> 8) & 0x800000))
    pointer(extra, uint8)[i] = uint8(long)
    pointer(weight, uint16)[i] = uint16(uint32(long + 0x80) >> 8)
