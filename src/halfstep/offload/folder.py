"""The folder of `offload=`, and tensors whose memory is a file in it.

The files have no names, so runs and ranks can share a folder, other users cannot open them, and the
system removes them however the process ends. Their space is reserved before it is mapped, since a
full disk under a mapping would kill the process.
"""

import ctypes
import errno
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from halfstep.tensors import size_name
from halfstep.weights import paging
from halfstep.weights.paging import Span

_IN_RAM = {0x01021994: "tmpfs", 0x858458F6: "ramfs", 0x958458F6: "hugetlbfs"}
_NEVER_IN_PLACE = (0x9123683E, 0x2FC12FC1, 0xCA451A4E)  # btrfs, ZFS and bcachefs
_GROWTH = 64 << 20  # bytes at most that are reserved beyond a tensor, for those that follow
_PIECE = 8 << 20  # bytes that are written at once


class Folder:
    """Makes files, and words the errors."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._writes_in_place = True

    def check(self, needed: Callable[[], int]) -> None:
        """Make the folder if it is not there. Refuses one that cannot serve."""
        existing = next(each for each in (self.path, *self.path.parents) if os.path.exists(each))
        if (kind := paging.file_system(existing)) in _IN_RAM:
            raise ValueError(
                f"The offload folder {str(self.path)!r} is itself in RAM ({_IN_RAM[kind]}), so it "
                f"would save no memory. {_choose(needed())}"
            )
        self._writes_in_place = kind not in _NEVER_IN_PLACE
        try:
            self.new_file().close()
        except OSError as error:
            why = "it is a file" if os.path.isfile(self.path) else error.strerror
            message = f"The offload folder {str(self.path)!r} cannot be written ({why})."
            raise OSError(error.errno, f"{message} {_choose(needed())}") from None

    def _made(self) -> Path:
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # it looks empty, so it may be removed
        return self.path

    def new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._made(), buffering=0)

    def check_room(self, size: int) -> None:
        """Ask first, or the attempt would fill the disk for others."""
        if size > shutil.disk_usage(self._made()).free:
            raise self.full(size)

    def check_can_rewrite(self, size: int) -> None:
        """Some file systems put every write in new space, whatever has been reserved."""
        if not self._writes_in_place:
            self.check_room(size)

    def full(self, size: int) -> OSError:
        free = shutil.disk_usage(self._made()).free
        why = f"{size_name(free)} is free" if free < size else "a quota or a limit forbids that"
        return OSError(
            errno.ENOSPC,
            f"The offload folder {str(self.path)!r} has no room: the run needs "
            f"{size_name(size, round_up=True)} more there, and {why}. No weight was changed. Free "
            "some space, choose another folder, or raise memory=.",
        )

    def extend(self, file: IO[bytes], start: int, size: int) -> None:
        """Reserve `size` bytes at the end of a file, which is at `start`."""
        self.check_room(size)
        try:
            os.posix_fallocate(file.fileno(), start, size)
        except OSError as error:
            file.truncate(start)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise self.full(size) from None


def _choose(needed: int) -> str:
    return f"Choose a folder on a disk; the run needs up to {size_name(needed, round_up=True)}."


class Arena:
    """One file, from which tensors get their memory. A freed tensor's part is used again.

    Attributes:
        size: Of the file.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self.size = folder, 0
        self._file: IO[bytes] | None = None
        self._segments: list[_Segment] = []
        self._free: dict[int, list[tuple[_Segment, int]]] = defaultdict(list)

    @property
    def file(self) -> IO[bytes]:
        if self._file is None:
            self._file = self._folder.new_file()
            weakref.finalize(self, self._file.close)  # each mapping has a descriptor of its own
        return self._file

    @property
    def is_empty(self) -> bool:
        unused = sum(size * len(places) for size, places in self._free.items())
        return unused + sum(segment.left for segment in self._segments) == self.size

    def grow(self, size: int) -> None:
        size += -size % paging.HUGE_PAGE
        self._folder.extend(self.file, self.size, size)
        self._segments.append(_Segment(self.file, self.size, size))
        self.size += size

    def zeros(self, nbytes: int) -> Tensor:
        """Flat bytes. Space that has never been used reads as zeros, and costs no write."""
        data, offset, is_new = self._take(nbytes)
        blank = memoryview(bytes(0 if is_new else min(nbytes, _PIECE)))
        done = nbytes * is_new
        while done < nbytes:
            done += os.pwrite(self.file.fileno(), blank[: nbytes - done], offset + done)
        return data

    def copy_of(self, source: Span, behind: Callable[[Span], None]) -> Tensor:
        """Flat bytes. `behind` is called with each piece that has been read."""
        copy, offset, _ = self._take(size := source[1] - source[0])
        # Whole huge pages of the file, which the page cache then keeps in one piece.
        for start, end in paging.pieces((offset, offset + size), _PIECE):
            piece = source[0] + start - offset, source[0] + end - offset
            paging.write_to(self.file.fileno(), start, piece)
            behind(piece)
        return copy

    def make_private(self) -> None:
        """In a forked process, whose writes must not reach the file."""
        for each in self._segments:
            paging.map_over((each.start, each.end), self.file.fileno(), each.offset)

    def mapping_at(self, address: int) -> Span | None:
        for segment in self._segments:
            if segment.start <= address < segment.end:
                return segment.start, segment.end
        return None

    def _take(self, nbytes: int) -> tuple[Tensor, int, bool]:
        """The tensor, its place in the file, and whether that is new."""
        size = nbytes + -nbytes % mmap.PAGESIZE
        if is_new := not self._free[size]:
            if not any(each.left >= size for each in self._segments):
                self.grow(size + min(self.size // 4, _GROWTH))
            segment = next(each for each in self._segments if each.left >= size)
            place = segment.end - segment.start - segment.left
            segment.left -= size
        else:  # the first, so that tensors which are made in a row lie in a row
            segment, place = min(self._free[size], key=lambda each: (each[0].offset, each[1]))
            self._free[size].remove((segment, place))
        owner = (ctypes.c_char * nbytes).from_buffer(segment.memory, place)
        weakref.finalize(owner, self._free[size].append, (segment, place)).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8), segment.offset + place, is_new


class _Segment:
    """A mapped stretch of an arena's file. It lives as long as any tensor in it."""

    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        self.memory, self.offset = mmap.mmap(file.fileno(), size, offset=offset), offset
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.end, self.left = self.start + size, size
        paging.prefer_huge_pages((self.start, self.end))
