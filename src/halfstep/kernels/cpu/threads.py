"""The thread pool of the kernels, and a job queue on it for the matrix and attention kernels.

Where torch has an OpenMP pool that we can reach, we use its very threads. Those spin for a while
after each of torch's operations, so a second pool would have to compete with them for the cores.
The intrinsics add what Numba lacks: raw addresses, a shared counter, and calls through a pointer.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, njit, prange, types
from numba.extending import intrinsic
from torch import Tensor

from halfstep import internals
from halfstep.kernels.cpu.compiler import SPAN_SIGNATURE, compiled
from halfstep.kernels.cpu.loops import Array, repeat
from halfstep.kernels.cpu.values import F32, F64, I32, I64, Operand, Value

# A call is a row of a span's address, its four arguments, and the bits of the fp64 that it returns.
RESULT, _WIDTH = 5, 6
_ONE_AT_A_TIME = threading.Lock()  # Numba's fallback thread pool aborts on concurrent launches
_SIGNATURE = "void(int64[::1], int64[::1], int64, int64, int64)"
_SPAN, _JOBS, _SCRATCH, _THREADS, _ROUNDS, _ARGUMENTS = range(6)  # of a plan's numbers
_LINE = 64  # bytes of a cache line


@intrinsic
def pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


def _emit_take_number(builder: Any, address: Any) -> Any:
    """Adds 1 to a counter that threads share, and returns what it was."""
    counter = builder.inttoptr(address, I64.as_pointer())
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@intrinsic
def _take_number(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_take_number(builder, args[0])

    return types.int64(types.int64), emit


def _call(builder: Any, address: Any, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@intrinsic
def call_span(typing_context: Any, span: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, args[0], F64, *args[1:])

    return types.float64(types.int64, *SPAN_SIGNATURE.args), emit


@intrinsic
def _call_worker(typing_context: Any, worker: Any, data: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call(builder, args[0], ir.VoidType(), args[1])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def _call_parallel(typing_context: Any, entry: Any, worker: Any, data: Any, threads: Any) -> Any:
    """`GOMP_parallel(worker, data, threads, flags=0)`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call(builder, args[0], ir.VoidType(), *args[1:3], builder.trunc(args[3], I32), I32(0))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@njit(inline="always")
def blank_calls(count: int) -> Any:
    """With a last row more, for `make_calls` itself."""
    return np.empty((count + 1, _WIDTH), np.int64)


@njit(inline="always")
def make_calls(calls: Any, threads: int, worker: int, openmp: int) -> None:
    """For the drivers of `run`, which hand on their last three arguments."""
    count = len(calls) - 1
    calls[count, 0], calls[count, 1] = 0, count  # how many are taken, and how many there are
    counter = np.int64(calls.ctypes.data) + 8 * _WIDTH * count
    if openmp:
        _call_parallel(openmp, worker, counter, threads)
    else:
        for _ in prange(threads):
            _call_worker(worker, counter)
    calls[count, 0] = 0  # a use, or it could be freed early


@functools.cache
def _worker() -> Any:
    def work(counter: int) -> None:
        count, index = pointer(counter, np.int64)[1], _take_number(counter)
        while index < count:
            address = counter - 8 * _WIDTH * (count - index)
            call = pointer(address, np.int64)
            result = call_span(call[0], call[1], call[2], call[3], call[4])
            pointer(address, np.float64)[RESULT] = result
            index = _take_number(counter)

    return compiled(cfunc, "void(int64)", work)


@functools.cache
def _openmp() -> int:
    entry = internals.openmp_entry()
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


def run(driver: Callable[[bool], Any], *args: Any, shared: bool) -> Any:
    """`driver(parallel)` compiles a function of `args` and the last three of `make_calls`."""
    threads, worker = torch.get_num_threads() if shared else 1, _worker().address
    if threads == 1:
        return driver(False)(*args, 1, worker, 0)
    if _openmp():  # always the whole pool: GNU's ends the threads that a smaller team leaves out
        return driver(False)(*args, threads, worker, _openmp())
    with _ONE_AT_A_TIME:
        users = numba.get_num_threads()
        try:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            return driver(True)(*args, threads, worker, 0)
        finally:
            numba.set_num_threads(users)
            if torch.get_num_threads() != threads:  # Numba's start-up resets a shared OpenMP pool
                torch.set_num_threads(threads)


@functools.cache
def _driver(parallel: bool) -> Any:
    def lead(plan: Any, addresses: Any, count: int, worker: int, openmp: int) -> None:
        share = (4 * plan[_SCRATCH] + _LINE - 1) // _LINE * _LINE
        memory = np.empty(2 * _LINE + plan[_THREADS] * share, np.uint8)
        taken = (np.int64(memory.ctypes.data) + _LINE - 1) // _LINE * _LINE
        counts = pointer(taken, np.int64)  # of jobs taken and of rounds, on a line of their own
        calls = blank_calls(plan[_THREADS])
        for member in range(plan[_THREADS]):
            calls[member, 0], calls[member, 1] = plan[_SPAN], plan.ctypes.data
            calls[member, 2] = addresses.ctypes.data
            calls[member, 3], calls[member, 4] = taken + _LINE + member * share, taken
        for number in range(plan[_ROUNDS]):
            counts[0], counts[1] = 0, number
            make_calls(calls, count, worker, openmp)
        memory[0] = 0  # a use, or it would be freed early

    return compiled(njit, _SIGNATURE, lead, parallel, nogil=True, parallel=parallel)


class Plan:
    """All of a launch that shapes and strides decide, so that it can be kept for the next.

    Each thread takes job numbers from an atomic counter, and has `scratch` fp32 elements to itself.
    All jobs run once in each of the `rounds`, and a round ends before the next begins.
    """

    def __init__(
        self, span: Any, arguments: Sequence[int], jobs: int, scratch: int, threads: int,
        rounds: int = 1,
    ) -> None:  # fmt: skip
        self._threads = min(threads, jobs)
        numbers = [span.address, jobs, scratch, self._threads, rounds, *arguments]
        self._numbers = np.array(numbers, np.int64)

    def run(self, *tensors: Tensor | None) -> None:
        """Launch on these tensors, whose addresses the span gets in this order."""
        addresses = np.array([0 if t is None else _address(t) for t in tensors], np.int64)
        run(_driver, self._numbers, addresses, shared=self._threads > 1)


def _address(tensor: Tensor) -> int:
    if not tensor.is_cpu:
        raise RuntimeError(
            f"A layer on the CPU has an operand of shape {list(tensor.shape)} on {tensor.device}. "
            "Bring it back before the layer's forward and backward."
        )
    return tensor.data_ptr()


class Worker:
    """One thread's view of a `Plan`: its arguments, its scratch memory and its jobs."""

    def __init__(self, plan: Value, addresses: Value, scratch: Value, taken: Value) -> None:
        self.arguments, self.addresses = Array(plan, I64) + _ARGUMENTS, Array(addresses, I64)
        self._jobs, self._taken = Array(plan, I64)[_JOBS], taken
        self.round, self._free = Array(taken, I64)[1], Array(scratch, F32)

    def scratch(self, count: Operand) -> Array:
        """The next so many elements of this thread's memory. They hold anything."""
        taken, self._free = self._free, self._free + count
        return taken

    def jobs(self) -> Iterator[Value]:
        """A loop over the jobs that this thread takes."""
        builder, counter = self._taken.builder, self._taken.raw
        return repeat(self._jobs, lambda: Value(builder, _emit_take_number(builder, counter)))
