"""The code of docs/recipes.md, run as it stands, against the same jobs in fp32 without halfstep."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from integrations.quantised_jobs import logits_of
from integrations.small_models import letters, llama
from markdown_it import MarkdownIt
from peft import PeftModel
from support import assert_same, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::peft", "ignore:::trl", "ignore:::bitsandbytes"),
]
PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
PROMPTS = ["two and two", "the sky is", "cats like", "water is"]
GOOD = [" make four", " blue by day", " warm milk", " wet"]
BAD = [" are 22", " a fish", " tax law", " dry as dust"]


def blocks():
    """The page's code, by the heading above it."""
    parsed, found = MarkdownIt().parse(PAGE.read_text(encoding="utf-8")), []
    for index, token in enumerate(parsed):
        if token.type == "heading_open":
            heading = parsed[index + 1].content
        elif token.type == "fence":
            found.append((heading, token.content))
    assert len(dict(found)) == len(found)
    return dict(found)


def follow(heading, names, edits=()):
    """Returns `names`, with those that the code has defined."""
    code = blocks()[heading]
    for pattern, replacement in edits:
        code, count = re.subn(pattern, replacement, code)
        assert count, pattern
    exec(compile(code, f"{PAGE}#{heading}", "exec"), names)
    return names


IN_FP32 = [(r"\nprepare_trainer\(.*", ""), ("use_cpu=", "bf16=False, use_cpu=")]


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained("base")
    letters().save_pretrained("base")
    return {
        "name": "base",
        "examples": Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD}),
        "pairs": Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}),
    }


@pytest.mark.parametrize(
    ("heading", "folder"), [("Supervised fine-tuning", "sft/final"), ("DPO", "dpo/final")]
)
def test_trl(heading, folder, given):
    def learnt(edits=()):
        trainer = follow(heading, {**given}, edits)["trainer"]
        saved, start = AutoModelForCausalLM.from_pretrained(folder), llama()
        assert saved.dtype is torch.float32
        assert AutoTokenizer.from_pretrained(folder).get_vocab() == letters().get_vocab()
        return logits_of(saved) - logits_of(start), trainer

    (found, trainer), (expected, stock) = learnt(), learnt(IN_FP32)
    assert (trainer.model.dtype, stock.model.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(found, expected) < 0.1
    if heading == "DPO":
        assert trainer.ref_model.dtype is torch.bfloat16


def test_qlora(given):
    pytest.importorskip("bitsandbytes")
    exact = [("compute_dtype=torch.bfloat16", "compute_dtype=torch.float32")]
    stock = follow("Training the adapter", {**given}, IN_FP32 + exact)
    expected = logits_of(stock["trainer"].model.cpu())
    names = follow("Merging it", follow("Training the adapter", given))
    assert names["trainer"].model.get_input_embeddings().weight.dtype is torch.bfloat16

    def base(**options):
        return AutoModelForCausalLM.from_pretrained("base", device_map="cpu", **options)

    four_bits = {"quantization_config": stock["four_bits"]}
    start, found = logits_of(base(**four_bits)), logits_of(names["model"])

    def error(logits, expected):
        return relative_error(logits - start, expected - start)

    assert error(found, expected) < 0.1
    unmerged = logits_of(PeftModel.from_pretrained(base(**four_bits), "qlora/adapter"))
    assert error(found, unmerged) < 1e-3
    assert not hasattr(names["model"].config, "quantization_config")
    assert AutoTokenizer.from_pretrained("qlora/merged").get_vocab() == letters().get_vocab()
    for other in (base(**four_bits), base()):  # the shorter ways
        merged = PeftModel.from_pretrained(other, "qlora/adapter").merge_and_unload()
        assert error(logits_of(merged), unmerged) > 0.5


def test_qlora_on_a_base_that_is_published_in_bf16(given):
    pytest.importorskip("bitsandbytes")
    llama().bfloat16().save_pretrained("base")
    names = follow("Merging it", follow("Training the adapter", given))
    assert {weight.dtype for weight in names["model"].parameters()} == {torch.float32}
    assert relative_error(logits_of(names["model"]), logits_of(names["trainer"].model.cpu())) < 0.02


def test_diffusers(tmp_path, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    monkeypatch.chdir(tmp_path)
    batches = torch.linspace(-1, 1, 16).mul(torch.rand(8, 2, 3, 16, 1) * 2 - 1)
    torch.manual_seed(0)
    names = follow("Training with a moving average", {"batches": batches})
    follow("Saving a pipeline", names)
    device, scheduler = names["device"], diffusers.DDPMScheduler(1000)

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel.from_config(names["unet"].config).to(device)
    start, average = copy.deepcopy(unet), copy.deepcopy(unet).requires_grad_(False)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-3)
    for step, images in enumerate(batches.to(device)):
        noise, times = torch.randn_like(images), torch.randint(1000, (2,), device=device)
        F.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), unet.parameters(), strict=True):
            mean.lerp_(weight.detach(), 1 - (1 + step) / (10 + step))

    @torch.no_grad()
    def learnt(model):
        return model(noise, times).sample - start(noise, times).sample

    loaded = names["pipeline"].unet
    assert_same(loaded.state_dict(), names["average"].state_dict())
    assert relative_error(learnt(loaded), learnt(average)) < 0.02
    assert [picture.size for picture in names["pictures"]] == [(16, 16)] * 2

    assert names["unet"].dtype is torch.bfloat16
    masters = names["run"].export()
    names["run"].detach()
    follow("Saving a pipeline", names, [("unet=average", "unet=unet")])
    assert_same(names["pipeline"].unet.state_dict(), masters)
    assert relative_error(learnt(names["pipeline"].unet), learnt(unet)) < 0.02
    assert relative_error(learnt(average), learnt(unet)) > 0.04


def test_every_block_is_run():
    source = Path(__file__).read_text(encoding="utf-8")
    assert [heading for heading in blocks() if f'"{heading}"' not in source] == []
