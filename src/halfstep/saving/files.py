"""Write a file atomically, and read one without running anything in it."""

import errno
import io
import os
import pickle
import re
import secrets
import shutil
import zlib
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.serialization import config

from halfstep.saving import archives, arrays
from halfstep.weights import slices

PathLike = str | os.PathLike[str]

_SHARD_HELPERS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *((m, f"{kind}Path") for m in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
}
# Torch's CPU allocator, its zip library, pybind11 and C++ all raise a plain `RuntimeError`.
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|allocation failed|Could not allocate|bad_alloc")
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write(path: PathLike, state: dict[str, Any]) -> None:
    """Replace the file only with one that is on the disk, whole, and known to load."""
    with replacing(path) as file:
        try:
            archives.write(file, arrays.encode(state))
            file.flush()
            torch.load(file.name, map_location="meta", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise TypeError(
                "Nothing was saved, because the file could not be loaded safely: "
                f"{_culprit(error)}. `extra`, and the state of the optimizer and the scheduler, "
                "may hold only tensors, NumPy arrays, numbers, strings, None, and lists, tuples "
                "and dicts of these. Of a random generator, save the state."
            ) from error


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(Path(path).expanduser()))  # keeps a link a link
    if target.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file in it.")
    if target.exists() and not target.is_file():
        raise OSError(f"{str(path)!r} is a device or a pipe. Give the name of a regular file.")
    draft = draft_beside(target)
    try:
        with saving_to(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()
    sync_folder(target.parent)


def draft_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # some systems cannot, and the files are in place
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def saving_to(path: PathLike) -> Iterator[None]:
    """Has `torch.save` store checksums, and reports a failure of the machine as what it is."""
    try:
        with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
            yield
    except Exception as error:
        cause = _outside_cause(error)
        if isinstance(cause, OSError):
            cure = "Free some space, or choose" if cause.errno in _NO_SPACE else "Choose"
            raise OSError(
                cause.errno,
                f"Could not save to {str(path)!r}: {cause.strerror}. Any earlier file there is "
                f"unchanged. {cure} another folder.",
            ) from error
        if cause is None:
            raise
        cause.add_note(f"Nothing was saved to {str(path)!r}. Any earlier file there is unchanged.")
        raise cause from None


def read(path: PathLike, mapped: Container[str] = ()) -> Any:
    """The tensors under the keys `mapped` stay in the file, so nothing may keep them."""
    source = Path(path).expanduser()
    shown = repr(str(path))
    if not source.exists():
        raise FileNotFoundError(f"There is no file {shown}. Give a path that run.save() wrote.")
    with source.open("rb") as file:
        try:
            archives.check(file)
            state = archives.load(file)
            if isinstance(state, dict):
                state.update(slices.deep_copy({k: v for k, v in state.items() if k not in mapped}))
            return arrays.decode(state)
        except Exception as error:  # a damaged archive can fail in almost any way
            _raise_outside_cause(error, path)
            if isinstance(error, pickle.UnpicklingError):
                raise ValueError(
                    f"{shown} was not loaded, because that would run code from it: "
                    f"{_culprit(error)}. Load a file that run.save() wrote."
                ) from error
            raise ValueError(
                f"{shown} is truncated, damaged or not a saved run ({type(error).__name__}). "
                "Copy it again, or load an earlier one."
            ) from error


def _outside_cause(error: BaseException) -> BaseException | None:
    """The lack of memory, I/O error or interrupt behind `error`: torch and `zipfile` hide them."""
    # One that the caller is handling, as in `except KeyboardInterrupt: run.save(...)`, was caught
    # in a frame that is still running, and is no cause.
    frame: Any = error.__traceback__ and error.__traceback__.tb_frame
    callers = set()
    while frame := frame and frame.f_back:
        callers.add(frame)
    cause: BaseException | None = error
    while cause and not (cause.__traceback__ and cause.__traceback__.tb_frame in callers):
        if isinstance(cause, MemoryError | torch.OutOfMemoryError | KeyboardInterrupt):
            return cause
        if isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause)):
            return cause
        if isinstance(cause, OSError) and cause.errno == errno.ENOMEM:  # no addresses to map it
            return MemoryError(cause.strerror)
        # A seek to a damaged offset gives EINVAL.
        if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
            return cause
        cause = cause.__context__
    return None


def _raise_outside_cause(error: BaseException, path: PathLike) -> None:
    if (cause := _outside_cause(error)) is not None:
        cure = "Check the disk and the permissions" if isinstance(cause, OSError) else "Free memory"
        cause.add_note(f"{str(path)!r} could not be read. {cure}, and load it again.")
        raise cause from None


class _OnlyShardRecords(pickle.Unpickler):
    """Loads the records of `torch.distributed.checkpoint`, and refuses all other code."""

    def find_class(self, module: str, name: str) -> Any:
        if "." not in name and (module, name) in _SHARD_HELPERS:
            return super().find_class(module, name)
        if "." not in name and module in ("torch", "torch.distributed.checkpoint.metadata"):
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and found.__module__ == module != "torch"
            if is_record or isinstance(found, torch.dtype):
                return found
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")


def metadata_checksum(folder: Path) -> int:
    return zlib.crc32((folder / ".metadata").read_bytes())


def list_shards(folder: Path, checksum: int | None) -> list[tuple[str, int, int]]:
    """The file, offset and length of each archive in a `torch.distributed.checkpoint` folder.

    Torch would unpickle its metadata, and what that lists, unchecked.
    """
    if not (folder / ".metadata").exists():
        raise FileNotFoundError(f"{str(folder)!r} lacks its hidden file '.metadata'. Copy it too.")
    try:
        if checksum not in (None, metadata_checksum(folder)):
            raise pickle.UnpicklingError("its checksum differs")
        with (folder / ".metadata").open("rb") as file:
            metadata = _OnlyShardRecords(file).load()
        listed = metadata.state_dict_metadata.values()
        if {type(each).__name__ for each in listed} - {"TensorStorageMetadata"}:
            raise pickle.UnpicklingError("it lists objects that are not tensors")
        return sorted((s.relative_path, s.offset, s.length) for s in metadata.storage_data.values())
    except Exception as error:  # a damaged pickle can fail in almost any way
        _raise_outside_cause(error, folder)
        raise ValueError(
            f"The metadata of {str(folder)!r} is damaged, or would run code ({_culprit(error)}). "
            "Load a folder that run.save() wrote."
        ) from error


def are_intact(folder: Path, shards: Sequence[tuple[str, int, int]]) -> bool:
    """Of some that `list_shards` has listed."""
    for name, offset, length in shards:
        with (folder / name).open("rb") as file:
            try:
                file.seek(offset)
                archives.check(io.BytesIO(file.read(length)))
            except Exception as error:  # a damaged archive can fail in almost any way
                _raise_outside_cause(error, folder / name)
                return False
    return True


def _culprit(error: Exception) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error))
    return f"it holds {named[1]!r}" if named else repr(str(error).partition("\n")[0])
