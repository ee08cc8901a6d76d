"""What Numba lacks: raw addresses, and calls through a pointer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# A span is a kernel's share for one thread. `launch` and `team` say what its four integers mean.
SPAN_SIGNATURE = types.float64(types.int64, types.int64, types.int64, types.int64)


@intrinsic
def pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def call_span(typing_context: Any, span: Any, row: Any, start: Any, stop: Any, scalars: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.float64(types.int64, *SPAN_SIGNATURE.args), emit
