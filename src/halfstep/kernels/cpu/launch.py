"""The entry points of the back end: the norm, the update and the checksum.

The first two run over a table of tensors, each split into fixed chunks. The span that serves a
chunk gets the address of its row, the elements [start, stop), and the address of the numbers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy import uint8, uint64
from torch import Tensor

from halfstep.kernels import bounds, reference
from halfstep.kernels.cpu import threads, update_loops
from halfstep.kernels.cpu.compiler import compiled, span_of
from halfstep.kernels.cpu.threads import RESULT, blank_calls, call_span, make_calls, pointer
from halfstep.kernels.formats import KINDS
from halfstep.kernels.layout import Slot, addresses, sum_table
from halfstep.kernels.rules import Rule, trace

_SPAN, _SIZE = range(2)  # the first columns of a launch table

_CHUNK = 1 << 18  # fixed, so that sums do not depend on the thread count
_LEAST_TO_SHARE = 1 << 16  # below it, waking the threads costs more than they save
_SIGNATURE = "void(int64[:, ::1], float64[::1], float64[::1], int64, int64, int64, int64)"


@functools.cache
def _driver(parallel: bool) -> Any:
    def drive(
        table: Any, scalars: Any, sums: Any, before: int, count: int, worker: int, openmp: int
    ) -> None:
        chunks = 0
        for row in range(len(table)):
            if before:
                call_span(before, np.int64(table.ctypes.data) + row * table.strides[0], 0, 1, 0)
            chunks += (table[row, _SIZE] + _CHUNK - 1) // _CHUNK
        calls, chunk = blank_calls(chunks), 0
        for row in range(len(table)):
            for start in range(0, table[row, _SIZE], _CHUNK):
                calls[chunk, 0] = table[row, _SPAN]
                calls[chunk, 1] = np.int64(table.ctypes.data) + row * table.strides[0]
                calls[chunk, 2], calls[chunk, 3] = start, min(start + _CHUNK, table[row, _SIZE])
                calls[chunk, 4] = scalars.ctypes.data
                chunk += 1
        make_calls(calls, count, worker, openmp)
        results, chunk = calls.view(np.float64), 0
        for row in range(len(table)):
            for _ in range(0, table[row, _SIZE], _CHUNK):
                sums[row] += results[chunk, RESULT]
                chunk += 1

    return compiled(njit, _SIGNATURE, drive, parallel, nogil=True, parallel=parallel)


def _launch(table: np.ndarray, scalars: tuple[float, ...] = (), before: int = 0) -> np.ndarray:
    """Returns the sum of what each row's span returned. The span `before` first gets each row."""
    sums, shared = np.zeros(len(table)), sum(table[:, _SIZE].tolist()) >= _LEAST_TO_SHARE
    threads.run(_driver, table, np.array(scalars, np.float64), sums, before, shared=shared)
    return sums


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    packed, rows = sum_table(tensors)
    table, kinds = np.array(rows, order="C"), rows[:, 0]
    found = set(kinds.tolist())
    for kind in found:
        if kind < 0:
            table[kinds < 0] = 0
        else:
            table[kinds == kind, _SPAN] = span_of(update_loops.sum_squares, kind).address
    sums = torch.from_numpy(_launch(table))
    if -1 in found:
        others = np.flatnonzero(kinds < 0).tolist()
        sums[others] = reference.sum_squares([packed[index] for index in others])
    return sums


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    if not (slots and applied.item()):
        return
    formula, numbers = trace(rule)
    dense, (rows, dtypes), scattered = addresses(slots)
    if dense:
        body = update_loops.exact if dense[0].seed is None else update_loops.compact
        table = np.empty((len(dense), 1 + rows.shape[1]), np.int64)
        table[:, 1:] = rows
        for key, places in dtypes.items():
            table[places, _SPAN] = span_of(body, formula, *map(KINDS.get, key)).address
        advance = 0 if dense[0].step is None else span_of(update_loops.advance_step).address
        _launch(table, (multiplier.item(), *numbers), advance)
        # Lets autograd notice a graph that still needs the old weights.
        torch.autograd.graph.increment_version([slot.weight for slot in dense])
    reference.update(rule, scattered, multiplier, applied)


@functools.cache
def _checksum_kernel() -> Any:
    def checksum(address: int, size: int) -> Any:
        words, octets = pointer(address, uint64), pointer(address, uint8)
        total = place = uint64(0)
        for i in range(size // 8):
            # Mixed with its place, so that moved words and changes that cancel show too.
            place += uint64(0x9E3779B97F4A7C15)
            mixed = words[i] + place
            mixed = (mixed ^ (mixed >> uint64(32))) * uint64(0xBF58476D1CE4E5B9)
            total += mixed ^ (mixed >> uint64(29))
        for i in range(size - size % 8, size):
            total = total * uint64(257) + uint64(octets[i])
        return total

    return compiled(njit, "uint64(int64, int64)", checksum)


def checksum(storage: Any) -> int:
    """At the speed of memory. `zlib.crc32` is ten times too slow to run in every step."""
    return _checksum_kernel()(*bounds.extent(storage))
