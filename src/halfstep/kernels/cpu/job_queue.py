"""A job queue for the matrix and attention kernels.

Each thread has a scratch buffer of its own, and takes job numbers from an atomic counter.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.emitting import Array, repeat
from halfstep.kernels.cpu.intrinsics import emit_take_number, pointer
from halfstep.kernels.cpu.threads import blank_calls, make_calls, run
from halfstep.kernels.cpu.values import F32, I64, Operand, Value

_SIGNATURE = "void(int64[::1], int64[::1], int64, int64, int64)"
_SPAN, _JOBS, _SCRATCH, _THREADS, _ARGUMENTS = range(5)  # of a plan's numbers
_LINE = 64  # bytes of a cache line


@functools.cache
def _driver(parallel: bool) -> Any:
    def lead(plan: Any, addresses: Any, count: int, worker: int, openmp: int) -> None:
        share = (4 * plan[_SCRATCH] + _LINE - 1) // _LINE * _LINE
        memory = np.empty(2 * _LINE + plan[_THREADS] * share, np.uint8)
        taken = (np.int64(memory.ctypes.data) + _LINE - 1) // _LINE * _LINE
        pointer(taken, np.int64)[0] = 0  # the count of jobs taken, which has a line to itself
        calls = blank_calls(plan[_THREADS])
        for member in range(plan[_THREADS]):
            calls[member, 0], calls[member, 1] = plan[_SPAN], plan.ctypes.data
            calls[member, 2] = addresses.ctypes.data
            calls[member, 3], calls[member, 4] = taken + _LINE + member * share, taken
        make_calls(calls, count, worker, openmp)
        memory[0] = 0  # a use, or it would be freed early

    compiler = functools.partial(njit, _SIGNATURE, nogil=True)
    return compiled(compiler, lead, parallel, parallel=parallel)


class Plan:
    """All of a launch that shapes and strides decide, so that it can be kept for the next.

    `scratch` counts the fp32 elements that each thread needs.
    """

    def __init__(
        self, span: Any, arguments: Sequence[int], jobs: int, scratch: int, threads: int
    ) -> None:
        self._threads = min(threads, jobs)
        self._numbers = np.array([span.address, jobs, scratch, self._threads, *arguments], np.int64)

    def run(self, *tensors: Tensor | None) -> None:
        addresses = np.array([0 if t is None else _address(t) for t in tensors], np.int64)
        run(_driver, self._numbers, addresses, shared=self._threads > 1)


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * tensor.itemsize:
        raise RuntimeError(
            f"The storage of a tensor of shape {list(tensor.shape)} has been freed, as sharding "
            "and offloading do. Bring it back before the layer's forward and backward."
        )
    return address


class Member:
    """A thread's side of a plan, made from what its span is given."""

    def __init__(self, plan: Value, addresses: Value, scratch: Value, taken: Value) -> None:
        self.arguments, self.addresses = Array(plan, I64) + _ARGUMENTS, Array(addresses, I64)
        self._jobs, self._taken = Array(plan, I64)[_JOBS], taken
        self._free = Array(scratch, F32)

    def scratch(self, count: Operand) -> Array:
        """The next so many elements of this thread's memory. They hold anything."""
        taken, self._free = self._free, self._free + count
        return taken

    def jobs(self) -> Iterator[Value]:
        builder, counter = self._taken.builder, self._taken.raw
        return repeat(self._jobs, lambda: Value(builder, emit_take_number(builder, counter)))
