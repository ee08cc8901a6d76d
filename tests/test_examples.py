"""The examples and the benchmarks, run as their users would run them."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def command(script, *arguments):
    return [sys.executable, ROOT / script, *map(str, arguments)]


def run(script, *arguments):
    done = subprocess.run(command(script, *arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def table(lines):
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[2:]}


@pytest.mark.long
def test_a_killed_fine_tune_resumes_bit_for_bit(tmp_path):
    from safetensors.torch import load_file
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    # GPT-2 itself, with its dropout and tied head, at a size that needs no download.
    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    ByT5Tokenizer().save_pretrained(tmp_path / "base")
    options = ("--model", tmp_path / "base", "--steps", 60, "--learning-rate", 3e-3)

    whole = run("examples/finetune.py", tmp_path / "whole", *options)
    again = ("examples/finetune.py", tmp_path / "resumed", *options)
    with subprocess.Popen(command(*again), stdout=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("step 12 ") for line in first.stdout)
        first.kill()
    resumed = run(*again)

    assert 0 < len(resumed) <= 50
    assert resumed == whole[-len(resumed) :]
    assert float(whole[-1].split()[-1]) < 0.7 * float(whole[0].split()[-1])
    weights, expected = (
        load_file(tmp_path / name / "model/model.safetensors") for name in ("resumed", "whole")
    )
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    matrix = weights["transformer.h.0.mlp.c_fc.weight"]
    assert matrix.dtype is torch.float32
    assert not torch.equal(matrix, matrix.bfloat16().float())


@pytest.mark.long
def test_the_gans_moving_average_draws_the_whole_ring(tmp_path):
    lines = run("examples/gan.py", tmp_path / "average.pt")
    assert 0 < float(lines[-1].split()[3]) < 10  # the penalty, unscaled

    weights = torch.load(tmp_path / "average.pt")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    generator = nn.Sequential(
        nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
    ).requires_grad_(False)
    generator.load_state_dict(weights)
    points = generator(torch.randn(4000, 2, generator=torch.Generator().manual_seed(1)))
    assert (points.norm(dim=1) - 2).abs().median() < 0.2
    eighths = torch.atan2(*points.T).histc(8, -math.pi, math.pi) / len(points)
    assert eighths.min() > 0.05


def test_the_step_benchmark_trains_the_same_model_in_every_set_up():
    set_ups = ("stock", "stock:checkpoint", "halfstep:precision=bf16")
    rows = table(run("benchmarks/step.py", "tiny", *set_ups, "--rounds", 1, "--only", "time"))
    stock, checkpointed, ours = (float(rows[f"`{each}`"]["Last loss"]) for each in set_ups)
    assert checkpointed == stock
    assert ours == pytest.approx(stock, rel=0.002)
