"""Unedited models and training code of other libraries never hold their logits."""

import copy

import pytest
import torch
from logits.heads import (
    CLASSES,
    NEVER_WHOLE,
    assert_as_exact_as_real_logits,
    policy,
    shrink,
    tokens,
    verdict,
    with_and_without,
)
from support import assert_same

transformers = pytest.importorskip("transformers")

IDS = tokens(0, (2, 12)).clamp(min=3)
LABELS = IDS.masked_fill(tokens(1, IDS.shape) < 15, -100)
SIZES = {
    **{"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **dict.fromkeys(("hidden_size", "d_model", "word_embed_proj_dim", "embedding_size"), 16),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff"), 20),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"), 20),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), 8),
    **{"max_position_embeddings": 32, "decoder_start_token_id": 0, "num_decoder_layers": 1},
}
CAUSAL = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text cohere granite gpt2 gpt_neox gptj phi phi3
    mixtral qwen3_moe mamba opt olmo2 bloom falcon starcoder2
""".split()  # noqa: SIM905
KINDS = {
    **dict.fromkeys(CAUSAL, transformers.AutoModelForCausalLM),
    **dict.fromkeys(("bert", "modernbert"), transformers.AutoModelForMaskedLM),
    **dict.fromkeys(("t5", "bart"), transformers.AutoModelForSeq2SeqLM),
}
# Their heads and losses are written as those of a model above.
ALIKE = "mistral qwen2 qwen3 gemma gemma3_text phi3 qwen3_moe olmo2 starcoder2".split()  # noqa: SIM905
OWN = {
    "gemma2": {"final_logit_softcapping": 0.5},
    "gemma3_text": {"final_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 3.0},
    "t5": {"feed_forward_proj": "gated-gelu"},
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)


def build(name):
    """In evaluation mode, since dropout draws other numbers in other dtypes."""
    kind = transformers.CONFIG_MAPPING[name]
    usual, names = kind(), kind.attribute_map
    known = {*vars(usual), *names, "decoder_start_token_id"}
    sizes = {names.get(key, key): size for key, size in SIZES.items() if key in known}
    config = kind(**sizes, **OWN.get(name, {}))
    return KINDS[name].from_config(config, experts_implementation="eager").eval()


def own_loss(model):
    return model(IDS, labels=LABELS).loss


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in ALIKE)) for name in KINDS]
)
def test_an_architecture_learns_the_same_without_its_logits(name):
    assert verdict(assert_as_exact_as_real_logits(build(name), own_loss)) == NEVER_WHOLE


def test_adapters_on_the_head():
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["lm_head", "q_proj"], "r": 2, "init_lora_weights": False}
    model = peft.inject_adapter_in_model(peft.LoraConfig(**options), build("llama"))
    assert verdict(assert_as_exact_as_real_logits(model, own_loss)) == NEVER_WHOLE


def test_the_trainers_label_smoothing():
    smoother = transformers.trainer_pt_utils.LabelSmoother()
    run = assert_as_exact_as_real_logits(
        build("llama"), lambda model: smoother(model(IDS), LABELS, shift_labels=True)
    )
    assert verdict(run) == NEVER_WHOLE


def test_log_probabilities_and_entropies_for_reinforcement_learning():
    utils = pytest.importorskip("trl.trainer.utils")

    def loss(model):
        logits = model(IDS).logits[:, :-1] / 0.7
        chosen = utils.selective_log_softmax(logits, IDS[:, 1:])
        return (
            -(chosen * torch.tensor([[1.0], [-2.0]])).mean()
            - utils.entropy_from_logits(logits, 5).mean()
        )

    assert verdict(assert_as_exact_as_real_logits(build("llama"), loss)) == NEVER_WHOLE


@pytest.mark.parametrize("beams", [1, 2])
def test_generation(beams):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found = []
    for model, run in with_and_without(build("gemma2")):
        result = model.generate(IDS, num_beams=beams, logits_to_keep=0, **options)
        found.append([result.sequences, result.logits, verdict(run)])
    assert_same(found[0][:2], found[1][:2])
    assert found[0][2] == NEVER_WHOLE


def test_the_trainer_trains_and_evaluates(tmp_path):
    from halfstep.integrations.transformers import prepare_trainer

    def accuracy(results):
        return {"right": (results.predictions.argmax(-1) == results.label_ids).mean()}

    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, per_device_train_batch_size=2, per_device_eval_batch_size=2,
        use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data, found = [{"input_ids": ids, "labels": ids} for ids in (*IDS, *IDS.flip(1))], []
    start = build("llama")
    for defers in (True, False):
        trainer = transformers.Trainer(
            copy.deepcopy(start), arguments, train_dataset=data, eval_dataset=data,
            compute_metrics=accuracy,
        )  # fmt: skip
        run = prepare_trainer(trainer, precision=policy("bf16", defer_logits=defers))
        loss, metrics = trainer.train().training_loss, trainer.evaluate()
        found.append([loss, metrics["eval_loss"], metrics["eval_right"]])
        assert (verdict(run) is not None) is defers
    assert found[0] == pytest.approx(found[1], rel=1e-3)
