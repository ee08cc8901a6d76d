"""Small, randomly initialised models from transformers."""

import copy

import pytest
import torch
from support import assert_learns_like_fp32, assert_same, prepare, true_gradients, with_sgd

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) >= torch.tensor([[0], [2]])).long()
COMMON = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, **COMMON}


def build(name):
    """In evaluation mode, since dropout draws other numbers in other dtypes."""
    torch.manual_seed(0)
    if name == "llama":
        config = transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=1, **SIZES)
        return transformers.LlamaForCausalLM(config).eval()
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)).eval()
    if name == "bert":
        config = transformers.BertConfig(intermediate_size=48, **SIZES)
        return transformers.BertForMaskedLM(config).eval()
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    # No ReLU: one rounding across its kink would outweigh all the other errors.
    config = transformers.T5Config(
        feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes, **COMMON
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def loss(model):
    return model(TOKENS, attention_mask=MASK, labels=TOKENS.masked_fill(MASK == 0, -100)).loss


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bert"])
@pytest.mark.sampled
def test_gradients_and_generation_follow_fp32(name, narrow, arithmetic):
    model = build(name)
    _, plain = assert_learns_like_fp32(model, loss, narrow)
    if name == "bert":
        return
    options = {"attention_mask": MASK, "max_new_tokens": 3, "min_new_tokens": 3}
    options.update(output_logits=True, return_dict_in_generate=True)
    found, expected = (m.generate(TOKENS, **options) for m in (model, plain))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0.05, atol=0.05)


def test_llamas_rotary_table_equals_that_of_fp32(narrow, arithmetic):
    model, arguments = build("llama"), (torch.ones(1), torch.arange(4096)[None])
    expected = model.model.rotary_emb(*arguments)
    prepare(model, None, narrow)
    assert_same(model.model.rotary_emb(*arguments), expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.sampled
def test_gradient_checkpointing_changes_no_gradient(reentrant, narrow):
    model = build("llama").train()
    model.config.use_cache = False
    run = with_sgd(model, narrow)
    expected = true_gradients(run, model, loss(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(true_gradients(run, model, loss(model)), expected)


def test_a_copy_is_saved_and_loaded_as_an_fp32_model(tmp_path):
    model = build("gpt2")
    run = with_sgd(model, "bf16")
    run.backward(loss(model))
    run.step()
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), run.export())
