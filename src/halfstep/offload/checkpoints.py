"""Leave frozen weights in the files that they were loaded from, and survive a change of those.

The mapping is private, so an edit never reaches a file. A file that is renamed over or removed
stays as it was for us. But one that is written in place would change the weights, and one that is
cut short would kill the process. So we hold a lease on each: the system then makes a writer wait
until we have copied the weights to the folder, and mapped the copy at the same addresses.
"""

import bisect
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.offload.folder import Folder
from halfstep.weights import paging
from halfstep.weights.paging import Span

if sys.platform == "linux":
    import fcntl

_POLL = 0.05  # seconds
_PIECE = 4 << 20  # bytes
_ARCHIVE = b"PK\x03\x04"  # how the files of `torch.save` begin


class Mapping(NamedTuple):
    """The addresses at which a file is mapped privately."""

    start: int
    end: int
    inode: int
    path: str


class _Lease:
    """On one file. Making one raises OSError unless it is ours and nobody is writing it."""

    def __init__(self, mapping: Mapping) -> None:
        self._file, self._process = open(mapping.path, "rb", buffering=0), os.getpid()  # noqa: SIM115
        try:
            if os.fstat(self._file.fileno()).st_ino != mapping.inode:
                raise FileNotFoundError(0, "the file has been replaced")
            if not paging.can_tell_edits():
                raise OSError(0, "this system does not show which pages were edited")
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO kills
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            self._file.close()
            raise
        self._seen = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        facts = os.fstat(self._file.fileno())
        return facts.st_size, facts.st_mtime_ns

    def is_wanted(self) -> bool:
        """Whether somebody has opened the file to write it."""
        stamp = self._stamp()
        if fcntl.fcntl(self._file, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            return True
        self._seen = stamp
        return False

    def has_held(self) -> bool:
        """A writer waits only so long: 45 seconds, by default."""
        return self._stamp() == self._seen

    def end(self) -> None:
        with suppress(OSError):  # the system may have ended it
            if os.getpid() == self._process:  # a forked worker shares the lease
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._file.close()


class Checkpoints:
    """The mapped files of some tensors. `weight in checkpoints` says that it may stay in one."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.RLock()
        # By storage and not by address, which other memory may take once a file is unmapped.
        self._mappings = weakref.WeakKeyDictionary[UntypedStorage, Mapping]()
        self._safe: set[Mapping] = set()
        self._leases: dict[Mapping, _Lease] = {}
        self._lost: list[str] = []
        self._news: list[str] = []
        self._stop = threading.Event()
        self._watcher: threading.Thread | None = None
        self.close = weakref.finalize(self, _end, self._leases, self._stop, self._lock)

    def find(self, tensors: Iterable[Tensor]) -> None:
        known = list(_private_mappings())
        with self._lock:
            for tensor in tensors:
                if not (tensor.is_cpu and internals.has_own_memory(tensor) and tensor.numel()):
                    continue
                storage, address = tensor.untyped_storage(), tensor.data_ptr()
                mapping = known[bisect.bisect(known, (address, 1 << 64)) - 1]
                if mapping.start <= address < mapping.end and storage not in self._mappings:
                    self._mappings[storage] = mapping
                    paging.prefer_huge_pages(mapping[:2])

    def borrow(self, weights: Iterable[Tensor]) -> None:
        refused = {}
        with self._lock:
            for mapping in set(filter(None, map(self.mapping_of, weights))) - self._safe:
                try:
                    # `torch.save` would hold the GIL while it waits, and we could not serve it.
                    if not _is_archive(mapping.path):
                        self._leases[mapping] = _Lease(mapping)
                        self._safe.add(mapping)
                except OSError as error:
                    if not mapping.path.endswith("(deleted)"):
                        refused[mapping.path] = error.strerror or ""
        if self._leases and self._watcher is None:
            watched = weakref.ref(self), self._stop
            self._watcher = threading.Thread(None, _watch, "halfstep-leases", watched, daemon=True)
            self._watcher.start()
        if refused:
            errors.warn(
                f"The frozen weights in {errors.listing(sorted(refused), 3)} are copied, because "
                "nothing would keep a writer from changing them during the run "
                f"({min(refused.values())}). To spare the copy, load them from files that you own, "
                "on a local disk."
            )

    def mapping_of(self, tensor: Tensor) -> Mapping | None:
        if not (self._mappings and tensor.is_cpu and internals.has_own_memory(tensor)):
            return None
        mapping = self._mappings.get(tensor.untyped_storage())
        return mapping if mapping and mapping.start <= tensor.data_ptr() < mapping.end else None

    def __contains__(self, weight: object) -> bool:
        return isinstance(weight, Tensor) and self.mapping_of(weight) in self._safe

    @contextmanager
    def leaving(self, storage: UntypedStorage) -> Iterator[None]:
        """Around a change of its memory, which may unmap the file."""
        with self._lock:
            yield
            self._mappings.pop(storage, None)

    def serve_writers(self) -> None:
        with self._lock:
            for mapping, lease in list(self._leases.items()):
                if lease.is_wanted():
                    if not self._rescue(mapping, lease):
                        self._lost.append(mapping.path)
                    self._leases.pop(mapping).end()

    def check(self) -> None:
        self.serve_writers()
        if self._lost:
            raise RuntimeError(
                f"{errors.listing(self._lost, 3)} was rewritten before the run could copy its "
                "frozen weights, so they are lost. Load the original model again, and resume with "
                "run.load()."
            )
        while self._news:
            errors.warn(self._news.pop())

    def _rescue(self, mapping: Mapping, lease: _Lease) -> bool:
        """Returns whether the weights are intact."""
        held = [storage for storage, each in self._mappings.items() if each == mapping]
        spans = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in held]
        inside = (span for span in spans if mapping.start <= span[0] < mapping.end)
        spans = paging.joined(map(paging.widened, inside))
        pieces = [piece for span in spans for piece in paging.pieces(span, _PIECE)]
        if not (pieces and lease.has_held()):
            return not pieces
        try:
            self._folder.check_room(sum(end - start for start, end in pieces))
            with self._folder.new_file() as file:
                _map_copy(pieces, file, mapping.start)
        except OSError:
            try:
                with open(os.memfd_create("halfstep"), "r+b", buffering=0) as file:
                    _map_copy(pieces, file, mapping.start)
            except OSError:
                return False
            self._news.append(
                f"{mapping.path!r} is being rewritten, and the offload folder has no room for its "
                "frozen weights. They are unharmed, but now stay in memory, beyond the budget."
            )
        return lease.has_held()


def _map_copy(pieces: list[Span], file: IO[bytes], first: int) -> None:
    for piece in pieces:
        paging.write_to(file.fileno(), piece[0] - first, piece)
        paging.map_over(piece, file.fileno(), piece[0] - first)
        paging.prefer_huge_pages(piece)


def _is_archive(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_ARCHIVE)) == _ARCHIVE


def _watch(checkpoints: "weakref.ref[Checkpoints]", stop: threading.Event) -> None:
    while not stop.wait(_POLL) and (alive := checkpoints()) is not None:
        alive.serve_writers()
        del alive


def _end(leases: dict[Mapping, _Lease], stop: threading.Event, lock: threading.RLock) -> None:
    stop.set()
    if lock.acquire(timeout=60):  # in a forked process nobody would release it
        while leases:
            leases.popitem()[1].end()
        lock.release()


def _private_mappings() -> Iterator[Mapping]:
    """In the order of their addresses. Advice splits a mapping into lines, which are joined."""
    last, next_offset = None, 0
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, rights, offset, _, inode, *path = line.rstrip(b"\n").split(None, 5)
            if not (int(inode) and path and rights.endswith(b"p")):
                continue
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if last and (last.end, last.inode, next_offset) == (start, int(inode), int(offset, 16)):
                last = last._replace(end=end)
            else:
                yield from [last] if last else ()
                last = Mapping(start, end, int(inode), os.fsdecode(path[0]))
            next_offset = int(offset, 16) + end - start
    yield from [last] if last else ()
