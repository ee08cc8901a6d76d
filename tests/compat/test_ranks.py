"""Programs for two processes, under torchrun and `halfstep run`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same

ROOT = Path(__file__).parents[2]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
RUN = "-m halfstep run"

pytestmark = pytest.mark.slow


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
def test_apexs_parallel_package():
    checks = Path(__file__).with_name("two_ranks.py")
    assert python(*TORCHRUN.split(), *RUN.split(), checks).count("checked") == 2


@pytest.mark.long
def test_the_example_resumes_and_ends_within_one_percent_of_o0(tmp_path):
    def train(level, steps):
        options = (tmp_path / level, "--opt-level", level, "--steps", steps)
        return python(*RUN.split(), *TORCHRUN.split(), ROOT / "examples/apex_style.py", *options)

    train("O2", 100)
    reports = [train(level, 200) for level in ("O0", "O2")]
    assert "steps 100 to 200" in reports[-1]
    exact, mixed = (float(report.split()[-1]) for report in reports)
    assert exact < 0.3
    assert mixed == pytest.approx(exact, rel=0.01)


@pytest.mark.long
def test_the_memory_flag_reaches_torchruns_workers_and_changes_no_bit(tmp_path):
    def train(name, *flag):
        program = ROOT / "examples/apex_style.py", tmp_path / name, "--steps", 10
        python(*RUN.split(), *flag, *TORCHRUN.split(), *program)
        return torch.load(tmp_path / name)

    assert_same(train("recomputed", "--memory", "1GiB"), train("plain"))
    with pytest.raises(AssertionError, match="KiB cannot be met"):
        train("refused", "--memory", "2KiB")


@pytest.mark.long
def test_the_benchmark_trains_one_model_at_every_level():
    table = python(ROOT / "benchmarks/apex_step.py", "tiny", "--rounds", 1).splitlines()
    exact, *mixed = (float(row.split("|")[-2]) for row in table[-3:])
    assert mixed == pytest.approx([exact, exact], rel=0.002)
