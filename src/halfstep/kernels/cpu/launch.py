"""Run the spans of a table over fixed chunks, on as many threads as torch uses."""

import functools
import threading
from itertools import chain
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange

from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.intrinsics import call_span
from halfstep.kernels.cpu.spans import SIZE, SPAN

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

    return compiled(functools.partial(njit, _SIGNATURE), drive, parallel, parallel=parallel)


def as_table(rows: list[tuple[int, ...]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(rows), -1)


def launch(table: np.ndarray, scalars: tuple[float, ...] = (), heavy: bool = False) -> np.ndarray:
    """Returns, for each row, the sum of what its span returned.

    `heavy`: the rows are worth sharing among threads, whatever their sizes.
    """
    given = np.array(scalars, np.float64)
    threads = torch.get_num_threads()
    if threads == 1 or (not heavy and sum(table[:, SIZE].tolist()) < _LEAST_TO_SHARE):
        return _driver(False)(table, given)
    with _ONE_AT_A_TIME:
        users = numba.get_num_threads()
        try:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            return _driver(True)(table, given)
        finally:
            numba.set_num_threads(users)
            if torch.get_num_threads() != threads:  # Numba's start-up resets the shared OpenMP pool
                torch.set_num_threads(threads)
