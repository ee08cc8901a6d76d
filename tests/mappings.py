"""Count the pages of mapped files that this process holds."""

import re
import sys
from pathlib import Path

import pytest

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def resident(folder):
    """In bytes, of the files under `folder`, with the pages that edits have copied."""
    pattern = rf" {re.escape(str(folder))}.*\n(?:.*\n)*?Rss: +(\d+)"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))
