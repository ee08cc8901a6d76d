"""The CPU's store: a tensor that has left is a mapped file, and using it only faults pages in."""

import ctypes
import mmap
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import torch
from torch import Tensor

from halfstep import internals
from halfstep.kernels.pages import in_huge_pages
from halfstep.memory import storages
from halfstep.offload.checkpoints import Checkpoints
from halfstep.offload.folder import Arena, Folder
from halfstep.offload.placement import Kind, Placement
from halfstep.weights import paging
from halfstep.weights.paging import Span

_READERS = 3  # threads; they wait for the disk, and hardly compute
_READ = 8 << 20  # bytes at once; no other thread can map or unmap memory meanwhile
_PADDING = 5 * mmap.PAGESIZE  # bytes at most, for the tensors of one item
_FINAL = "final gradients"
_FORMER = "halfstep.former"


class MappedStore:
    """A `Store` in a folder. Each kind has a file, so that reading one brings in no other."""

    in_flight, device, shelf = 1, torch.device("cpu"), None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if sys.platform != "linux":
            raise ValueError("Offloading to a folder needs Linux. Leave out offload=.")
        self._folder, self._is_forked = Folder(path), False
        self.borrowed = Checkpoints(self._folder)
        self._arenas: dict[object, Arena] = {each: Arena(self._folder) for each in (*Kind, _FINAL)}
        self._readers = ThreadPoolExecutor(_READERS, "halfstep-offload")
        self._coming: dict[Span, Future[None]] = {}
        self._final: set[int] = set()  # the addresses of gradients that have not been written
        self._sees_writes: bool | None = None
        self._is_set_up = False
        os.register_at_fork(after_in_child=partial(_after_fork, weakref.ref(self)))

    def leave_to_parent(self) -> None:
        """In a forked process. From now on nothing moves, and no write reaches the files."""
        self._is_forked, self._coming = True, {}
        for arena in self._arenas.values():
            arena.make_private()

    def open(self, weights: Sequence[Tensor], most: Callable[[], Placement]) -> None:
        def needed() -> int:
            self.borrowed.borrow(w for w in weights if not w.requires_grad)
            return sum(_sizes(most()).values())

        self._is_set_up = False
        self.borrowed.find(weights)
        self._folder.check(needed)
        frozen = (w for w in weights if isinstance(w, torch.nn.Parameter) and not w.requires_grad)
        away = most().away
        self.borrowed.borrow([*frozen, *(w for w in weights if (w, Kind.FROZEN) in away)])

    def reserve(self, placement: Placement) -> None:
        sizes, missing = _sizes(placement), {}
        for key, arena in () if self._is_forked else self._arenas.items():
            if not sizes.get(key) and arena.size and arena.is_empty:
                self._finish_reading(list(self._coming))
                self._arenas[key] = Arena(self._folder)
            elif sizes.get(key, 0) > arena.size:
                missing[arena] = sizes[key] - arena.size
        if missing:
            self._folder.check_room(sum(missing.values()))
        for arena, size in missing.items():
            arena.grow(size)

    def zeros(
        self, kind: Kind, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor:
        form = torch.empty_like(like, dtype=dtype, device="meta")
        form = form if shape is None else form.new_empty(shape)
        if self._is_forked or not form.numel():
            return torch.zeros_like(form, device="cpu")
        storage = self._arenas[kind].zeros(form.nbytes).untyped_storage()
        return storages.view(storage, (dtype, 0, tuple(form.shape), form.stride()))

    def adopt(self, tensor: Tensor, kind: Kind, *, final: bool = False) -> None:
        if self._is_forked or not _is_plain(tensor) or self._mapping_at(tensor.data_ptr()):
            return
        span = paging.span_of(tensor)
        in_place = kind is Kind.FROZEN and tensor in self.borrowed
        if (in_place and not paging.has_edits(paging.narrowed(span))) or not self._can_move(tensor):
            return
        arena = self._arenas[_FINAL if final else kind]
        if final:
            self._note_writes()
        self._exchange(tensor, arena.copy_of(span, self._dropping(tensor)))
        if final:
            self.release([tensor])  # so that any write is a fault
            os.utime(arena.file.fileno(), ns=(0, 0))
            self._final.add(tensor.data_ptr())

    def restore(self, tensor: Tensor, kind: Kind | None = None) -> bool:
        """Only a frozen weight stays in its checkpoint, where nothing would guard the others."""
        if not _is_plain(tensor) or (kind is Kind.FROZEN and tensor in self.borrowed):
            return True
        if not (self._mapping_at(tensor.data_ptr()) or self.borrowed.mapping_of(tensor)):
            return True
        if not _fills_its_storage(tensor) and self.borrowed.mapping_of(tensor):
            drop, span = self._dropping(tensor), paging.span_of(tensor)
            former, tensor.data = tensor.data, tensor.detach().clone()
            drop(span)
            del former
            return True
        if not self._can_move(tensor):
            return False
        copy = in_huge_pages(torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu"))
        span, drop = paging.span_of(tensor), self._dropping(tensor)
        for start, end in paging.pieces(span, _READ):
            ctypes.memmove(copy.data_ptr() + start - span[0], start, end - start)
            drop((start, end))
        self._exchange(tensor, copy)
        return True

    def _can_move(self, tensor: Tensor) -> bool:
        """After set-up, one that an array may share waits, or edits of the array would be lost."""
        return _fills_its_storage(tensor) and not (self._is_set_up and _may_be_lent(tensor))

    def _dropping(self, tensor: Tensor) -> Callable[[Span], None]:
        """What unmaps a piece of it, if it is mapped."""
        if not self._is_forked and (within := self._mapping_at(tensor.data_ptr())):
            return lambda piece: paging.unmap(paging.around(piece, within))
        if (mapping := self.borrowed.mapping_of(tensor)) and paging.can_tell_edits():
            return lambda piece: paging.unmap_unedited(paging.around(piece, mapping[:2]))
        return lambda piece: None

    def _exchange(self, tensor: Tensor, data: Tensor) -> None:
        """Give a tensor and all its views the memory of `data`."""
        storage, span = tensor.untyped_storage(), paging.span_of(tensor)
        is_lent, was_mapped = _may_be_lent(tensor), self.borrowed.mapping_of(tensor)
        self._final.discard(data.data_ptr())
        with self.borrowed.leaving(storage):
            internals.swap_memory(storage, data.untyped_storage())
        if is_lent:  # an array has the old address, and must not be left dangling
            vars(storage).setdefault(_FORMER, []).append(data)
        elif was_mapped:  # its edited pages would last as long as the file is mapped
            paging.unmap(paging.narrowed(span))

    def holds(self, tensor: Tensor) -> bool:
        if not _is_plain(tensor):
            return False
        return self._mapping_at(tensor.data_ptr()) is not None or tensor in self.borrowed

    def _mapping_at(self, address: int) -> Span | None:
        for arena in self._arenas.values():
            if arena.size and (mapping := arena.mapping_at(address)):
                return mapping
        return None

    def is_unwritten(self, tensor: Tensor) -> bool:
        """A write through `.data` or NumPy moves no version counter, but it dates the file."""
        if tensor.data_ptr() in self._final:
            self._note_writes()
        return tensor.data_ptr() in self._final

    def _note_writes(self) -> None:
        if self._sees_writes is None:
            trial = Arena(self._folder)
            data = trial.zeros(1)
            data.any()  # a page that has been read must fault again
            os.utime(trial.file.fileno(), ns=(0, 0))
            data.fill_(1)
            self._sees_writes = os.fstat(trial.file.fileno()).st_mtime_ns != 0
        if not self._sees_writes or os.fstat(self._arenas[_FINAL].file.fileno()).st_mtime_ns:
            self._final.clear()

    def _spans(self, tensors: Iterable[Tensor]) -> Iterable[tuple[Span, bool, list[Span]]]:
        """For each mapping: its bounds, whether it is a checkpoint's, and the tensors' bytes."""
        found = defaultdict(list)
        for tensor in () if self._is_forked else filter(_is_plain, tensors):
            if within := self._mapping_at(tensor.data_ptr()):
                found[within, False].append(paging.span_of(tensor))
            elif tensor in self.borrowed and (mapping := self.borrowed.mapping_of(tensor)):
                found[mapping[:2], True].append(paging.span_of(tensor))
        return [(*key, paging.joined(spans, mmap.PAGESIZE)) for key, spans in found.items()]

    def prefetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        """Never for writing: a page that is dirty too early may go to the disk twice."""
        self._coming = {span: read for span, read in self._coming.items() if not read.done()}
        for _, _, spans in self._spans(tensors):
            for piece in (piece for span in spans for piece in paging.pieces(span, _READ)):
                if piece not in self._coming:
                    self._coming[piece] = self._readers.submit(paging.populate, piece)

    fetch = prefetch  # a page that is still on its way is waited for where it is used

    def arrive(self) -> None:
        """A page that is on its way is no copy, so it may be written."""

    def release(self, tensors: Iterable[Tensor]) -> None:
        for within, is_private, spans in self._spans(tensors):
            self._finish_reading(
                [(a, b) for a, b in self._coming if any(a < y and x < b for x, y in spans)]
            )
            for span in paging.joined(paging.around(span, within) for span in spans):
                (paging.unmap_unedited if is_private else paging.unmap)(span)

    def _finish_reading(self, spans: list[Span]) -> None:
        wait([read for read in map(self._coming.pop, spans) if not read.cancel()])

    def settle(self) -> None:
        """Pages that are on their way belong to the window."""
        self._is_set_up = True

    def check(self) -> None:
        if not self._is_forked:
            self.borrowed.check()
        elif any(arena.size for key, arena in self._arenas.items() if key is not Kind.FROZEN):
            raise RuntimeError(
                "This process was forked from the one that prepared the run. It has no copy of "
                "the offloaded tensors, which that one's steps go on changing. Give it a file from "
                "run.save() or run.export(), or call halfstep.prepare after the fork."
            )

    def check_can_write(self) -> None:
        if self._is_forked:
            self.check()
        self._folder.check_can_rewrite(sum(arena.size for arena in self._arenas.values()))

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.borrowed.close()
        self._arenas, self._coming = {}, {}


def _after_fork(store: "weakref.ref[MappedStore]") -> None:
    if (alive := store()) is not None:
        alive.leave_to_parent()


def _sizes(placement: Placement) -> dict[object, int]:
    """Of each file."""
    sizes: dict[object, int] = {kind: size for kind, size in placement.stored.items() if size}
    padding = {kind: _PADDING * sum(each is kind for _, each in placement.away) for kind in Kind}
    if placement.final:
        sizes[Kind.GRADIENT] -= placement.final
        sizes[_FINAL] = placement.final
    return {
        key: size + padding[key if isinstance(key, Kind) else Kind.GRADIENT]
        for key, size in sizes.items()
        if size
    }


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and internals.has_own_memory(tensor) and tensor.numel() > 0


def _fills_its_storage(tensor: Tensor) -> bool:
    """And shares it with no other process."""
    storage = tensor.untyped_storage()
    whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    is_all = paging.span_of(tensor) == whole and tensor.nbytes == storage.nbytes()
    return is_all and not tensor.is_shared()


def _may_be_lent(tensor: Tensor) -> bool:
    """`numpy()` leaves a storage that cannot be resized, and one more user."""
    return not tensor.untyped_storage().resizable() and internals.storage_users(tensor) > 1
