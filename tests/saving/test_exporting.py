"""Others' libraries read what `export(path)` writes, and a failure leaves the old files whole."""

import copy
import json
import os
import signal

import pytest
import torch
from support import assert_same, full_run, mlp, prepare, python, train
from torch import nn

from halfstep.saving import tensor_files

load_file = pytest.importorskip("safetensors.torch").load_file
IDS = torch.arange(12).view(1, 12)


def load_folder(folder):
    places = json.loads((folder / tensor_files.INDEX).read_text())["weight_map"]
    return {key: load_file(folder / name)[key] for key, name in places.items()}


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_file_and_a_folder_hold_the_weights(dtype, tmp_path):
    run, model = full_run("bf16")
    train(run, model, range(2))
    expected = run.export()
    for key, weight in model.named_parameters():
        expected[key] = (weight.detach() if weight.dtype is dtype else expected[key]).to(
            "cpu", dtype
        )
    assert run.export(tmp_path / "a.safetensors", dtype=dtype) is None
    run.export(str(tmp_path / "new" / "b"), dtype=dtype)
    for found in (load_file(tmp_path / "a.safetensors"), load_folder(tmp_path / "new" / "b")):
        assert_same({key: found[key] for key in expected}, dict(expected))
    assert_same(run.export(dtype=dtype), expected)


def test_ties_strides_odd_dtypes_and_lists(tmp_path):
    model = nn.Sequential(nn.Embedding(700, 800), nn.Linear(800, 700), nn.Conv2d(3, 5, 3))
    model[1].weight = model[0].weight
    model[2].to(memory_format=torch.channels_last)
    model.register_buffer("mask", torch.tensor([True, False, True]))
    model.register_buffer("phase", torch.tensor([1 + 2j]).conj())
    model.register_buffer("none", torch.empty(0, 2))
    model.wide = nn.Parameter(torch.tensor(0.1, dtype=torch.float64))
    pair = nn.ModuleList([model, mlp()])
    plain = copy.deepcopy(pair)
    run = prepare(list(pair), torch.optim.SGD(pair.parameters()), "bf16")
    run.export(tmp_path / "both.safetensors")
    run.export(tmp_path)
    same = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(load_file(tmp_path / "both.safetensors"), plain.state_dict(), **same)
    torch.testing.assert_close(load_folder(tmp_path / "0"), plain[0].state_dict(), **same)


def test_new_shards_replace_all_the_old_weights_and_nothing_else(tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "notes.txt").touch()
    for value, limit, count in [(1, 40, 3), (2, 40, 3), (3, 80, 2)]:
        tensors = {key: torch.full([10], value * 1.0, device="cpu") for key in "abc"}
        with tensor_files.staging(tmp_path) as stage:
            tensor_files.write_shards(stage, tmp_path, tensors, limit=limit)
        assert_same(load_folder(tmp_path), tensors)
        assert len(list(tmp_path.glob("*.safetensors"))) == count
        assert len(list(tmp_path.iterdir())) == count + 2


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
@pytest.mark.parametrize("name", ["", pytest.param("m.safetensors", marks=pytest.mark.long)])
def test_a_killed_export_leaves_the_old_files(name, tmp_path):
    prepare(mlp()).export(tmp_path / name)
    old = contents(tmp_path)
    code = """
        import resource, signal, sys, torch, halfstep

        run = halfstep.prepare(torch.nn.Linear(1000, 1000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        run.export(sys.argv[1])
    """
    assert python(code, tmp_path / name, check=False).returncode == -signal.SIGXFSZ
    assert {key: value for key, value in contents(tmp_path).items() if key[0] != "."} == old


class WithNotes(nn.Linear):
    def get_extra_state(self):
        return "notes"


def huge():
    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, 1e5)
    return model


@pytest.mark.parametrize(
    ("make", "name", "dtype", "message"),
    [
        (huge, "", torch.float16, "'bias' holds values beyond fp16"),
        (huge, "m.safetensors", torch.float16, "'bias' holds values beyond fp16"),
        (lambda: WithNotes(2, 2), "", torch.float32, "cannot hold '_extra_state'"),
        (mlp, "", torch.int8, "dtype must be"),
        (mlp, "", "bf16", "dtype must be"),
        (mlp, "model.pt", torch.float32, "another format"),
        (mlp, tensor_files.INDEX, torch.float32, "is a file"),
    ],
)
def test_bad_input_changes_no_file(make, name, dtype, message, tmp_path):
    for each in ("", "m.safetensors"):
        prepare(mlp()).export(tmp_path / each)
    old, run = contents(tmp_path), prepare(make(), None, "fp32")
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        run.export(tmp_path / name, dtype=dtype)
    assert contents(tmp_path) == old
    assert len(list(tmp_path.iterdir())) == len(old)


def language_model(family="Llama", **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def trained_and_exported(model, folder, dtype=torch.float32):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    run = prepare(model, torch.optim.AdamW(trained, 0.05), "fp32")
    for _ in range(2):
        run.backward(model(input_ids=IDS, labels=IDS).loss)
        run.step()
    run.export(folder, dtype=dtype)
    return run


def from_pretrained(folder):
    from transformers import AutoModelForCausalLM

    model, told = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(told.values())
    return model


@pytest.mark.parametrize(
    ("family", "tied", "dtype"),
    [
        ("Llama", True, torch.bfloat16),
        ("Llama", False, torch.float32),
        pytest.param("Mixtral", False, torch.float32, marks=pytest.mark.long),
    ],
)
def test_from_pretrained_reads_a_folder(family, tied, dtype, tmp_path):
    model = language_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    run = trained_and_exported(model, tmp_path, dtype)
    found = from_pretrained(tmp_path)
    assert_same(found.state_dict(), run.export(dtype=dtype))
    assert (found.lm_head.weight is found.model.embed_tokens.weight) == tied
    assert ("lm_head.weight" in load_folder(tmp_path)) != tied


@pytest.mark.filterwarnings("ignore:Unmerge result")
@pytest.mark.parametrize(
    ("method", "settings", "inject"),
    [
        ("Lora", {"target_modules": "all-linear"}, True),
        ("Lora", {"init_lora_weights": "pissa", "modules_to_save": ["lm_head"]}, False),
        pytest.param("IA3", {}, False, marks=pytest.mark.long),
    ],
)
def test_an_adapter_is_written_beside_its_base(method, settings, inject, tmp_path):
    peft = pytest.importorskip("peft")
    config, model = getattr(peft, f"{method}Config")(**settings), language_model()
    before = model(IDS).logits
    if inject:
        peft.inject_adapter_in_model(config, model)
    else:
        model = peft.get_peft_model(model, config)
    run = trained_and_exported(model, tmp_path)
    run.detach()
    expected = model(input_ids=IDS).logits
    assert (expected - before).abs().max() > 0.01
    torch.testing.assert_close(from_pretrained(tmp_path)(IDS).logits, expected)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        prepare(language_model()).export(tmp_path)
    if not inject:
        run = prepare(model, None, "fp32")
        model.merge_adapter()
        with pytest.raises(ValueError, match="would be added again"):
            run.export(tmp_path)
        model.unmerge_adapter()
        model.merge_and_unload()
        run.export(tmp_path / "merged")
        torch.testing.assert_close(from_pretrained(tmp_path / "merged")(IDS).logits, expected)


@pytest.mark.long
def test_peft_reads_the_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model(), peft.LoraConfig(use_dora=True))
    trained_and_exported(model, tmp_path).detach()
    found = peft.PeftModel.from_pretrained(language_model(), tmp_path)
    torch.testing.assert_close(found(IDS).logits, model(IDS).logits)


def test_a_learned_prompt_is_exported_from_its_masters(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(language_model(), config)
    weight = model.prompt_encoder["default"].embedding.weight
    expected = weight.detach().cpu().clone()
    prepare(model, torch.optim.SGD([weight]), "bf16").export(tmp_path)
    assert_same(load_file(tmp_path / "adapter_model.safetensors")["prompt_embeddings"], expected)
    assert model.prompt_encoder["default"].embedding.weight is weight
