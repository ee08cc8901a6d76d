"""Small fp32 matrix products, with the tile held in vector registers.

LLVM will not find this shape by itself, and a BLAS call cannot be fused with a softmax.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
# Two vectors across, and as many rows as leave registers for the operands.
_LANES, _ROWS = (16, 8) if "+avx512f" in _FEATURES else (8, 4)
_COLUMNS = 2 * _LANES
ROW_MULTIPLE, COLUMN_MULTIPLE = 8, 32


@intrinsic
def _tile(
    typing_context: Any, c: Any, c_row: Any, a: Any, a_row: Any, a_column: Any,
    b: Any, b_row: Any, depth: Any, add: Any,
) -> Any:  # fmt: skip
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        c, c_row, a, a_row, a_column, b, b_row, depth, add = args
        scalar, number = ir.FloatType(), ir.IntType(64)
        vector, lanes = ir.VectorType(scalar, _LANES), ir.VectorType(ir.IntType(32), _LANES)
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{_LANES}f32"
        )

        def place(base: Any, offset: Any, kind: Any) -> Any:
            element = builder.gep(builder.inttoptr(base, scalar.as_pointer()), [offset])
            return builder.bitcast(element, kind.as_pointer())

        def vector_at(base: Any, row: Any, pitch: Any, half: int) -> Any:
            return place(base, builder.add(builder.mul(row, pitch), number(half * _LANES)), vector)

        cells = [(row, half) for row in range(_ROWS) for half in range(2)]
        sums = {cell: cgutils.alloca_once_value(builder, vector(None)) for cell in cells}
        with cgutils.for_range(builder, depth) as loop:
            right = [builder.load(vector_at(b, loop.index, b_row, h), align=4) for h in range(2)]
            column = builder.mul(loop.index, a_column)
            for row in range(_ROWS):
                offset = builder.add(column, builder.mul(number(row), a_row))
                left = builder.load(place(a, offset, scalar))
                left = builder.insert_element(vector(None), left, ir.IntType(32)(0))
                left = builder.shuffle_vector(left, left, lanes(None))
                for half in range(2):
                    total = builder.load(sums[row, half])
                    builder.store(builder.call(fma, [left, right[half], total]), sums[row, half])
        for row, half in cells:
            target, total = vector_at(c, number(row), c_row, half), builder.load(sums[row, half])
            added = builder.fadd(total, builder.load(target, align=4))
            builder.store(builder.select(add, added, total), target, align=4)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 8, types.boolean), emit


@njit(error_model="numpy")
def product(
    c: int, a: int, a_row: int, a_column: int, b: int, b_row: int,
    rows: int, columns: int, depth: int, add: bool,
) -> None:  # fmt: skip
    """`c (+)= a @ b`, by address, with strides in elements. The rows of `c` are `columns` long.

    `rows` is rounded up to `ROW_MULTIPLE`, and `columns` must be a multiple of `COLUMN_MULTIPLE`.
    """
    for column in range(0, columns, _COLUMNS):
        for row in range(0, rows, _ROWS):
            corner, left = c + 4 * (row * columns + column), a + 4 * row * a_row
            _tile(corner, columns, left, a_row, a_column, b + 4 * column, b_row, depth, add)
