"""Trainers that are built on `transformers.Trainer`, against the same without halfstep."""

import copy
import math

import pytest
import sentence_transformers as st
import torch
import trl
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
from peft import LoraConfig, get_peft_model
from sentence_transformers.sentence_transformer import losses, modules
from support import assert_same, relative_error
from transformers import BertConfig, BertModel, LlamaForCausalLM
from transformers.trainer_callback import CallbackHandler

import halfstep
from halfstep.integrations.transformers import prepare_trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::peft", "ignore:::trl", "ignore:::bitsandbytes"),
]


def prepared(trainer, precision, **options):
    scaler = halfstep.LossScaler(init_scale=8.0, enabled="fp16" in precision)
    return prepare_trainer(trainer, precision=precision, scaler=scaler, **options)


def dpo(folder, model, reference=None, optimizer=None, **settings):
    data = Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD})
    arguments = trl.DPOConfig(str(folder), **PLAIN | settings)
    parts = {"train_dataset": data, "eval_dataset": {"same": data}, "processing_class": letters()}
    return trl.DPOTrainer(model, reference, arguments, optimizers=(optimizer, None), **parts)


def assert_starts_level(trainer):
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (first["rewards/chosen"], first["rewards/rejected"]) == (0, 0)
    assert first["loss"] == pytest.approx(math.log(2))
    assert second["rewards/margins"] > 0


def sft(folder, **settings):
    data = Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD})
    arguments = trl.SFTConfig(str(folder), **PLAIN | settings)
    return trl.SFTTrainer(llama(), arguments, train_dataset=data, processing_class=letters())


def grpo(folder, **settings):
    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    llama().save_pretrained(folder)  # from which the trainer loads its reference too
    # With so few choices, rounding does not change what is drawn.
    sampling = {"num_generations": 4, "max_completion_length": 2, "top_k": 2}
    arguments = trl.GRPOConfig(str(folder), beta=0.1, **sampling, **PLAIN | settings)
    data = Dataset.from_dict({"prompt": PROMPTS})
    return trl.GRPOTrainer(str(folder), reward, arguments, data, processing_class=letters())


def kto(folder, **settings):
    rows = {"prompt": PROMPTS * 2, "completion": GOOD + BAD, "label": [True] * 4 + [False] * 4}
    parts = {"train_dataset": Dataset.from_dict(rows), "processing_class": letters()}
    arguments = trl.KTOConfig(str(folder), **PLAIN | settings)
    return trl.KTOTrainer(llama(), llama(), arguments, **parts)


@pytest.mark.parametrize(
    ("build", "precision", "zero"),
    [
        (sft, "bf16", None),
        (lambda folder, **own: dpo(folder, llama(), llama(), **own), "bf16", "rewards/margins"),
        (grpo, "fp16", "kl"),
        (kto, "bf16-mixed", "rewards/margins"),
    ],
    ids=["SFT", "DPO", "GRPO", "KTO"],
)
def test_trl_learns_as_in_fp32(build, precision, zero, tmp_path):
    def movement(precision):
        trainer = build(tmp_path, **{precision[:4]: True} if precision else {})
        run = precision and prepared(trainer, precision)
        trainer.train()
        assert zero is None or trainer.state.log_history[0][zero] == 0
        end = run.export() if run else trainer.model.state_dict()
        return {key: end[key] - start for key, start in llama().state_dict().items()}

    assert relative_error(movement(precision), movement(None)) < 0.05


@pytest.mark.parametrize(
    ("precision", "options", "dtype"),
    [
        ("bf16", {"memory": "min"}, torch.float32),
        ("bf16", {"state": "compact"}, torch.float32),
        ("fp16", {}, torch.float32),
        ("bf16-mixed", {}, torch.bfloat16),
        ("fp32", {}, torch.bfloat16),
    ],
)
def test_the_reference_computes_as_the_policy_until_detached(precision, options, dtype, tmp_path):
    model = (llama() if "state" in options else with_ties()).to(dtype)
    plain, tokens = copy.deepcopy(model).eval(), torch.arange(8)[None]
    trainer = dpo(tmp_path, model, copy.deepcopy(model).requires_grad_(False))
    run = prepared(trainer, precision, **options)
    assert_starts_level(trainer)
    assert len(run.state_dict()["models"]) == 1
    run.detach()
    plain.load_state_dict(trainer.ref_model.state_dict(), assign=True)
    assert {weight.dtype for weight in plain.parameters()} == {torch.float32}
    assert torch.equal(trainer.ref_model(tokens).logits, plain(tokens).logits)


def test_the_reference_follows_an_optimizer_that_is_compact_itself(tmp_path):
    model = llama()
    optimizer = halfstep.optim.AdamW(model.parameters(), 1e-3, state="compact")
    prepared(trainer := dpo(tmp_path, model, llama(), optimizer), "bf16")
    assert_starts_level(trainer)


def test_a_frozen_adapter_is_a_reference_too(tmp_path):
    config = LoraConfig(init_lora_weights=False, modules_to_save=["embed_tokens"])
    prepared(trainer := dpo(tmp_path, get_peft_model(llama(), config).half().float()), "bf16")
    assert_starts_level(trainer)


def test_dpo_on_a_quantised_base_resumes(tmp_path):
    def trained(folder, resume=None):
        model, _ = qlora(tmp_path / "base", "float32")
        trainer = dpo(folder, model, save_strategy="steps", save_steps=1)
        run = prepared(trainer, "bf16")
        trainer.train(resume)
        assert trainer.state.log_history[0]["rewards/chosen"] == 0
        return bits(run.export())

    assert trained(tmp_path) == trained(tmp_path / "again", str(tmp_path / "checkpoint-1"))


def test_only_copies_of_the_model_are_prepared_with_it(tmp_path):
    trainer = sft(tmp_path)
    trainer.teachers = [llama(), llama(initializer_range=0.2)]
    prepared(trainer, "bf16")
    assert [each.dtype for each in trainer.teachers] == [torch.bfloat16, torch.float32]


def test_a_reference_that_shares_weights_is_refused(tmp_path):
    model, reference = llama(), llama()
    reference.lm_head = model.lm_head
    with pytest.raises(ValueError, match=r"shares 'lm_head\.weight'.*deepcopy"):
        prepared(dpo(tmp_path, model, reference), "bf16")
    assert model.dtype is torch.float32


def prepared_with(callback, added, trainer, precision):
    if added == "first":
        trainer.add_callback(callback)
    run = precision and prepared(trainer, precision)
    if added == "in a new handler":
        others = trainer.callback_handler.callbacks
        trainer.callback_handler = CallbackHandler(others, trainer.model, None, None, None)
    if added != "first":
        trainer.add_callback(callback)
    return run


ARRIVALS = ["first", "later", "in a new handler"]


@pytest.mark.parametrize("added", ARRIVALS)
def test_a_synchronised_reference_moves_by_less_than_16_bits_can_hold(added, tmp_path):
    def movement(precision):
        settings = {
            "sync_ref_model": True,
            "ref_model_sync_steps": 1,
            "ref_model_mixup_alpha": 0.05,
        }
        trainer = dpo(tmp_path, llama().bfloat16().float(), llama().bfloat16().float(), **settings)
        start = copy.deepcopy(trainer.ref_model.state_dict())
        callback = trainer.pop_callback(trl.SyncRefModelCallback)
        run = prepared_with(callback, added, trainer, precision)
        trainer.train()
        if run:
            run.detach()
        return {key: end - start[key] for key, end in trainer.ref_model.state_dict().items()}

    assert relative_error(movement("bf16"), movement(None)) < 0.05


@pytest.mark.parametrize("added", ARRIVALS)
def test_bema_averages_the_masters(added, tmp_path):
    def movement(precision):
        trainer = sft(tmp_path, learning_rate=1e-6, max_steps=4)
        start = copy.deepcopy(trainer.model.state_dict())
        prepared_with(trl.BEMACallback(update_freq=1), added, trainer, precision)
        trainer.train()
        saved = LlamaForCausalLM.from_pretrained(tmp_path / "bema").state_dict()
        return {key: end - start[key] for key, end in saved.items()}

    assert relative_error(movement("bf16"), movement(None)) < 0.1


@pytest.mark.parametrize("in_place", [False, True])
def test_a_bema_average_that_the_script_restores_is_kept(in_place, tmp_path):
    class Resuming(trl.BEMACallback):
        def on_save(self, args, state, control, **kwargs):
            torch.save([self.theta0_params, self.ema_params], tmp_path / f"{state.global_step}.pt")

        def on_train_begin(self, args, state, control, **kwargs):
            super().on_train_begin(args, state, control, **kwargs)
            if not state.global_step:
                return
            first, average = torch.load(tmp_path / f"{state.global_step}.pt")
            if in_place:
                torch._foreach_copy_(self.theta0_params + self.ema_params, first + average)
            else:
                self.theta0_params, self.ema_params = first, average

    def average(checkpoint):
        trainer = sft(
            tmp_path, learning_rate=1e-6, max_steps=4, save_strategy="steps", save_steps=2
        )
        prepared_with(callback := Resuming(update_freq=1), "first", trainer, "bf16")
        trainer.train(checkpoint)
        return callback.running_model.state_dict()

    assert_same(average(None), average(str(tmp_path / "checkpoint-2")))


def copied_in_place(callback):
    for average, weight in zip(callback.ema_params, callback.thetat_params, strict=False):
        weight.data.copy_(average)


def exchanged(callback):
    for weight, average in zip(callback.thetat_params, callback.ema_params, strict=True):
        weight.data, average.data = average.data, weight.data


def copied_later(callback):
    torch._foreach_copy_([each.data for each in callback.thetat_params], callback.ema_params)


def loaded(callback):
    averages = zip(callback.param_names, callback.ema_params, strict=True)
    callback.model.load_state_dict(dict(averages), strict=False)


def movement_with_switches(switch, precision, folder):
    """A subclass trains on from its average after every other step."""

    class Switching(trl.BEMACallback):
        def on_step_end(self, args, state, control, **kwargs):
            super().on_step_end(args, state, control, **kwargs)
            self.model = kwargs["model"]
            if state.global_step % 2 == 0:
                switch(self)

    trainer = sft(folder, learning_rate=1e-6, max_steps=4)
    start = copy.deepcopy(trainer.model.state_dict())
    run = prepared_with(Switching(update_freq=1), "first", trainer, precision)
    trainer.train()
    end = run.export() if run else trainer.model.state_dict()
    return {key: value - start[key] for key, value in end.items()}


@pytest.mark.parametrize("switch", [copied_in_place, exchanged, copied_later])
def test_a_bema_subclass_that_writes_to_its_copies_is_told(switch, tmp_path):
    with pytest.warns(UserWarning, match="the model has not changed") as caught:
        movement_with_switches(switch, "bf16", tmp_path)
    assert sum("thetat_params" in str(each.message) for each in caught) == 1


def test_a_bema_subclass_can_load_its_average_into_the_masters(tmp_path):
    expected = movement_with_switches(copied_in_place, None, tmp_path)
    assert relative_error(movement_with_switches(lambda _: None, None, tmp_path), expected) > 0.3
    assert relative_error(movement_with_switches(loaded, "bf16", tmp_path), expected) < 0.1


def test_sentence_embeddings_leave_the_model_in_fp32(tmp_path):
    model = (trainer := encoder(tmp_path)).model
    model.append(modules.Dense(model.get_embedding_dimension(), 4, activation_function=None))
    prepared(trainer, "bf16")
    assert model(model.preprocess(PROMPTS))["sentence_embedding"].dtype is torch.float32


@pytest.mark.parametrize("own", [False, True])
def test_precomputed_log_probabilities_are_computed_again_or_refused(own, tmp_path):
    prepared(trainer := dpo(tmp_path, with_ties(), precompute_ref_log_probs=True, bf16=own), "bf16")
    assert trainer.evaluate()["eval_same_loss"] == pytest.approx(math.log(2))
    trainer.state.log_history.clear()
    assert_starts_level(trainer)

    trainer = dpo(tmp_path, llama(), precompute_ref_log_probs=True)
    trainer.model.lm_head.weight.data.mul_(2)
    with pytest.raises(ValueError, match="precompute_ref_log_probs=False"):
        prepared(trainer, "bf16")
    assert trainer.model.dtype is torch.float32


def encoder(folder, loss=losses.CosineSimilarityLoss, label=float, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)).save_pretrained(
        folder / "base"
    )
    letters().save_pretrained(folder / "base")
    layers = [modules.Transformer(str(folder / "base")), modules.Pooling(16), modules.Dense(16, 16)]
    model = st.SentenceTransformer(modules=layers, device="cpu")
    data = Dataset.from_dict({"a": PROMPTS, "b": GOOD, "label": list(map(label, (0, 1, 1, 0)))})
    arguments = st.SentenceTransformerTrainingArguments(str(folder), **PLAIN | settings)
    return st.SentenceTransformerTrainer(model, arguments, data, data, loss(model))


def test_sentence_transformers_saves_and_restores_the_masters(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    run = prepared(trainer := encoder(tmp_path, **saving), "bf16")
    trainer.train()
    trainer.save_model(str(tmp_path / "end"))
    end = st.SentenceTransformer(str(tmp_path / "end"), device="cpu").state_dict()
    assert_same(end, run.export())
    assert {value.dtype for value in trainer.model.state_dict().values()} == {torch.bfloat16}

    run = prepared(trainer := encoder(tmp_path / "again"), "bf16")
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert_same(run.export(), end)

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    best |= {"greater_is_better": True, "eval_strategy": "steps"}
    run = prepared(trainer := encoder(tmp_path / "best", **saving, **best), "bf16")
    trainer.train()
    first = st.SentenceTransformer(str(tmp_path / "best/checkpoint-1"), device="cpu").state_dict()
    assert_same(run.export(), first)
    assert relative_error(first, end) > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16-mixed"])
def test_a_loss_with_a_classifier_of_its_own_learns_as_in_fp32(precision, tmp_path):
    def movement(precision):
        settings = {"max_steps": 1, "max_grad_norm": 0.01, "learning_rate": 1.0}
        trainer = encoder(tmp_path, lambda m: losses.SoftmaxLoss(m, 16, 2), int, **settings)
        start = copy.deepcopy(trainer.loss.state_dict())
        run = precision and prepared(trainer, precision)
        trainer.train()
        if run:
            run.detach()
        return {key: end - start[key] for key, end in trainer.loss.state_dict().items()}

    assert relative_error(movement(precision), movement(None)) < 0.05
