"""Write safetensors a slice at a time: one file, or shards with an index in a folder.

The `safetensors` package writes only tensors that are all in memory at once.
"""

import json
import os
import re
import secrets
import shutil
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.interrupts import uninterrupted
from halfstep.memory import heap
from halfstep.saving import files
from halfstep.weights import slices
from halfstep.weights.slices import Streamed

Tensors = Mapping[str, Tensor | Streamed]

SUFFIX = ".safetensors"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = 5 * 10**9  # bytes
_SHARD_NAME = re.compile(r"model-[\w-]+\.safetensors")
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def check(state: Mapping[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor) and value.is_conj():
            value = value.conj()  # the view under it; writing resolves the conjugate
        is_dense = isinstance(value, Tensor) and internals.has_own_memory(value)
        if not (is_dense or isinstance(value, Streamed)) or value.dtype not in _DTYPES:
            facts = (getattr(value, name, "") for name in ("layout", "dtype"))
            what = " ".join(map(str, (*facts, type(value).__name__))).strip()
            raise TypeError(
                f"Nothing was written, because safetensors cannot hold {key!r} ({what}). Use "
                "`torch.save(run.export(), path)`."
            )


def write(file: IO[bytes], tensors: Tensors) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    keys, end = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize), 0  # all aligned
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.nbytes
        kind = _DTYPES[tensor.dtype]
        header[key] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    tidy = heap.steady()
    for key in keys:
        slices.write_to(file, tensors[key], tidy)


def write_shards(
    stage: Path, folder: Path, tensors: Tensors, *, limit: int = SHARD, indexed: bool = True
) -> None:
    """Into the `stage` of `folder`. Unless `indexed`, a lone shard is `model.safetensors`."""
    shards: list[dict[str, Any]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > limit:
            shards, size = [*shards, {}], 0
        shards[-1][key], size = tensor, size + tensor.nbytes
    count = len(shards)
    names = [f"model-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]
    if count == 1 and not indexed:
        names = [SINGLE]
    elif any((folder / name).exists() for name in names):  # the old index must keep its own
        mark = secrets.token_hex(4)
        names = [name.replace("model-", f"model-{mark}-") for name in names]
    for name, shard in zip(names, shards, strict=True):
        with (stage / name).open("xb") as file:
            write(file, shard)
    if names != [SINGLE]:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        total = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (stage / INDEX).write_text(json.dumps(index, indent=2) + "\n")


@contextmanager
def staging(path: files.PathLike) -> Iterator[Path]:
    """A hidden folder in `path`. Its files move there once all are whole and on the disk."""
    folder = Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(
            f"{str(path)!r} is a file. Give a folder, or a name that ends in {SUFFIX!r}."
        )
    stage = files.draft_beside(folder / "export")
    try:
        with files.saving_to(path):
            stage.mkdir(parents=True)
            yield stage
            written = [each for each in stage.rglob("*") if each.is_file()]
            for each in written:
                with each.open("r+b") as file:
                    os.fsync(file.fileno())
                (target := folder / each.relative_to(stage)).parent.mkdir(exist_ok=True)
                if target.is_dir():
                    raise IsADirectoryError(f"{str(target)!r} is a folder. Rename or remove it.")
        with uninterrupted():
            for place in sorted({each.parent for each in written}, reverse=True):
                _publish(place, folder / place.relative_to(stage))
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _publish(stage: Path, folder: Path) -> None:
    """New shards are unseen until the index names them, so one rename changes all the weights."""
    names = {each.name for each in stage.iterdir() if each.is_file()}
    # A reader prefers a single file to an index, so that goes first.
    stale = [SINGLE, INDEX, *_shards_in(folder)] if names & {SINGLE, INDEX} else []
    for name in sorted(names, key=lambda n: (not _SHARD_NAME.fullmatch(n), n in (SINGLE, INDEX))):
        os.replace(stage / name, folder / name)
    files.sync_folder(folder)
    for name in stale:
        if name not in names:
            (folder / name).unlink(missing_ok=True)


def _shards_in(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # it is replaced
        names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return set(filter(_SHARD_NAME.fullmatch, names))
    return set()
