"""Cases of `test_fsdp_trainers.py`: the Hugging Face trainer with `fsdp=True`."""

import math

import pytest
import torch
import torch.distributed as dist
import trl
from accelerate import DistributedType, PartialState
from datasets import Dataset
from integrations.small_models import (
    BAD,
    GOOD,
    PLAIN,
    PROMPTS,
    bits,
    letters,
    llama,
    qlora,
    with_ties,
)
from integrations.test_transformers import ReadsClipped, lora
from language import gpt, texts
from peft import PeftModel
from support import assert_same, relative_error, tolerance
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2LMHeadModel, Trainer, TrainingArguments

import halfstep
from halfstep.integrations.transformers import prepare_trainer

ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-3}
SAVING = {**ADAMW, "save_strategy": "steps", "save_steps": 2}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


def arguments(folder, kind=TrainingArguments, batch=8, config=None, **settings):
    """`batch` examples for each backward, on all ranks together."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        settings.update(fsdp=True, fsdp_config=config or {})
    made = kind(str(folder), per_device_train_batch_size=batch // ranks, **PLAIN | settings)
    if ranks > 1:  # Accelerate uses FSDP only for accelerators, and DDP in its place on CPUs
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return made


def trainer_for(model, folder="out", kind=Trainer, **settings):
    """Every step sees all the data, so its order does not matter."""
    settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5, **settings}
    data = [{"input_ids": row, "labels": row} for row in texts(16)]
    return kind(model, arguments(folder, **settings), train_dataset=data, eval_dataset=data)


def sft(folder="out", **settings):
    data = Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD})
    settings = arguments(folder, trl.SFTConfig, 4, **settings)
    return trl.SFTTrainer(with_ties(), settings, train_dataset=data, processing_class=letters())


def dpo(folder="out", **settings):
    data = Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD})
    parts = {"train_dataset": data, "processing_class": letters()}
    settings = arguments(folder, trl.DPOConfig, 4, **settings)
    return trl.DPOTrainer(with_ties(), with_ties(), settings, **parts)


def train(trainer, resume=None, **options):
    if trainer.args.fp16:
        options["scaler"] = halfstep.LossScaler(init_scale=64, growth_interval=3)
    run = prepare_trainer(trainer, **options)
    trainer.train(resume)
    return run


def outcome(trainer, weights, start):
    """How far the weights have moved, and the gradients' norms."""
    plain = {k.replace("._checkpoint_wrapped_module", ""): v for k, v in weights.items()}
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return {key: plain[key] - value for key, value in start.state_dict().items()}, norms


def write_references(folder):
    """From one process, in stock fp32."""
    builders = {
        "sgd": (lambda: trainer_for(gpt(), folder), gpt),
        "reads": (lambda: trainer_for(gpt(), folder, ReadsClipped), gpt),
        "adamw": (lambda: trainer_for(gpt(), folder, **ADAMW), gpt),
        "sft": (lambda: sft(folder), with_ties),
        "dpo": (lambda: dpo(folder, **SYNCED), with_ties),
    }
    for name, (build, start) in builders.items():
        (trainer := build()).train()
        torch.save(outcome(trainer, trainer.model.state_dict(), start()), folder / f"{name}.pt")


def assert_matches(name, trainer, weights, limit, start=gpt):
    (found, norms), (moved, expected) = outcome(trainer, weights, start()), torch.load(f"{name}.pt")
    assert relative_error(found, moved) < limit, relative_error(found, moved)
    assert norms == pytest.approx(expected, rel=limit)


def case_the_trainer_matches_one_process(rank):
    frugal = {"cpu_ram_efficient_loading": True, "activation_checkpointing": True}
    for name, settings, options, precision in [
        ("sgd", {}, {"precision": "fp32"}, "fp32"),
        ("sgd", {"bf16": True}, {"state": "compact", "memory": "min"}, "bf16"),
        ("sgd", {"fp16": True, "config": frugal}, {}, "fp16"),
        ("reads", {"fp16": True, "kind": ReadsClipped}, {"memory": "1GiB"}, "fp16"),
    ]:
        trainer = trainer_for(gpt(rank if "config" in settings else 0), **settings)
        weights = train(trainer, **options).export()
        assert_matches(name, trainer, weights, max(tolerance(precision), 1e-3))
        parts = [weight.to_local() for weight in trainer.model.parameters()]
        assert 2 * sum(map(torch.numel, parts)) == gpt().num_parameters()
        assert {part.element_size() for part in parts} == {4 if precision == "fp32" else 2}


def case_the_trainer_saves_masters_and_resumes(rank):
    for own, state, form in [("fp16", "exact", "SHARDED"), ("bf16", "compact", "FULL")]:
        settings = {own: True, "config": {"state_dict_type": f"{form}_STATE_DICT"}, **SAVING}
        trainer = trainer_for(gpt(0, dropout=0.1), form, eval_strategy="steps", **settings)
        run = train(trainer, state=state)
        other = trainer_for(gpt(1, dropout=0.1), eval_strategy="steps", **settings)
        resumed = train(other, f"{form}/checkpoint-2", state=state)
        assert_same(resumed.export(), weights := run.export())
        assert resumed.scaler.state_dict() == run.scaler.state_dict()
    other.save_model("final")
    dist.barrier()
    for folder in ("final", "FULL/checkpoint-4"):
        assert_same(GPT2LMHeadModel.from_pretrained(folder).state_dict(), weights)
    assert_same(torch.load("FULL/checkpoint-4/pytorch_model_fsdp.bin"), weights)


def case_the_trainer_resumes_lora_and_loads_the_best_model(rank):
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    settings = {"bf16": True, "eval_strategy": "steps", "eval_steps": 2, **SAVING}
    first = train(trainer_for(lora(), "lora", **settings, **best)).export()
    last = train(trainer_for(lora(), **settings), "lora/checkpoint-2").export()
    dist.barrier()
    for step, weights in ((2, first), (4, last)):
        saved = PeftModel.from_pretrained(gpt(), f"lora/checkpoint-{step}").state_dict()
        adapters = [key for key in saved if "lora_" in key]
        assert_same([weights[key] for key in adapters], [saved[key] for key in adapters])
    assert relative_error(first, last) > 0


def case_the_trainer_resumes_qlora(rank):
    def trained(folder, resume=None):
        first = rank == 0 and qlora(f"base-{folder}", "bfloat16")  # only that rank writes the base
        dist.barrier()
        model, _ = first or qlora(f"base-{folder}", "bfloat16")
        codes = bits(model.state_dict(), lambda key: key.endswith("base_layer.weight"))
        weights = train(trainer_for(model, folder, bf16=True, **SAVING), resume).export()
        assert bits(weights, codes.__contains__) == codes
        assert all(value.any() for key, value in weights.items() if "lora_B" in key)
        return bits(weights)

    assert trained("qlora") == trained("out", "qlora/checkpoint-2")


def case_a_quantised_layers_trained_bias_is_refused_in_a_16_bit_unit(rank):
    first = rank == 0 and qlora("base-bias", "uint8", bias="all")
    dist.barrier()
    model, _ = first or qlora("base-bias", "uint8", bias="all")
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"several dtypes.*'-mixed' precision"):
        halfstep.prepare(model, precision="bf16")
    assert {w.dtype for w in model.parameters() if w.requires_grad} == {torch.float32}


def case_the_trainers_checkpoints_move_to_and_from_stock(rank):
    train(trainer_for(gpt(), "ours", bf16=True, **SAVING))
    (stock := trainer_for(gpt(1), **ADAMW)).train("ours/checkpoint-2")
    weights = {key: value.full_tensor() for key, value in stock.model.state_dict().items()}
    assert_matches("adamw", stock, weights, 0.05)
    trainer_for(gpt(), "stock", **SAVING).train()
    run = train(trainer := trainer_for(gpt(2), fp16=True, **ADAMW), "stock/checkpoint-2")
    assert_matches("adamw", trainer, run.export(), 0.05)


def case_trl_matches_one_process(rank):
    for build, settings in ((sft, {}), (dpo, SYNCED)):
        run = train(trainer := build(bf16=True, **settings), state="compact")
        assert_matches(build.__name__, trainer, run.export(), 0.05, with_ties)
    first = trainer.state.log_history[0]
    assert (first["rewards/chosen"], first["loss"]) == (0, pytest.approx(math.log(2)))


def case_the_trainer_refuses_before_it_shards(rank):
    for settings, options, words in [
        ({"config": {"cpu_offload": True}}, {}, "cpu_offload"),
        ({"torch_compile": True}, {}, "each block"),
        ({}, {"offload": "spill"}, "offload="),
        ({"bf16": True}, {"precision": "fp16"}, "contradicts"),
        ({}, {"memory": "lots"}, "memory"),
    ]:
        trainer = trainer_for(model := llama(), **settings)
        with pytest.raises(ValueError, match=words):
            prepare_trainer(trainer, **options)
        assert type(model) is type(llama()) and model.dtype is torch.float32
    trainer.evaluate()
    with pytest.raises(ValueError, match="right after building"):
        prepare_trainer(trainer)
    run = prepare_trainer(trainer := trainer_for(gpt(), optim="adafactor"))
    with pytest.raises(TypeError, match="use Adam"):
        trainer.train()
    with pytest.raises(RuntimeError, match=r"Use export\(\)"):
        run.detach()
