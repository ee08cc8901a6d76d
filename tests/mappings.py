"""Count the pages of mapped files that this process holds."""

import contextlib
import gc
import platform
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from halfstep.memory import heap

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only its heap is trimmed")


def resident(folder):
    """In bytes, of the files under `folder`, with the pages that edits have copied."""
    pattern = rf" {re.escape(str(folder))}.*\n(?:.*\n)*?Rss: +(\d+)"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def resident_peak():
    """Its `rise` is that of the whole process, with mapped files, in bytes."""
    gc.collect()
    heap.trim()  # or freed memory would hide new
    Path("/proc/self/clear_refs").write_text("5")
    found, before = SimpleNamespace(), status_bytes("VmRSS")
    yield found
    found.rise = status_bytes("VmHWM") - before
