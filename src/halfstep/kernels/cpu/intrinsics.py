"""What Numba lacks: raw addresses, a shared counter, and calls through a pointer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# A span is a kernel's share for one thread. `launch` and `job_queue` say what it is given.
SPAN_SIGNATURE = types.float64(types.int64, types.int64, types.int64, types.int64)
_I32, _I64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


def emit_take_number(builder: Any, address: Any) -> Any:
    """Adds 1 to a counter that threads share, and returns what it was."""
    counter = builder.inttoptr(address, _I64.as_pointer())
    return builder.atomic_rmw("add", counter, _I64(1), "monotonic")


@intrinsic
def take_number(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_take_number(builder, args[0])

    return types.int64(types.int64), emit


def _call(builder: Any, address: Any, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@intrinsic
def call_span(typing_context: Any, span: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, args[0], ir.DoubleType(), *args[1:])

    return types.float64(types.int64, *SPAN_SIGNATURE.args), emit


@intrinsic
def call_worker(typing_context: Any, worker: Any, data: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call(builder, args[0], ir.VoidType(), args[1])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def call_parallel(typing_context: Any, entry: Any, worker: Any, data: Any, threads: Any) -> Any:
    """`GOMP_parallel(worker, data, threads, flags=0)`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call(builder, args[0], ir.VoidType(), *args[1:3], builder.trunc(args[3], _I32), _I32(0))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit
