"""The zip archives of `torch.save`, written a slice at a time and read through a mapping."""

import mmap
import shutil
import struct
import sys
import tempfile
import zipfile
from typing import IO, Any

import torch

from halfstep.internals import archives
from halfstep.memory import heap
from halfstep.weights import slices
from halfstep.weights.slices import Streamed

_ALIGNMENT = 64  # bytes, as torch has it
_FOLDER_ATTRIBUTE = 0x10  # of a zip entry
_NORESERVE = 0x4000  # Linux would refuse a private mapping that is larger than its RAM


def write(file: IO[bytes], value: Any) -> None:
    """As `torch.save` does. `value` may also hold `Streamed` tensors."""
    outline, records = archives.pickled(value, Streamed)
    tidy = heap.steady()
    with zipfile.ZipFile(file, "w") as archive:
        small = {"data.pkl": outline, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
        for name, content in small.items():
            with _new_record(archive, file, f"archive/{name}", len(content)) as record:
                record.write(content)
        for name, tensor in records.items():
            with _new_record(archive, file, f"archive/data/{name}", tensor.nbytes) as record:
                slices.write_to(record, tensor, tidy)
        for entry in archive.infolist():  # as in torch's files, the directory has no padding
            entry.extra = b""


def _new_record(archive: zipfile.ZipFile, file: IO[bytes], name: str, size: int) -> IO[bytes]:
    """Its header is padded, so that the content is aligned in a mapping."""
    entry, is_large = zipfile.ZipInfo(name), size >= 1 << 30
    entry.file_size = entry.compress_size = entry.CRC = 0
    padding = -(file.tell() + len(entry.FileHeader(is_large)) + 4) % _ALIGNMENT
    entry.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
    return archive.open(entry, "w", force_zip64=is_large)


def load(file: IO[bytes], *, weights_only: bool = True) -> Any:
    """Its tensors lie in a private mapping of the file, and take no memory until they are read."""
    with zipfile.ZipFile(file) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            with tempfile.TemporaryFile() as plain:
                _unpack(archive, entries, plain)
                return load(plain, weights_only=weights_only)
    if sys.platform == "linux":
        mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NORESERVE)
    else:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    file.seek(0)
    content = torch.frombuffer(mapping, dtype=torch.uint8)
    return archives.load_mapped(file, content, weights_only=weights_only)


def _unpack(archive: zipfile.ZipFile, entries: list[zipfile.ZipInfo], file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as plain:
        for entry in entries:
            new = _new_record(plain, file, entry.filename, entry.file_size)
            with new, archive.open(entry) as old:
                shutil.copyfileobj(old, new)
    file.flush()


def check(file: IO[bytes]) -> None:
    """Torch stores checksums but does not compare them, and a flipped bit would go unnoticed."""
    if file.read(2) != b"PK":  # `zipfile` would take a file that cannot be read for another kind
        raise zipfile.BadZipFile("no signature")
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        has_checksums = any(entry.CRC for entry in entries)
        for entry in entries:
            # `zipfile` ignores both. Torch would leave a folder's tensor uninitialised, and
            # allocate whatever size it reads.
            is_stored = entry.compress_type == zipfile.ZIP_STORED
            if (entry.external_attr & _FOLDER_ATTRIBUTE and not entry.is_dir()) or (
                is_stored and entry.file_size != entry.compress_size
            ):
                raise zipfile.BadZipFile(entry.filename)
            with archive.open(entry) as record:
                while has_checksums and record.read(1 << 20):
                    pass
