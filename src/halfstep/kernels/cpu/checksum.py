"""A checksum at the speed of memory. `zlib.crc32` is ten times too slow to run in every step."""

import functools
from typing import Any

from numba import njit
from numpy import uint8, uint64

from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.intrinsics import pointer


@functools.cache
def _kernel() -> Any:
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

    return compiled(functools.partial(njit, "uint64(int64, int64)"), checksum)


def checksum(storage: Any) -> int:
    return _kernel()(storage.data_ptr(), storage.nbytes())
