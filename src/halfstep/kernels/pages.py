"""Ask Linux for huge pages under a large tensor that has yet to be written.

The C library maps such a tensor afresh each time, and the faults of small pages then take several
times as long as writing it. NumPy does the same for its arrays.
"""

import ctypes
import mmap
import sys

from torch import Tensor

from halfstep import internals

LEAST = 32 << 20  # bytes; glibc serves less from its heap, where the advice would stay for good
_HUGE_PAGE = 2 << 20


def in_huge_pages(blank: Tensor) -> Tensor:
    """Returns the tensor, which must be dense. A kernel without huge pages ignores the advice."""
    if blank.nbytes >= LEAST and sys.platform == "linux" and internals.has_own_memory(blank):
        skip = -blank.data_ptr() % _HUGE_PAGE
        start, size = blank.data_ptr() + skip, (blank.nbytes - skip) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return blank
