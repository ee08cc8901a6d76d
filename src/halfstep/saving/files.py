"""Write a file atomically, and read one without running anything in it."""

import os
import pickle
import re
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config

PathLike = str | os.PathLike[str]

_SHARD_HELPERS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *((m, f"{kind}Path") for m in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
}


def write(path: PathLike, state: dict[str, Any]) -> None:
    """Replace the file only with one that is on the disk, whole, and known to load."""
    target = Path(os.path.realpath(Path(path).expanduser()))  # keeps a link a link
    if target.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file in it.")
    if target.exists() and not target.is_file():
        raise OSError(f"{str(path)!r} is a device or a pipe. Give the name of a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")
    try:
        _write_draft(draft, state, str(path))
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError:
            pass  # some file systems cannot, and the file is in place
        finally:
            os.close(folder)


def _write_draft(draft: Path, state: dict[str, Any], shown: str) -> None:
    checksums = config.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
    try:
        with draft.open("xb") as file, checksums:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        torch.load(draft, map_location="meta", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise TypeError(
            f"Nothing was saved, because the file could not be loaded safely: {_culprit(error)}. "
            "`extra`, and the state of the optimizer and the scheduler, may hold only tensors, "
            "numbers, strings, None, and lists, tuples and dicts of these."
        ) from error
    except (OSError, RuntimeError) as error:  # torch turns a failed write into the latter
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(
            cause.errno,
            f"Could not save to {shown!r}: {cause.strerror}. Any earlier file there is unchanged. "
            "Free some space, or choose another folder.",
        ) from error


def read(path: PathLike) -> Any:
    source = Path(path).expanduser()
    shown = repr(str(path))
    if not source.exists():
        raise FileNotFoundError(f"There is no file {shown}. Give a path that run.save() wrote.")
    with source.open("rb") as file:
        try:
            _check_archive(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{shown} was not loaded, because that would run code from it: {_culprit(error)}. "
                "Load a file that run.save() wrote."
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive can fail in almost any way
            raise ValueError(
                f"{shown} is truncated, damaged or not a saved run ({type(error).__name__}). "
                "Copy it again, or load an earlier one."
            ) from error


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


def check_shard_metadata(folder: Path) -> None:
    """`torch.distributed.checkpoint` would unpickle this file, and what it lists, unchecked."""
    shown = repr(str(folder))
    try:
        with (folder / ".metadata").open("rb") as file:
            listed = _OnlyShardRecords(file).load().state_dict_metadata.values()
        if {type(each).__name__ for each in listed} - {"TensorStorageMetadata"}:
            raise pickle.UnpicklingError("it lists objects that are not tensors")
    except Exception as error:  # a damaged pickle can fail in almost any way
        raise ValueError(
            f"The metadata of {shown} is damaged, or would run code ({_culprit(error)}). Load a "
            "folder that run.save() wrote."
        ) from error


def _check_archive(file: Any) -> None:
    """Torch stores checksums but does not compare them, and a flipped bit would go unnoticed."""
    with zipfile.ZipFile(file) as archive:
        has_checksums = any(entry.CRC for entry in archive.infolist())
        if has_checksums and (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(damaged)


def _culprit(error: Exception) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error))
    return f"it holds {named[1]!r}" if named else repr(str(error).partition("\n")[0])
