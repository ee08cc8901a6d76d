"""A Hugging Face trainer whose own `bf16` or `fp16` is on."""

import pytest
import torch
from accelerate.utils import GradScalerKwargs
from integrations.test_transformers import trainer_for
from language import gpt, texts
from logits.heads import NEVER_WHOLE, verdict
from support import assert_same, relative_error, tolerance
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import halfstep
from halfstep.integrations.transformers import prepare_trainer

SHORT = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
EXAMPLES = [{"input_ids": row, "labels": row} for row in texts(4)]


def movement(weights):
    return {key: weights[key] - start for key, start in gpt().state_dict().items()}


def computes_in(model, call=None):
    """The dtypes of a product in the model, and of the model's output."""
    seen = []
    layer = model.transformer.h[0].mlp.c_fc
    with layer.register_forward_hook(lambda *given: seen.append(given[-1].dtype)):
        logits = model(texts(1)).logits if call is None else call()
    return seen[0], getattr(logits, "dtype", None)


@pytest.mark.parametrize(
    ("own", "given", "meant"),
    [
        ("bf16", {}, "bf16-mixed"),
        ("bf16", {"state": "compact"}, "bf16"),
        ("fp16", {}, "fp16-mixed"),
        ("fp16", {"precision": halfstep.Policy("fp16", "fp16")}, "fp16"),
    ],
)
def test_it_trains_as_if_halfstep_alone_had_been_told(own, given, meant, tmp_path):
    def trained(options, **settings):
        trainer = trainer_for(gpt(), tmp_path, **SHORT, **settings)
        trainer.evaluate(EXAMPLES)  # Accelerate wraps the model
        run = None if options is None else prepare_trainer(trainer, **options)
        trainer.train()
        weights = run.export() if run else trainer.model.state_dict()
        return movement(weights), trainer.state.log_history[0]["grad_norm"]

    found, exact = trained(given, **{own: True}), trained(None)
    assert_same(found, trained({**given, "precision": meant}))
    assert 0 < relative_error(found[0], exact[0]) < tolerance(own)
    assert found[1] == pytest.approx(exact[1], rel=tolerance(own))


def test_logits_stay_deferred(tmp_path):
    sizes = {"vocab_size": 8192, "n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": 32}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
    settings = {"per_device_train_batch_size": 16, "use_cpu": True, "bf16": True, **SHORT}
    trainer = Trainer(model, TrainingArguments(tmp_path, **settings), train_dataset=EXAMPLES * 4)
    run = prepare_trainer(trainer)
    trainer.train()
    assert verdict(run) == NEVER_WHOLE and "_original_forward" not in vars(model)


def test_accelerates_settings_are_adopted_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    trainer = trainer_for(gpt(), tmp_path, **SHORT)
    with pytest.raises(ValueError, match=r"contradicts.*mixed_precision='fp16'.*'no'"):
        prepare_trainer(trainer, precision="bf16")
    trainer.accelerator.scaler_handler = GradScalerKwargs(init_scale=32.0)
    assert prepare_trainer(trainer).scaler.get_scale() == 32
    assert computes_in(trainer.model)[0] is torch.float16


def test_the_trainers_other_models_keep_its_autocast(tmp_path):
    trainer = trainer_for(gpt(), tmp_path, bf16=True)
    prepare_trainer(trainer)
    judge = trainer.accelerator.prepare_model(gpt(1), evaluation_mode=True)
    assert computes_in(judge) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("was_wrapped", [False, True])
def test_after_detach_the_trainer_goes_on_in_its_own_precision(was_wrapped, tmp_path):
    trainer, stock = (trainer_for(gpt(), tmp_path, bf16=True, **SHORT) for _ in range(2))
    for _ in range(2 * was_wrapped):
        trainer.accelerator.prepare_model(trainer.model)
    before = [set(vars(each)) for each in (trainer, trainer.accelerator)]
    run = prepare_trainer(trainer, precision="bf16")
    added = [set(vars(e)) - b for e, b in zip((trainer, trainer.accelerator), before, strict=True)]
    trainer.train()
    run.detach()
    assert all(added) and not set().union(*added) & {*vars(trainer), *vars(trainer.accelerator)}
    stock.model.load_state_dict(trainer.model.state_dict())
    for each in (trainer, stock):
        assert computes_in(each.model, each.train)[0] is torch.bfloat16
    assert_same(trainer.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp16"}, "contradicts the trainer's bf16=True.*bf16=False"),
        ({"precision": "fp32"}, "contradicts"),
        ({"precision": halfstep.Policy("fp16")}, "contradicts"),
        ({"precision": halfstep.Policy(modules={"absent": "fp32"})}, "no module matches"),
    ],
)
def test_a_refusal_changes_nothing(options, words, tmp_path):
    trainer = trainer_for(gpt(), tmp_path, bf16=True)
    trainer.evaluate(EXAMPLES)
    owners = (trainer, trainer.accelerator, trainer.model)
    before = [dict(vars(each)) for each in owners]
    with pytest.raises(ValueError, match=words):
        prepare_trainer(trainer, **options)
    assert [vars(each) for each in owners] == before
    assert computes_in(trainer.model) == (torch.bfloat16, torch.float32)
    assert_same(trainer.model.state_dict(), gpt().state_dict())


def test_a_wrapper_around_accelerates_is_refused(tmp_path):
    trainer = trainer_for(gpt(), tmp_path, bf16=True)
    wrapped = trainer.accelerator.prepare_model(trainer.model).forward
    trainer.model.forward = lambda **inputs: wrapped(**inputs)
    with pytest.raises(ValueError, match="right after building"):
        prepare_trainer(trainer)
