"""Each example of an engine or a trainer learns."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def assert_learns(output):
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step ")]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.long
def test_on_two_ranks(engine, tmp_path):
    assert_learns(torchrun(2, EXAMPLES / "ranks.py", engine, tmp_path / "saved").stdout)
    assert (tmp_path / "saved").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would start NCCL in this process")
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_on_one_rank(engine, tmp_path, monkeypatch, capsys):
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", partial(dist.init_process_group, **alone))
    monkeypatch.setattr(sys, "argv", ["ranks.py", engine, str(tmp_path / "saved")])
    try:
        runpy.run_path(str(EXAMPLES / "ranks.py"))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert_learns(capsys.readouterr().out)
    assert (tmp_path / "saved").exists()


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:::peft")
@pytest.mark.parametrize(
    "command",
    ["compiled.py aot_eager", "with_lightning.py", "with_trainer.py .", "with_accelerate.py"],
)
def test_in_one_process(command, tmp_path, monkeypatch, capsys):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # one is shared by a whole process
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]))
    torch.compiler.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
    assert_learns(capsys.readouterr().out)
