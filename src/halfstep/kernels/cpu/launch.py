"""Run the spans of a table over fixed chunks, on as many threads as torch uses.

A span gets the address of its row, the elements [start, stop), and the address of the scalars.
"""

import functools
import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange

from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.intrinsics import call_span

SPAN, SIZE = range(2)  # the first columns of a launch table

_CHUNK = 1 << 15  # fixed, so that sums do not depend on the thread count
_LEAST_TO_SHARE = 8 * _CHUNK  # below it, waking the threads costs more than they save
_SIGNATURE = "float64[::1](int64[:, ::1], float64[::1])"
_ONE_AT_A_TIME = threading.Lock()  # Numba's fallback thread pool aborts on concurrent launches


@functools.cache
def _driver(parallel: bool) -> Any:
    def drive(table: Any, scalars: Any) -> Any:
        rows = table.shape[0]
        chunks = 0
        for row in range(rows):
            chunks += (table[row, SIZE] + _CHUNK - 1) // _CHUNK
        work = np.empty((chunks, 2), np.int64)
        chunk = 0
        for row in range(rows):
            for start in range(0, table[row, SIZE], _CHUNK):
                work[chunk, 0], work[chunk, 1] = row, start
                chunk += 1
        partial = np.empty(chunks)
        base, pitch, given = np.int64(table.ctypes.data), table.strides[0], scalars.ctypes.data
        for job in prange(chunks):
            at, begin = work[job, 0], work[job, 1]
            end = min(begin + _CHUNK, table[at, SIZE])
            partial[job] = call_span(table[at, SPAN], base + at * pitch, begin, end, given)
        sums = np.empty(rows)
        for row in range(rows):
            sums[row] = 0.0
        for chunk in range(chunks):
            sums[work[chunk, 0]] += partial[chunk]
        return sums

    compiler = functools.partial(njit, _SIGNATURE, nogil=True)
    return compiled(compiler, drive, parallel, parallel=parallel)


def as_table(rows: list[tuple[int, ...]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(rows), -1)


def launch(table: np.ndarray, scalars: tuple[float, ...] = ()) -> np.ndarray:
    """Returns, for each row, the sum of what its span returned."""
    given = np.array(scalars, np.float64)
    if torch.get_num_threads() == 1 or sum(table[:, SIZE].tolist()) < _LEAST_TO_SHARE:
        return _driver(False)(table, given)
    return on_torchs_threads(_driver, table, given)


def on_torchs_threads(driver: Callable[[bool], Any], *args: Any) -> Any:
    """Call the parallel form of a driver, and leave both libraries' thread counts as they were."""
    threads = torch.get_num_threads()
    with _ONE_AT_A_TIME:
        users, ours = numba.get_num_threads(), min(threads, numba.config.NUMBA_NUM_THREADS)
        try:
            if ours != users:
                numba.set_num_threads(ours)
            return driver(True)(*args)
        finally:
            if ours != users:
                numba.set_num_threads(users)
            if torch.get_num_threads() != threads:  # Numba's start-up resets the shared OpenMP pool
                torch.set_num_threads(threads)
