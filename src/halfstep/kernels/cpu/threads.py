"""Share a list of calls among as many threads as torch uses.

Where torch has an OpenMP pool that we can reach, they are its very threads. Those spin for a while
after each of torch's operations, so a second pool would have to compete with them for the cores.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import cfunc, njit, prange

from halfstep import internals
from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.intrinsics import (
    call_parallel,
    call_span,
    call_worker,
    pointer,
    take_number,
)

# A call is a row of a span's address, its four arguments, and the bits of the fp64 that it returns.
RESULT, WIDTH = 5, 6
_ONE_AT_A_TIME = threading.Lock()  # Numba's fallback thread pool aborts on concurrent launches


@njit(inline="always")
def blank_calls(count: int) -> Any:
    """With a last row more, for `make_calls` itself."""
    return np.empty((count + 1, WIDTH), np.int64)


@njit(inline="always")
def make_calls(calls: Any, threads: int, worker: int, openmp: int) -> None:
    """For the drivers of `run`, which hand on their last three arguments."""
    count = len(calls) - 1
    calls[count, 0], calls[count, 1] = 0, count  # how many are taken, and how many there are
    books = np.int64(calls.ctypes.data) + 8 * WIDTH * count
    if openmp:
        call_parallel(openmp, worker, books, threads)
    else:
        for _ in prange(threads):
            call_worker(worker, books)
    calls[count, 0] = 0  # a use, or it could be freed early


@functools.cache
def _worker() -> Any:
    def work(books: int) -> None:
        count, index = pointer(books, np.int64)[1], take_number(books)
        while index < count:
            address = books - 8 * WIDTH * (count - index)
            call = pointer(address, np.int64)
            result = call_span(call[0], call[1], call[2], call[3], call[4])
            pointer(address, np.float64)[RESULT] = result
            index = take_number(books)

    return compiled(functools.partial(cfunc, "void(int64)"), work)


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
