"""Tiles: the pieces of a matrix product that fit in vector registers."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from halfstep.kernels.cpu.loops import FEATURES, LANES, Array, Variable, sweep
from halfstep.kernels.cpu.values import (
    F32,
    I8,
    I32,
    Operand,
    Value,
    bits_in,
    call_llvm,
    constant,
    fma,
    where,
)

ROWS, COLUMNS = 3 * LANES // 4, 2 * LANES  # of a tile, whose sums fill most of the registers
SQUARE = 8  # the side of what is transposed at once


def sums_of(
    a: Callable[[Value], Iterator[Value]], b: Array, b_row: Operand, rows: int, depth: Value,
    multiply_add: Callable[[Value, Value, Value], Value] = fma,
) -> dict[tuple[int, int], Variable]:  # fmt: skip
    """The sum over k of `a(k)[i] * b[k, j]` in fp32, by i and the first j of a vector."""
    zero = constant(depth.builder, F32, 0).spread(LANES)
    sums = {(row, lane): Variable(zero) for row in range(rows) for lane in (0, LANES)}
    for first, count in sweep(0, depth, 4):
        for k in (first + step for step in range(count)):
            right = {lane: b[k * b_row + lane, LANES] for lane in (0, LANES)}
            for row, left in enumerate(a(k)):
                for lane in right:
                    total = sums[row, lane]
                    total.value = _in_its_turn(multiply_add(left, right[lane], total.value))
    return sums


def _in_its_turn(vector: Value) -> Value:
    """With AVX-512, LLVM would load the operands of several terms first, and spill them."""
    if "+avx512f" not in FEATURES:
        return vector
    kind = ir.FunctionType(vector.raw.type, [vector.raw.type])
    return Value(vector.builder, vector.builder.asm(kind, "", "=v,0", [vector.raw], True))


def multiply(
    c: Array, c_row: Operand, a: Array, a_strides: tuple[Operand, Operand],
    b: Array, b_row: Operand, *, rows: int, depth: Value, add: Value | bool,
    multiply_add: Callable[[Value, Value, Value], Value] = fma,
) -> None:  # fmt: skip
    """`c (+)= a @ b` in fp32, for `rows` rows and `COLUMNS` columns. Strides are in elements."""

    def column(k: Value) -> Iterator[Value]:
        return (a[k * a_strides[1] + row * a_strides[0]] for row in range(rows))

    for (row, lane), total in sums_of(column, b, b_row, rows, depth, multiply_add).items():
        place, result = row * c_row + lane, total.value
        if add is not False:
            added = result + c[place, LANES]
            result = added if add is True else where(add, added, result)
        c[place] = result


def prefetch(c: Array, c_row: Value, rows: int) -> None:
    """Start to bring a tile into the second-level cache."""
    for row in range(rows):
        for lane in range(0, COLUMNS, 512 // bits_in(c.type)):
            prefetch_line(c + (row * c_row + lane))


def prefetch_line(start: Array) -> None:
    """The same for one cache line. No address can fault."""
    builder = start.address.builder
    options = [constant(builder, I32, each) for each in (0, 2, 1)]  # a read, that level, data
    place = builder.inttoptr(start.address.raw, I8.as_pointer())
    call_llvm("prefetch.p0", ir.VoidType(), Value(builder, place), *options)


def transposed(rows: list[Value]) -> list[Value]:
    """Of `SQUARE` vectors with as many lanes, by the shuffles that are cheap on x86."""
    rows = list(rows)
    for apart, order in (
        (1, (0, 8, 1, 9, 4, 12, 5, 13)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11)),
    ):
        upper = [lane + max(apart, 2) for lane in order]
        for i in (i for i in range(SQUARE) if not i & apart):
            first, second = rows[i], rows[i + apart]
            rows[i], rows[i + apart] = first.pick(order, second), first.pick(upper, second)
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]
