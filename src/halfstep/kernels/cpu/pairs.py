"""Products in native bf16: one instruction multiplies two pairs of numbers, and sums in fp32."""

from typing import ClassVar

from halfstep.kernels.cpu.loops import FEATURES
from halfstep.kernels.cpu.panels import Operand
from halfstep.kernels.cpu.values import (
    F32,
    I32,
    Value,
    alike,
    call_llvm,
    fma,
    minimum,
    vector_of,
    where,
)


class Pairs(Operand):
    """An operand in bf16, whose terms are the bits of two elements that follow each other."""

    joined: ClassVar[int] = 2

    @staticmethod
    def multiply_add(*given: Value) -> Value:
        left, right, total = alike(*given)
        left, right = left.view(I32), right.view(I32)
        if "+avx512bf16" in FEATURES and total.lanes == 16:
            # LLVM still reads this older form, with integers. llvmlite has no type for bf16.
            return call_llvm("x86.avx512bf16.dpbf16ps.512", total.raw.type, total, right, left)
        # The same sums in the same order, for where native arithmetic is forced.
        total = fma((left & -0x10000).view(F32), (right & -0x10000).view(F32), total)
        return fma((left << 16).view(F32), (right << 16).view(F32), total)

    def _of_one_line(self, start: Value, k: Value, lanes: int) -> Value:
        bits = self.values.raw[start + 2 * k, 2 * lanes]
        return Value(bits.builder, bits.builder.bitcast(bits.raw, vector_of(F32, lanes)))

    def _of_each_line(self, start: Value, k: Value, lanes: int, depth: Value | None) -> Value:
        places = 2 * k, 2 * k + 1 if depth is None else minimum(2 * k + 1, depth - 1)
        first, second = (
            self.values.raw[start + each * self.along, lanes].to(I32, signed=False)
            for each in places
        )
        if depth is not None:
            second = where(2 * k + 1 < depth, second, 0)
        return (first | second << 16).view(F32)
