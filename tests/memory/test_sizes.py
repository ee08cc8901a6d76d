import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.devices import capacity
from halfstep.memory.sizes import parse_size
from halfstep.tensors import size_name

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("given", "size"),
    [
        *[(text, 6 * 2**30) for text in ("6GiB", "6 gib", "6Gi", " 6\N{NO-BREAK SPACE}GiB ")],
        *[(each, 6 * 10**9) for each in ("6 gb", "6G", "6e9", 6e9, 6 * 10**9, "6_000_000_000")],
        *[(text, 6 * 10**9) for text in ("6,000,000,000", "6 000 MB", "6000000000 bytes")],
        *[(text, 15 * 10**8) for text in ("1.5 GB", "1,5 GB", "1500MB", "1,500.0 MB")],
        (".5GiB", 2**29),
        ("0,500 GB", 5 * 10**8),
        ("512B", 512),
        ("2 TB", 2 * 10**12),
    ],
)
def test_sizes_as_people_type_them(given, size):
    assert parse_size(given, CPU) == size


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (6, "no unit"),
        ("6", "'6GiB'"),
        (0.8, "'80%'"),
        ("1,500 MB", "1500 or 1.5"),
        ("120%", "at most"),
        *[(each, "more than zero") for each in (0, "0GiB", "0%")],
        *[(each, "not a size") for each in ("", "lots", "-1GiB", -5, "6 GiBs", "1.2.3G", "nan")],
        (float("inf"), "not a size"),
        (True, "cannot be"),
        ([6], "cannot be"),
    ],
)
def test_what_is_not_a_size_is_explained(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        parse_size(given, CPU)


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 2**44))
def test_the_size_in_a_refusal_reads_back_as_enough(size):
    assert size <= parse_size(size_name(size, round_up=True), CPU) <= size * 1.011


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "1000000\n"},
        {
            "proc/self/cgroup": "0::/jobs/7\n",
            "sys/fs/cgroup/jobs/memory.max": "1000000\n",
            "sys/fs/cgroup/jobs/7/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/a\n4:memory:/docker/hidden\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
        },
    ],
)
def test_a_container_limit_is_respected(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert capacity(CPU, tmp_path) == 1000000


def test_a_share_is_of_the_memory_that_there_is(tmp_path):
    assert capacity(CPU, tmp_path) == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert parse_size("50 %", CPU) == capacity(CPU) // 2
