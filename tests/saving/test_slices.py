"""A walk sees every value, leaves no page of a mapped file resident, and loses no edit."""

import zlib

import pytest
import torch
from mappings import glibc, linux, resident
from support import python

from halfstep.weights import slices

SIZE = 1 << 22


def mapped(path, shared=False):
    values = torch.randn(SIZE)
    path.write_bytes(values.numpy().tobytes())
    return torch.from_file(str(path), shared, SIZE), values


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1, 700_001), (3, 600_000), (1500, 1000)])
def test_slices_are_small_and_in_row_major_order(shape):
    values = torch.randn(shape[::-1]).permute(list(reversed(range(len(shape)))))
    parts = [part for part, _ in slices.walk(values, None)]
    assert max(part.numel() for part in parts) <= slices.SLICE
    assert torch.equal(torch.cat([part.flatten() for part in parts]), values.flatten())
    found = slices.checksum(values)
    assert values.untyped_storage().resizable()
    assert found == zlib.crc32(values.numpy().tobytes())


@linux
@pytest.mark.parametrize("shared", [False, True])
def test_pages_go_back_and_edits_stay(shared, tmp_path):
    tensor, values = mapped(tmp_path / "file", shared)
    for each in (tensor, values):
        each[:: SIZE // 8] = 7
    tensor.sum()
    assert resident(tmp_path) == tensor.nbytes
    slices.hand_back(tensor)
    peak = max(resident(tmp_path) for (part,) in slices.walk(tensor) if part.sum())
    assert peak <= tensor.nbytes // 2
    assert resident(tmp_path) <= 8 << 16
    assert torch.equal(tensor, values)


@linux
def test_copying_equal_values_leaves_a_private_mapping_clean(tmp_path):
    tensor, values = mapped(tmp_path / "file")
    values[-1] = 7
    slices.copy(tensor, values)
    assert resident(tmp_path) <= 4 * slices.SLICE
    assert torch.equal(tensor, values)


@linux
def test_small_tensors_hand_their_pages_back_too(tmp_path):
    tensor, values = mapped(tmp_path / "file")
    for start in range(0, SIZE, SIZE // 16):
        assert slices.checksum(tensor[start:][:8]) == slices.checksum(values[start:][:8])
    assert resident(tmp_path) == 0


@pytest.mark.parametrize("size", [3, 700_001])
def test_a_fingerprint_follows_the_values_and_not_their_place(size):
    values = torch.randn(size + 1).bfloat16()[1:]
    assert slices.fingerprint(values) == slices.fingerprint(values.clone())
    for other in (-values, values.flip(0), torch.cat([values[:-1], values[-1:] * 2])):
        assert slices.fingerprint(values) != slices.fingerprint(other)


PILING = """
import sys
from importlib import import_module
from pathlib import Path
import torch
from mappings import resident_peak
from halfstep.weights import slices

def parts():
    # Each row uses 1 MiB of new pages, in blocks whose neighbours keep them in the heap.
    blocks = [torch.empty(1 << 14) for _ in range(32 * len(values))]
    for number, row in enumerate(values):
        for place in range(32 * number, 32 * number + 32, 2):
            blocks[place].fill_(1)
            blocks[place] = None
        yield row

path, values = Path(sys.argv[1]), torch.randn(128, 8)
writer = import_module(f"halfstep.saving.{sys.argv[2]}")
tensor = slices.Streamed(values.shape, values.dtype, parts)
with resident_peak() as unwatched:
    tensor.whole()
with resident_peak() as watched, path.open("wb") as file:
    writer.write(file, {"values": tensor})
assert values.numpy().tobytes() in path.read_bytes()
print(watched.rise, unwatched.rise)
"""


@glibc
@pytest.mark.slow
@pytest.mark.parametrize("writer", ["archives", "tensor_files"])
def test_what_the_slices_of_a_file_have_freed_does_not_pile_up(tmp_path, writer):
    """In a new process: where an old heap has huge pages, untouched blocks are resident too."""
    watched, unwatched = map(int, python(PILING, tmp_path / "file", writer).stdout.split())
    assert watched < 64 << 20 < unwatched
