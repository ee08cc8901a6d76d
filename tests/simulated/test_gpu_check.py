"""scripts/gpu-check itself, on the simulated device."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import simulated

ROOT = Path(__file__).parents[2]
needs_simulation = pytest.mark.skipif(bool(simulated.obstacle()), reason=str(simulated.obstacle()))


def gpu_check(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if "PYTEST_" not in name}
    return subprocess.run(
        [ROOT / "scripts/gpu-check", *arguments],
        cwd=folder,
        env={**environment, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=900,
    )


def tables_of(report):
    """For each table, the cells of each set-up."""
    rows = [re.findall(r"^\| `(.*?)` \|(.*)\|$", part, re.M) for part in report.split("\n## ")]
    return [{name: [c.strip() for c in cells.split("|")] for name, cells in r} for r in rows if r]


@pytest.mark.slow
@needs_simulation
def test_it_tests_measures_and_says_that_it_is_simulated(tmp_path):
    tests = "tests/gpu/test_streams.py::test_reading_a_copy_to_the_host"
    done = gpu_check(tmp_path, "--simulate", "--plain", "--tests", tests)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "gpu-report.md").read_text()
    assert "SIMULATED" in report.splitlines()[0] and "3 passed" in report
    assert "(met)" not in report and "missed" not in report
    full, overfull, _ = tables_of(report)
    stock, least = full["stock:autocast=bf16"], full["halfstep:precision=bf16,memory=min"]
    free = int(re.search(r"(\d+) MiB free", report)[1])
    assert 0.7 * free < float(stock[4]) < free and float(least[4]) < float(stock[4])
    assert float(least[5]) == pytest.approx(float(stock[5]), abs=0.02)
    assert overfull["stock:autocast=bf16"][0] == "out of memory"
    assert 0 < float(overfull["halfstep:precision=bf16,memory=min"][4]) < free


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    done = gpu_check(tmp_path)
    assert done.returncode == 1 and "finds no GPU" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes", "0"], "positive"),
        (["--output", "no/such/folder.md"], "cannot write"),
        (["--minutes", "1e-6"], "did not start in time"),
    ],
)
def test_bad_options_are_refused(arguments, message, tmp_path):
    done = gpu_check(tmp_path, *arguments)
    assert done.returncode and message in done.stderr


def test_a_real_gpus_figures_are_judged_and_gaps_are_named(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_report import JOBS, Findings

    def figures(step, update):
        return {"step": step, "update": update, "peak": 1 << 30, "loss": 1.0}

    findings = Findings({"simulated": False, "facts": {}}, True, "")
    findings.rows = {job: figures(1.0, 0.1) for job in JOBS}
    findings.rows["full halfstep:precision=bf16"] = figures(1.1, 0.07)
    assert findings.is_sound()
    ours = tables_of(findings.markdown(1))[0]["halfstep:precision=bf16"]
    assert (ours[1], ours[3]) == ("1.10 (**missed**)", "0.70 (met)")
    del findings.rows["small halfstep:precision=bf16"]
    assert not findings.is_sound() and "**no figures** for `small halfstep" in findings.markdown(1)
