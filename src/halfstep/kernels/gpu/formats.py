"""The weight formats of `kernels.formats`, for a block of elements.

bf16 is converted by integer operations: Triton's interpreter truncates where hardware rounds.
"""

import triton
import triton.language as tl

from halfstep.kernels import formats

FP32, BF16, FP16 = map(tl.constexpr, (formats.FP32, formats.BF16, formats.FP16))

_REBIAS = tl.constexpr(formats.REBIAS)
_SMALLEST_NORMAL = tl.constexpr(formats.FP16_SMALLEST_NORMAL)
_LARGEST = tl.constexpr(formats.FP16_LARGEST)
_INFINITY = tl.constexpr(formats.INFINITY)


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def pointer(cell: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr) -> tl.tensor:
    """From a table. Only where alignment is known does Triton move 16 bytes at a time."""
    address = tl.load(cell).to(tl.pointer_type(dtype))
    if aligned:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def load(
    cell: tl.tensor, at: tl.tensor, inside: tl.tensor, kind: tl.constexpr, aligned: tl.constexpr
) -> tl.tensor:
    if kind == BF16:
        half = tl.load(pointer(cell, tl.int16, aligned) + at, inside, 0)
        value = as_float(half.to(tl.int32) << 16)
    elif kind == FP16:
        value = tl.load(pointer(cell, tl.float16, aligned) + at, inside, 0).to(tl.float32)
    else:
        value = tl.load(pointer(cell, tl.float32, aligned) + at, inside, 0)
    return value


@triton.jit
def read_master(
    weight: tl.tensor,
    extra: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    kind: tl.constexpr,
    compact: tl.constexpr,
    aligned: tl.constexpr,
) -> tl.tensor:
    master = load(weight, at, inside, kind, aligned)
    size = as_bits(master) & 0x7FFFFFFF
    if kind == BF16:
        if compact:
            low = tl.load(pointer(extra, tl.int8, aligned) + at, inside, 0).to(tl.int32) << 8
        else:
            low = tl.load(pointer(extra, tl.int16, aligned) + at, inside, 0).to(tl.int32)
        stale = (size == 0) | ((size >= _INFINITY) & (low > 0))
        master = as_float(as_bits(master) + tl.where(stale, 0, low))
    elif kind == FP16:
        half = master.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        if compact:
            low = tl.load(pointer(extra, tl.int8, aligned) + at, inside, 0).to(tl.int32)
            long = ((half & 0x7FFF) << 8) + low
            tiny = as_bits(long.to(tl.float32) * 2.0**-32)
            bits = tl.where(long < 1 << 18, tiny, (long << 5) + _REBIAS) | (half >> 15 << 31)
            master = tl.where((size == 0) | (size >= _INFINITY), master, as_float(bits))
        else:
            whole = load(extra, at, inside, FP32, aligned)
            master = tl.where(_to_fp16(whole).to(tl.int32) == half, whole, master)
    return master


@triton.jit
def write_master(
    weight: tl.tensor,
    extra: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    master: tl.tensor,
    noise: tl.tensor,
    kind: tl.constexpr,
    compact: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    if kind == FP32:
        tl.store(pointer(weight, tl.float32, aligned) + at, master, inside)
    else:
        bits = tl.where(master == master, as_bits(master), 0x7FC00000)
        if compact:
            long = (bits + (noise & 0xFF)) >> 8 if kind == BF16 else _long_fp16(bits, noise)
            tl.store(pointer(extra, tl.int8, aligned) + at, long.to(tl.int8), inside)
            half = ((long + 0x80) >> 8).to(tl.int16)
        elif kind == BF16:
            tl.store(pointer(extra, tl.int16, aligned) + at, bits.to(tl.int16), inside)
            half = ((bits + 0x8000) >> 16).to(tl.int16)
        else:
            tl.store(pointer(extra, tl.float32, aligned) + at, master, inside)
            half = _to_fp16(master)
        tl.store(pointer(weight, tl.int16, aligned) + at, half, inside)


@triton.jit
def _to_fp16(value: tl.tensor) -> tl.tensor:
    bits = as_bits(value)
    size = bits & 0x7FFFFFFF
    capped = tl.where(size < _INFINITY, tl.minimum(size, _LARGEST), size) | (bits >> 31 << 31)
    return as_float(capped).to(tl.float16).to(tl.int16, bitcast=True)


@triton.jit
def _long_fp16(bits: tl.tensor, noise: tl.tensor) -> tl.tensor:
    size = bits & 0x7FFFFFFF
    tiny = (as_float(tl.minimum(size, _SMALLEST_NORMAL)) * 2.0**37).to(tl.int32)
    longer = tl.where(size < _SMALLEST_NORMAL, tiny, tl.minimum(size, _LARGEST) - _REBIAS)
    dropped = tl.where(longer < 1 << 12, 0xFFF, 0x1F)
    long = ((longer + (noise & dropped)) & (dropped ^ -1)) >> 5
    long = tl.where(size < _INFINITY, long, tl.where(size == _INFINITY, 0x7C0000, 0x7E0000))
    return long | (bits >> 8 & 0x800000)
