"""Damage is noticed wherever it is, and a failure of the machine is not taken for damage."""

import errno
import os
import struct
import sys
import zipfile

import pytest
import torch
from support import assert_same, full_run, python, unchanged

from halfstep.saving import files

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize("by_torch", [False, pytest.param(True, marks=pytest.mark.long)])
def test_no_flipped_bit_in_the_archives_own_records_loads_wrong_values(by_torch, tmp_path):
    path, values = tmp_path / "run.pt", torch.arange(1.0, 17.0)
    files.write(path, {"values": values})
    if by_torch:  # as earlier releases wrote it
        with path.open("wb") as file:
            torch.save({"values": values}, file)
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo("archive/data/0")
        listed = content.index(entry.filename.encode(), archive.start_dir) - 46
    payload_end = content.index(values.numpy().tobytes()) + values.nbytes
    name = len(entry.filename)
    assert struct.unpack_from("4s", content, listed) == (b"PK\x01\x02",)
    places = [
        *range(entry.header_offset, entry.header_offset + 34 + name),
        *range(payload_end - 1, payload_end + 16),
        *range(listed, listed + 46 + name),
        *range(content.rindex(b"PK\x06\x06" if by_torch else b"PK\x05\x06"), len(content)),
    ]
    refused = 0
    with path.open("r+b", buffering=0) as file:
        for place in places:
            for mask in (*(1 << bit for bit in range(8)), 0):
                file.seek(place)
                file.write(bytes([content[place] ^ mask]))
                try:
                    found = files.read(path)["values"]
                except ValueError:
                    refused += 1
                    assert mask
                else:
                    assert torch.equal(found, values), (place, mask)
                    found.zero_()  # or uninitialised memory could hold the right values
    assert refused > len(places)


@linux
@pytest.mark.slow
def test_running_out_of_memory_is_reported_as_that(tmp_path):
    code = """
        import resource, sys, pytest, torch, halfstep

        run, path = halfstep.prepare(torch.nn.Linear(2, 2)), sys.argv[1]
        run.save(path, extra=torch.zeros(1 << 24))
        text = "x" * (1 << 26)
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (16 << 20), -1))
        with pytest.raises(MemoryError, match="(?s)allocate memory.*Free memory"):
            run.load(path)
        with pytest.raises(MemoryError, match="Nothing was saved"):
            run.save(path, extra=text)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert len(run.load(path)) == 1 << 24
    """
    python(code, tmp_path / "run.pt")


@linux
def test_a_file_that_cannot_be_read_is_not_called_damaged():
    run, _ = full_run("bf16")
    with unchanged(run), pytest.raises(OSError, match="Check the disk") as caught:
        run.load("/proc/self/mem")  # it opens, and nothing is mapped at its start
    assert caught.value.errno == errno.EIO


def test_a_folder_that_cannot_be_written_is_not_called_full(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Not a directory\. .* unchanged\. Choose another"):
        full_run("bf16")[0].save(tmp_path / "file" / "folder" / "run.pt")


@pytest.mark.parametrize("handled", [KeyboardInterrupt(), OSError(errno.EIO, os.strerror(5))])
def test_an_error_that_the_caller_is_handling_is_not_taken_for_the_cause(handled, tmp_path):
    run, _ = full_run("bf16")
    (tmp_path / "bad.pt").write_bytes(b"PK")
    try:
        raise handled
    except BaseException:
        with pytest.raises(TypeError, match="Nothing was saved"):
            run.save(tmp_path / "run.pt", extra=object())
        with pytest.raises(ValueError, match="damaged"):
            run.load(tmp_path / "bad.pt")


def test_a_file_that_was_zipped_again_still_loads(tmp_path):
    run, _ = full_run("bf16")
    run.save(tmp_path / "run.pt", extra=torch.ones(99))
    with (
        zipfile.ZipFile(tmp_path / "run.pt") as old,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
        new.mkdir("archive/data")
    assert_same(run.load(tmp_path / "small.pt"), torch.ones(99))
