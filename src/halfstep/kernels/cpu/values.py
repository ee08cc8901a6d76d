"""Scalars and vectors whose operators write LLVM instructions, in place of computing.

Left to vectorise a loop itself, LLVM gets Numba's 64-bit integers and gives up on anything long.
Here the width of every lane is stated. As in torch, integers are signed and wrap, and no product is
fused with a sum unless `fma` says so. A Python number or a scalar spreads over the other operand.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Union

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

Operand = Union["Value", int, float]
Combine = Callable[["Value", "Value"], "Value"]


def _arithmetic(for_integers: str, for_floats: str = "", swapped: bool = False) -> Any:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = alike(other, self) if swapped else alike(self, other)
        emit = getattr(self.builder, for_floats if self.is_float else for_integers)
        return Value(self.builder, emit(left.raw, right.raw))

    return operator


def _comparison(sign: str) -> Any:
    def operator(self: "Value", other: Operand) -> "Value":
        builder, (left, right) = self.builder, alike(self, other)
        for_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        emit = for_floats if self.is_float else builder.icmp_signed
        return Value(builder, emit(sign, left.raw, right.raw))

    return operator


class Value:
    """A scalar or a vector in the code that `builder` is writing."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.type = getattr(raw.type, "element", raw.type)  # of one lane
        self.is_float = not isinstance(self.type, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of what is not negative
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", swapped=True)
    __rshift__ = _arithmetic("ashr")
    unsigned_shift = _arithmetic("lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs: use `where` or `when`.")

    def __invert__(self) -> "Value":
        return Value(self.builder, self.builder.not_(self.raw))

    def to(self, kind: Any, *, signed: bool = True) -> "Value":
        """Integers are cut or extended; floats become integers by dropping the fraction."""
        if kind == self.type:
            return self
        grows = bits_in(kind) > bits_in(self.type)
        if isinstance(kind, ir.IntType):
            resize = ("sext" if signed else "zext") if grows else "trunc"
            return self._converted("fptosi" if self.is_float else resize, kind)
        resize = "fpext" if grows else "fptrunc"
        return self._converted(resize if self.is_float else "sitofp", kind)

    def view(self, kind: Any) -> "Value":
        return self._converted("bitcast", kind)

    def _converted(self, instruction: str, kind: Any) -> "Value":
        emit = getattr(self.builder, instruction)
        return Value(self.builder, emit(self.raw, vector_of(kind, self.lanes)))

    def pick(self, lanes: Iterable[int], following: "Value | None" = None) -> "Value":
        """These lanes, of this vector and another that follows it."""
        order = [I32(lane) for lane in lanes]
        if len(order) == 1:
            return Value(self.builder, self.builder.extract_element(self.raw, order[0]))
        second = (self if following is None else following).raw
        mask = ir.VectorType(I32, len(order))(order)
        return Value(self.builder, self.builder.shuffle_vector(self.raw, second, mask))

    def reduce(self, combine: Combine, lanes: int = 1) -> "Value":
        """One half of the lanes with the other, until so many are left."""
        value = self
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value

    def counting(self, lanes: int) -> "Value":
        """A vector of 0, 1, 2 and so on, of this value's type."""
        return Value(self.builder, ir.VectorType(self.type, lanes)(list(range(lanes))))

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        blank = ir.VectorType(self.type, lanes)(None)
        return Value(self.builder, self.builder.insert_element(blank, self.raw, I32(0))).pick(
            [0] * lanes
        )


def bits_in(kind: Any) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(kind) or kind.width


def vector_of(kind: Any, lanes: int) -> Any:
    return kind if lanes == 1 else ir.VectorType(kind, lanes)


def constant(builder: Any, kind: Any, number: Operand) -> Value:
    if isinstance(number, Value):
        assert number.type == kind, (number.type, kind)
        return number
    return Value(builder, kind(number if isinstance(kind, ir.IntType) else float(number)))


def alike(*operands: Operand, lanes: int = 1) -> list[Value]:
    values = [each for each in operands if isinstance(each, Value)]
    builder, kind, lanes = values[0].builder, values[0].type, max(lanes, *(v.lanes for v in values))
    return [constant(builder, kind, each).spread(lanes) for each in operands]


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    yes, no = alike(chosen, otherwise, lanes=condition.lanes)
    return Value(condition.builder, condition.builder.select(condition.raw, yes.raw, no.raw))


def call_llvm(name: str, result: Any, *values: Value) -> Value:
    builder, raws = values[0].builder, [value.raw for value in values]
    signature = ir.FunctionType(result, [raw.type for raw in raws])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return Value(builder, builder.call(function, raws))


def _builtin(name: str) -> Callable[..., Value]:
    def call(*operands: Operand) -> Value:
        first, *_ = values = alike(*operands)
        lane = f"{'f' if first.is_float else 'i'}{bits_in(first.type)}"
        suffix = lane if first.lanes == 1 else f"v{first.lanes}{lane}"
        return call_llvm(f"{name}.{suffix}", first.raw.type, *values)

    return call


sqrt, power, fma = map(_builtin, ("sqrt", "pow", "fmuladd"))
# Of integers.
minimum, maximum = map(_builtin, ("smin", "smax"))
unsigned_minimum, unsigned_maximum = map(_builtin, ("umin", "umax"))


def exp(x: Value) -> Value:
    """For x <= 0, to fp32's precision; zero where the result would be too small to count."""
    negligible, rounder = x < -69, 1.5 * 2**23 + 127
    x = where(negligible, 0, x)
    exponent = fma(x, math.log2(math.e), rounder)  # its low bits are the result's exponent field
    whole = exponent - rounder
    rest = fma(whole, 2.12194440e-4, fma(whole, -0.693359375, x))
    series = fma(rest, 1 / 720, 1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = fma(rest, series, coefficient)
    return where(negligible, 0, series * (exponent.view(I32) << 23).view(F32))
