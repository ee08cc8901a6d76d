"""Linux's calls for the pages of mapped files. A span is two addresses, the second past its end."""

import ctypes
import errno
import functools
import mmap
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

Span = tuple[int, int]

HUGE_PAGE = 2 << 20  # one fault may map this much of a file
_POPULATE_READ, _MAP_FIXED = 22, 0x10
_PAGE_TABLE = "/proc/self/pagemap"
_OF_A_FILE, _IN_USE = np.uint64(1 << 61), np.uint64(3 << 62)  # in use: present, or swapped out


@functools.cache
def _libc() -> Any:
    libc, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, ctypes.c_int
    libc.madvise.argtypes = size, size, number
    libc.mmap.argtypes, libc.mmap.restype = (size, size, number, number, number, size), size
    return libc


def span_of(tensor: Tensor) -> Span:
    """From its first byte in memory to its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def widened(span: Span, unit: int = mmap.PAGESIZE) -> Span:
    return span[0] - span[0] % unit, span[1] + -span[1] % unit


def narrowed(span: Span) -> Span:
    """The pages that hold nothing else."""
    start = span[0] + -span[0] % mmap.PAGESIZE
    return start, max(start, span[1] - span[1] % mmap.PAGESIZE)


def around(span: Span, within: Span) -> Span:
    """All that reading it may have mapped."""
    start, end = widened(span, HUGE_PAGE)
    return max(start, within[0]), min(end, within[1])


def joined(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1] + gap:
            found[-1] = found[-1][0], max(found[-1][1], end)
        else:
            found.append((start, end))
    return found


def pieces(span: Span, size: int) -> list[Span]:
    """Cut at the multiples of `size`."""
    start, end = span
    cuts = range(start - start % size, end, size)
    return [(max(cut, start), min(cut + size, end)) for cut in cuts]


def _advise(span: Span, advice: int) -> bool:
    return not _libc().madvise(span[0], span[1] - span[0], advice)


def prefer_huge_pages(span: Span) -> None:
    """Reads are then large, and a write takes a fraction of the faults."""
    _advise(span, mmap.MADV_HUGEPAGE)


def populate(span: Span) -> None:
    """Read the pages and map them. It waits for the disk without the GIL."""
    done = _advise(widened(span), _POPULATE_READ)
    if not done and ctypes.get_errno() == errno.EINVAL:  # before Linux 5.14
        _advise(widened(span), mmap.MADV_WILLNEED)


def unmap(span: Span) -> None:
    """A shared mapping keeps its values in the file. A private one loses its edits."""
    _advise(span, mmap.MADV_DONTNEED)


def can_tell_edits() -> bool:
    return os.access(_PAGE_TABLE, os.R_OK)


def _flags(span: Span) -> np.ndarray:
    first, last = (address // mmap.PAGESIZE * 8 for address in span)
    with open(_PAGE_TABLE, "rb", buffering=0) as table:
        return np.frombuffer(os.pread(table.fileno(), last - first, first), np.uint64)


def has_edits(span: Span) -> bool:
    """In a private mapping, a page that has been written is no longer the file's."""
    flags = _flags(span)
    return bool((((flags & _IN_USE) != 0) & ((flags & _OF_A_FILE) == 0)).any())


def unmap_unedited(span: Span) -> None:
    """For a private mapping. `MADV_PAGEOUT` would pass over the pages that other ranks map."""
    edges = np.diff((_flags(span) & _OF_A_FILE) != 0, prepend=False, append=False).nonzero()[0]
    for first, last in (span[0] + edges.reshape(-1, 2) * mmap.PAGESIZE).tolist():
        unmap((first, last))


def map_over(span: Span, file: int, offset: int) -> None:
    """Replace what is mapped there by a private mapping of the file, at one stroke."""
    rights, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc().mmap(span[0], span[1] - span[0], rights, kind, file, offset) != span[0]:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def write_to(file: int, offset: int, span: Span) -> None:
    """Unlike a copy into a mapping, this reads nothing from the disk, and fails with an error."""
    data = memoryview((ctypes.c_char * (span[1] - span[0])).from_address(span[0]))
    while len(data):
        done = os.pwrite(file, data, offset)
        offset, data = offset + done, data[done:]


def file_system(path: os.PathLike[str]) -> int:
    """Its magic number, which is the first field that `statfs` fills."""
    facts = (ctypes.c_long * 32)()
    return 0 if _libc().statfs(os.fsencode(path), facts) else facts[0] & 0xFFFFFFFF
