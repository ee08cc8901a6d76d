"""`halfstep plan`, held against real runs of the models whose configs it reads."""

import json
import os
import sys

import pytest
import torch
from memory.watching import allocator_peak
from support import python

import halfstep
from halfstep.cli import main
from halfstep.cli.depths import Stacks
from halfstep.cli.pretrained import Pretrained

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA = {"model_type": "llama", **SIZES}


def folder_with(path, settings):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(settings))
    return str(path)


def planned(capsys, model, *flags):
    assert main(["plan", str(model), "--json", "--device", "cpu", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    assert main(["plan", "--tokens", "8", *map(str, arguments)]) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("halfstep: ") and err.count("\n") == 1
    return err


@pytest.mark.parametrize(
    "flags",
    [
        (),
        pytest.param(("--micro-batches", 2), marks=pytest.mark.long),
        pytest.param(("--lora", 4), marks=pytest.mark.long),
    ],
)
def test_the_printed_program_trains_the_largest_batch_within_the_memory(flags, tmp_path, capsys):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    found = planned(capsys, tmp_path, "--tokens", 64, "--memory", "52MiB", *flags)
    stock, *_, recomputed = found["set_ups"][:5]
    batch = recomputed["largest_batch"]
    assert batch > stock["largest_batch"]

    def train():
        exec("\n".join(found["code"]), names := {})
        for _ in range(3):
            for _ in range(found["micro_batches"]):
                ids = torch.randint(512, (batch, 64))
                names["run"].backward(names["model"](ids, labels=ids, use_cache=False).loss)
            names["run"].step()

    assert 0.75 * found["budget"] < allocator_peak(train) <= found["budget"] < 52 * 2**20


@pytest.mark.long
@pytest.mark.skipif(not halfstep.internals.can_swap_memory(), reason="this torch cannot offload")
def test_a_model_that_fits_only_offloaded_trains_its_largest_batch(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 12})
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    found = planned(capsys, "base", "--tokens", 64, "--memory", "48MiB")
    assert [row["fits"] for row in found["set_ups"]] == [False] * 6 + [True]
    exec("\n".join(found["code"]), names := {})
    for _ in range(2):
        ids = torch.randint(512, (found["set_ups"][-1]["largest_batch"], 64))
        names["run"].backward(names["model"](ids, labels=ids, use_cache=False).loss)
        names["run"].step()
    with pytest.raises(torch.OutOfMemoryError):
        ids = ids.repeat(2, 1)
        names["run"].backward(names["model"](ids, labels=ids, use_cache=False).loss)


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "tokens", "memory", "depths"),
    [
        ({}, 16, "min", (5, 6)),
        ({"vocab_size": 32768}, 128, None, (2, 3)),  # the peak moves from the loss to the update
        ({"model_type": "gemma2", "head_dim": 32, "sliding_window": 64}, 512, "min", (6, 8)),
    ],
)
def test_shallow_plans_extend_to_that_of_the_whole_model(
    settings, tokens, memory, depths, tmp_path
):
    folder = folder_with(tmp_path, LLAMA | {"num_hidden_layers": 16} | settings)
    subject = Pretrained(folder, tokens, None)
    model, stacks = subject.model, Stacks(subject.model)

    def plan():
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"precision": "bf16", "memory": memory}
        return halfstep.plan(model, subject.closure(1), optimizer, **options)

    assert stacks.depths(recomputed=bool(memory)) == depths
    extended, whole = stacks.extended(plan, depths), plan()
    assert extended.bytes == whole.bytes
    assert extended.peak == pytest.approx(whole.peak, rel=0.005)


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "architecture"),
    [
        ({"model_type": "bert", **SIZES}, "BertForMaskedLM"),
        (
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"], **SIZES},
            "BertForSequenceClassification",
        ),
        (
            {"model_type": "t5", "d_model": 32, "num_layers": 1, "decoder_start_token_id": 0},
            "T5ForConditionalGeneration",
        ),
    ],
)
def test_the_model_is_of_the_checkpoints_kind(settings, architecture, tmp_path, capsys):
    found = planned(capsys, folder_with(tmp_path, settings), "--tokens", 16)
    assert found["architecture"] == architecture
    assert found["set_ups"][0]["bytes"]["gradients"] == 4 * found["parameters"]


def test_the_table_says_when_nothing_fits_and_runs_no_code_of_the_model(tmp_path, capsys):
    foreign = {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "someone/kernel",
        "num_hidden_layers": 1,
    }
    folder = folder_with(tmp_path / "[bold]\x1b[31m", LLAMA | foreign)
    with open(os.path.join(folder, "own.py"), "w") as file:
        file.write(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert main(["plan", folder, "--tokens", "8", "--device", "CUDA", "--memory", "1 gb"]) == 0
    out = capsys.readouterr().out
    assert r"[bold]\x1b[31m: LlamaForCausalLM" in out and "\x1b" not in out
    assert "No set-up of halfstep fits" in out and "leaves out the config's attn_impl" in out
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_has_saved_is_read(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    assert Pretrained(str(tmp_path), 8, None).model.config.hidden_size == 128


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([1], 'has no "model_type"'),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
        ({"model_type": "vit"}, "not a text model"),
        ({"model_type": "whisper"}, "not a text model"),
        ({"model_type": "gpt2", "n_positions": 4}, "--tokens 4 or fewer"),
        (LLAMA | {"hidden_size": "wide"}, "cannot build a model"),
        (LLAMA | {"num_key_value_heads": 3}, "config"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "is quantised"),
    ],
)
def test_a_bad_config_gets_one_line(settings, words, tmp_path, capsys):
    assert words in refusal(capsys, folder_with(tmp_path, settings))


def test_other_bad_input_gets_one_line(tmp_path, capsys, monkeypatch):
    assert "has no config.json" in refusal(capsys, tmp_path)
    assert "neither a folder" in refusal(capsys, tmp_path / "missing")
    (tmp_path / "config.json").write_text("{")
    assert "is not JSON" in refusal(capsys, tmp_path)
    assert "cpu or cuda" in refusal(capsys, tmp_path, "--device", "tpu")
    assert "--memory '24' is ambiguous" in refusal(capsys, tmp_path, "--memory", "24")
    assert "at most" in refusal(capsys, tmp_path, "--batch", 10**9)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install 'halfstep[peft]'" in refusal(capsys, tmp_path, "--lora", 4)


@pytest.mark.long
def test_a_name_that_cannot_be_fetched_gets_one_line():
    python("""
        import contextlib, io, os
        os.environ["HF_HUB_OFFLINE"] = "1"
        from halfstep.cli import main

        with contextlib.redirect_stderr(io.StringIO()) as err:
            assert main(["plan", "nobody/nothing", "--tokens", "8"]) == 1
        assert "cannot be fetched" in err.getvalue() and err.getvalue().count("\\n") == 1
    """)
