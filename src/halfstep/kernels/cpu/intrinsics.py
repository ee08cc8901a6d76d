"""What Numba lacks: raw addresses, stack memory, bit casts and calls through a pointer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A span works on elements [start, stop) of one row of a launch table: (row, start, stop, scalars).
SPAN_SIGNATURE = types.float64(types.int64, types.int64, types.int64, types.int64)


@intrinsic
def pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


def _emit_bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def as_float(typing_context: Any, bits: Any) -> Any:
    return types.float32(types.uint32), _emit_bitcast


@intrinsic
def as_bits(typing_context: Any, value: Any) -> Any:
    return types.uint32(types.float32), _emit_bitcast


@intrinsic
def shift_right(typing_context: Any, bits: Any, count: Any) -> Any:
    """In 32 bits. Numba's own shift takes 64, and LLVM narrows it only if the count is fixed."""
    return types.uint32(types.uint32, types.uint32), lambda _, builder, __, args: builder.lshr(
        *args
    )


@intrinsic(prefer_literal=True)
def on_stack(typing_context: Any, count: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(dtype.dtype)
        memory = cgutils.alloca_once(builder, kind, size=count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.dtype)(count, dtype), emit


@intrinsic
def call_span(typing_context: Any, span: Any, row: Any, start: Any, stop: Any, scalars: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.float64(types.int64, *SPAN_SIGNATURE.args), emit
