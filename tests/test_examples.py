"""The examples and the benchmarks, run as their users would run them."""

import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launching import torchrun
from memory.watching import allocator_peak
from support import assert_same
from torch import nn

import halfstep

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
@pytest.mark.skipif(not halfstep.internals.can_swap_memory(), reason="this torch cannot offload")
def test_the_fine_tune_in_little_memory_resumes_and_exports_what_a_roomy_one_does(tmp_path):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=384, num_hidden_layers=8, **sizes)).bfloat16()
    base.save_pretrained(tmp_path / "base")
    ByT5Tokenizer().save_pretrained(tmp_path / "base")
    assert 7 * base.num_parameters() > 8 * 2**20
    example = "examples/small_memory.py", ROOT / "README.md"
    options = "--model", tmp_path / "base", "--tokens", 32, "--steps", 8, "--save-every", 2
    options += "--learning-rate", 3e-3

    whole = run(*example, tmp_path / "whole", *options, "--memory", "1GiB")
    again = *example, tmp_path / "resumed", *options, "--memory", "8MiB"
    with subprocess.Popen(command(*again), stdout=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("step 2 ") for line in first.stdout)
        first.kill()
    whole, resumed = ([x for x in each if x.startswith("step")] for each in (whole, run(*again)))

    assert 0 < len(resumed) < len(whole) and resumed == whole[-len(resumed) :]
    assert float(whole[-1].split()[3]) < 0.9 * math.log(384)
    found, expected = (
        LlamaForCausalLM.from_pretrained(tmp_path / name / "model").state_dict()
        for name in ("resumed", "whole")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(found["lm_head.weight"], base.lm_head.weight)


@pytest.mark.long
@pytest.mark.skipif(not halfstep.internals.can_swap_memory(), reason="this torch cannot offload")
def test_the_job_benchmark_finds_the_same_weights_in_less_memory(tmp_path):
    sizes = "--width", 256, "--depth", 12, "--vocabulary", 1024, "--tokens", 16, "--steps", 2
    rows = table(run("benchmarks/job.py", "24MiB", *sizes, "--folder", tmp_path))
    train = rows["Peak of train, MiB"]
    assert float(train["In 24MiB"]) < 0.7 * float(train["In memory"])
    assert not list(tmp_path.iterdir())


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


def ordinary_loop_in_stock_torch(folder):
    """The example without its import, and with the line that its comment gives for the two."""
    lines = (ROOT / "examples/ordinary_loop.py").read_text().splitlines()
    lines.remove("import halfstep")
    at = next(i for i, line in enumerate(lines) if line.startswith("run = halfstep.prepare("))
    assert lines[at + 1] == "scaler = run.scaler"
    lines[at : at + 2] = [lines[at - 1].partition(": ")[2]]
    (script := folder / "stock.py").write_text("\n".join(lines))
    return script


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_the_ordinary_loop_learns_like_fp32_and_resumes(dtype, tmp_path, monkeypatch, capsys):
    def final_loss(script, name, *options):
        arguments = script, tmp_path / name, "--width", 64, "--steps", 80, "--micro-batches", 2
        monkeypatch.setattr(sys, "argv", list(map(str, (*arguments, *options))))
        names = runpy.run_path(str(script))
        assert ("halfstep" in names) == (script is ours)
        return float(capsys.readouterr().out.split()[-1])

    ours, stock = ROOT / "examples/ordinary_loop.py", ordinary_loop_in_stock_torch(tmp_path)
    expected = final_loss(stock, "fp32", "--dtype", "float32")
    assert expected < 0.7 * math.log(128)
    assert final_loss(ours, "whole", "--dtype", dtype) == pytest.approx(expected, rel=0.01)

    for name, first in (("resumed", ours), ("adopted", stock))[: 1 + (dtype == "float16")]:
        final_loss(first, name, "--dtype", dtype, "--stop-at", 6)
        assert final_loss(ours, name, "--dtype", dtype) == pytest.approx(expected, rel=0.01)
    found, whole = (torch.load(tmp_path / name) for name in ("resumed", "whole"))
    assert_same(found, whole)
    assert whole["model"]["head.weight"].dtype is getattr(torch, dtype)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_ordinary_loop_has_the_peak_of_the_bare_one(dtype, tmp_path, monkeypatch, capsys):
    def peak(script, name, dtype):
        arguments = script, tmp_path / name, "--dtype", dtype, "--steps", 2, "--micro-batches", 2
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        return allocator_peak(lambda: runpy.run_path(str(script)))

    ours, bare = ROOT / "examples/ordinary_loop.py", tmp_path / "bare.py"
    text = ours.read_text().replace("precision=dtype)", "precision=dtype, clip_norm=1.0)")
    text = text.replace("scaler.scale(loss).backward()", "run.backward(loss)")
    start, end = text.index("scaler.unscale_"), text.index("\n\n    if rank == 0 and step")
    bare.write_text(f"{text[:start]}norm = torch.tensor(run.step().grad_norm){text[end:]}")
    found, expected = peak(ours, "ours", dtype), peak(bare, "bare", dtype)
    stock = peak(ordinary_loop_in_stock_torch(tmp_path), "stock", "float32")
    capsys.readouterr()
    print(f"peak bytes in {dtype}: {found}; bare: {expected}; stock in fp32: {stock}")
    assert found < 1.01 * expected and found < stock


@pytest.mark.long
def test_the_ordinary_loop_on_two_ranks_learns_like_one_process_in_fp32(tmp_path):
    options = "--width", 32, "--steps", 60
    stock = ordinary_loop_in_stock_torch(tmp_path)
    expected = run(stock, tmp_path / "fp32", *options, "--dtype", "float32")
    for stop in (30, 60):
        arguments = tmp_path / "ours", *options, "--dtype", "float16", "--stop-at", stop
        found = torchrun(2, ROOT / "examples/ordinary_loop.py", *arguments).stdout.splitlines()
    assert found[0].startswith("step 30 ")
    assert float(found[-1].split()[-1]) == pytest.approx(float(expected[-1].split()[-1]), rel=0.01)


def test_the_step_benchmark_trains_the_same_model_in_every_set_up():
    set_ups = ("stock", "stock:checkpoint", "halfstep:precision=bf16")
    rows = table(run("benchmarks/step.py", "tiny", *set_ups, "--rounds", 1, "--only", "time"))
    stock, checkpointed, ours = (float(rows[f"`{each}`"]["First timed loss"]) for each in set_ups)
    assert checkpointed == stock
    assert ours == pytest.approx(stock, rel=0.002)
