"""Where kernels take memory of their own, or leave some untouched, against resident memory."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"),
    reason="needs x86 and glibc",
)
def test_plans_and_an_lstms_report_have_the_resident_peak():
    command = [sys.executable, Path(__file__).with_name("resident.py")]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    peaks, plans, reports = ({k: v[column] for k, v in found.items()} for column in range(3))
    assert plans == pytest.approx(peaks, rel=0.08)
    for name in (each for each in peaks if each.startswith("lstm")):
        assert reports[name] == pytest.approx(peaks[name], rel=0.08)
