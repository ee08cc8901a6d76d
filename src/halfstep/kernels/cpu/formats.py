"""The weight formats of `kernels.formats`, for vectors. Integer conversions work on every CPU."""

from typing import Any, NamedTuple

from llvmlite import ir

from halfstep.kernels.cpu.loops import FEATURES, LANES, Array
from halfstep.kernels.cpu.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    call_llvm,
    minimum,
    where,
)
from halfstep.kernels.formats import (
    BF16,
    FP16,
    FP16_LARGEST,
    FP16_SMALLEST_NORMAL,
    FP32,
    INFINITY,
    REBIAS,
)

SIZE_BITS, _SIGN_BIT = 0x7FFFFFFF, -0x80000000
_FP16_OVERFLOW = 0x47800000  # the bits of 2**16
BATCH = 32  # lanes that are narrowed together: a register of bytes, which takes fewest shuffles


def narrowed(value: Value, kind: Any, *, signed: bool) -> Value:
    """To `I8` or `I16`. Every lane must fit: one that does not is cut or saturates, by the CPU.

    AVX2 narrows within each half of a register. LLVM puts the halves back in order after every
    step, where once at the end is enough.
    """
    is_pair = value.lanes == 2 * LANES and kind == I16
    if not (value.lanes == BATCH or is_pair) or LANES != 8 or "+avx2" not in FEATURES:
        return value.to(kind)
    parts = [value.pick(range(first, first + LANES)) for first in range(0, value.lanes, LANES)]
    sign = "ss" if signed else "us"
    if is_pair:
        return _pack(f"{sign}dw", I16, *parts).pick(_runs_of_four(0, 2, 1, 3))
    a, b, c, d = parts
    if kind == I16:
        low, high = _pack(f"{sign}dw", I16, a, b), _pack(f"{sign}dw", I16, c, d)
        return low.pick(_runs_of_four(0, 2, 1, 3, 4, 6, 5, 7), high)
    low, high = _pack("ssdw", I16, a, b), _pack("ssdw", I16, c, d)
    return _pack(f"{sign}wb", I8, low, high).pick(_runs_of_four(0, 4, 1, 5, 2, 6, 3, 7))


def _pack(form: str, kind: Any, first: Value, second: Value) -> Value:
    return call_llvm(f"x86.avx2.pack{form}", ir.VectorType(kind, 2 * first.lanes), first, second)


def _runs_of_four(*order: int) -> list[int]:
    return [4 * run + lane for run in order for lane in range(4)]


class Floats:
    """Memory in one of the three dtypes, read and written as fp32."""

    def __init__(self, kind: int, address: Value) -> None:
        self.kind, self.raw = kind, Array(address, F32 if kind == FP32 else I16)

    def __getitem__(self, key: tuple[Value, int]) -> Value:
        if self.kind == FP32:
            return self.raw[key]
        if self.kind == FP16 and "+f16c" in FEATURES:
            return self.raw[key].view(F16).to(F32)
        half = self.raw[key].to(I32, signed=False)
        return (half << 16).view(F32) if self.kind == BF16 else _from_fp16(half)

    def __setitem__(self, index: Operand, value: Value) -> None:
        """Rounds as torch does: to nearest, ties to even, and what is too large to infinity."""
        if self.kind == BF16:
            bits = _bits(value)
            value = narrowed((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, I16, signed=True)
        elif self.kind == FP16:
            value = _to_fp16(value, _FP16_OVERFLOW)
        self.raw[index] = value


def _from_fp16(half: Value) -> Value:
    shifted, exponent = (half & 0x7FFF) << 13, half & 0x7C00
    tiny = (shifted + FP16_SMALLEST_NORMAL).view(F32) - 2.0**-14
    bits = where(exponent == 0x7C00, shifted | INFINITY, shifted + REBIAS)
    return (where(exponent == 0, tiny.view(I32), bits) | (half & 0x8000) << 16).view(F32)


def _to_fp16(value: Value, cap: int = FP16_LARGEST) -> Value:
    bits = value.view(I32)
    size = bits & SIZE_BITS
    capped = minimum(size, cap)
    normal = (capped + (0xFFF - REBIAS) + (capped >> 13 & 1)) >> 13
    # Adding a half leaves the subnormal, rounded, in the low bits.
    tiny = (size.view(F32) + 0.5).view(I32) - 0x3F000000
    half = where(size < FP16_SMALLEST_NORMAL, tiny, normal)
    half = where(size > INFINITY, 0x7E00, where(size == INFINITY, 0x7C00, half))
    return (half | bits >> 16 & 0x8000).to(I16)


def _bits(master: Value) -> Value:
    return where(master == master, master.view(I32), 0x7FC00000)


def _completed_bf16(value: Value, remainder: Value) -> Value:
    master = (value.view(I32) + remainder).view(F32)
    # One comparison finds both kinds of stale remainder: beside a zero, and one that makes a NaN.
    rest = master - value
    return where((rest < master) | (rest > master), master, value)


class ExactMasters(NamedTuple):
    """Weights with their exact extras, read and written as fp32."""

    weights: Floats
    extra: Value  # its address

    def read(self, i: Value, lanes: int) -> Value:
        value = self.weights[i, lanes]
        if self.weights.kind == FP32:
            return value
        if self.weights.kind == FP16:
            master = Array(self.extra, F32)[i, lanes]
            return where(_to_fp16(master) == self.weights.raw[i, lanes], master, value)
        return _completed_bf16(value, Array(self.extra, I16)[i, lanes].to(I32))

    def write(self, i: Value, master: Value) -> None:
        if self.weights.kind == FP32:
            self.weights[i] = master
        elif self.weights.kind == FP16:
            Array(self.extra, F32)[i] = master
            self.weights.raw[i] = _to_fp16(master)
        else:
            bits = _bits(master)
            Array(self.extra, I16)[i] = bits.to(I16)
            self.weights.raw[i] = ((bits + 0x8000) >> 16).to(I16)


class CompactMasters(NamedTuple):
    """Weights with their int8 remainders, read as fp32 and rounded by noise when written."""

    weights: Floats
    extra: Array

    def read(self, i: Value, lanes: int) -> Value:
        value = self.weights[i, lanes]
        if self.weights.kind == FP32:
            return value
        remainder = self.extra[i, lanes].to(I32)
        if self.weights.kind == BF16:
            return _completed_bf16(value, remainder << 8)
        half = self.weights.raw[i, lanes].to(I32) & 0x7FFF
        long = (half << 8) + remainder
        size = where(long < 1 << 18, (long.to(F32) * 2.0**-32).view(I32), (long << 5) + REBIAS)
        master = (size | value.view(I32) & _SIGN_BIT).view(F32)
        return where((half == 0) | (half >= 0x7C00), value, master)

    def write(self, i: Value, master: Value, noise: Value) -> None:
        if self.weights.kind == FP32:
            self.weights[i] = master
            return
        bits = _bits(master)
        long = (
            (bits + (noise & 0xFF)) >> 8 if self.weights.kind == BF16 else _long_fp16(bits, noise)
        )
        self.extra[i] = narrowed(long & 0xFF, I8, signed=False)
        self.weights.raw[i] = narrowed((long + 0x80) >> 8, I16, signed=True)


def _long_fp16(bits: Value, noise: Value) -> Value:
    size = bits & SIZE_BITS
    tiny = (minimum(size, FP16_SMALLEST_NORMAL).view(F32) * 2.0**37).to(I32)
    longer = where(size < FP16_SMALLEST_NORMAL, tiny, minimum(size, FP16_LARGEST) - REBIAS)
    dropped = (longer < 1 << 12).to(I32) & 0xFE0 | 0x1F
    long = ((longer + (noise & dropped)) & ~dropped) >> 5
    long = where(size > INFINITY, 0x7E0000, where(size == INFINITY, 0x7C0000, long))
    return long | (bits & _SIGN_BIT) >> 8
