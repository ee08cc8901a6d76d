"""Run the spans of a table over fixed chunks, on as many threads as torch uses.

A span gets the address of its row, the elements [start, stop), and the address of the scalars.
"""

import functools
from itertools import chain
from typing import Any

import numpy as np
from numba import njit

from halfstep.kernels.cpu import threads
from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.threads import RESULT, blank_calls, make_calls

SPAN, SIZE = range(2)  # the first columns of a launch table

_CHUNK = 1 << 18  # fixed, so that sums do not depend on the thread count
_LEAST_TO_SHARE = 1 << 16  # below it, waking the threads costs more than they save
_SIGNATURE = "void(int64[:, ::1], float64[::1], float64[::1], int64, int64, int64)"


@functools.cache
def _driver(parallel: bool) -> Any:
    def drive(table: Any, scalars: Any, sums: Any, count: int, worker: int, openmp: int) -> None:
        chunks = 0
        for row in range(len(table)):
            chunks += (table[row, SIZE] + _CHUNK - 1) // _CHUNK
        calls, chunk = blank_calls(chunks), 0
        for row in range(len(table)):
            for start in range(0, table[row, SIZE], _CHUNK):
                calls[chunk, 0] = table[row, SPAN]
                calls[chunk, 1] = np.int64(table.ctypes.data) + row * table.strides[0]
                calls[chunk, 2], calls[chunk, 3] = start, min(start + _CHUNK, table[row, SIZE])
                calls[chunk, 4] = scalars.ctypes.data
                chunk += 1
        make_calls(calls, count, worker, openmp)
        results, chunk = calls.view(np.float64), 0
        for row in range(len(table)):
            for _ in range(0, table[row, SIZE], _CHUNK):
                sums[row] += results[chunk, RESULT]
                chunk += 1

    compiler = functools.partial(njit, _SIGNATURE, nogil=True)
    return compiled(compiler, drive, parallel, parallel=parallel)


def as_table(rows: list[tuple[int, ...]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(rows), -1)


def launch(table: np.ndarray, scalars: tuple[float, ...] = ()) -> np.ndarray:
    """Returns, for each row, the sum of what its span returned."""
    sums, shared = np.zeros(len(table)), sum(table[:, SIZE].tolist()) >= _LEAST_TO_SHARE
    threads.run(_driver, table, np.array(scalars, np.float64), sums, shared=shared)
    return sums
