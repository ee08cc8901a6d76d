"""A small Llama, plain or quantised, and a tokenizer, for the libraries that fine-tune."""

import string

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SETTINGS = {
    "uint8": {**FOUR, "bnb_4bit_use_double_quant": True},
    "float32": {**FOUR, "bnb_4bit_quant_storage": torch.float32},
    "bfloat16": {**FOUR, "bnb_4bit_quant_storage": torch.bfloat16},
    "float16": {**FOUR, "bnb_4bit_quant_storage": torch.float16, "bnb_4bit_use_double_quant": True},
    "8-bit": {"load_in_8bit": True},
}
PLAIN = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1, "report_to": []}
PLAIN |= {"max_steps": 2, "save_strategy": "no", "optim": "sgd", "learning_rate": 0.01}
PROMPTS = ["two and two", "the sky is", "cats like", "water is"]
GOOD = [" make four", " blue by day", " warm milk", " wet"]
BAD = [" are 22", " a fish", " tax law", " dry as dust"]


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    settings = {"num_attention_heads": 2, "initializer_range": 0.1, **settings}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, **settings))


def with_ties():
    """An eighth of the values that fp16 holds lie halfway between two of bf16's."""
    return llama().half().float()


def letters():
    """A tokenizer with a token for each of `llama`'s 96."""
    tokens = ["[pad]", "[end]", " ", *string.printable[:93]]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[pad]", eos_token="[end]")


def qlora(folder, storage, factor=1.0, bias="none"):
    pytest.importorskip("bitsandbytes")
    base = llama(attention_bias=True)
    base.model.layers[0].self_attn.q_proj.weight.data.mul_(factor)
    base.save_pretrained(folder)
    config = BitsAndBytesConfig(**SETTINGS[storage])
    base = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", bias=bias)).train()
    return model, torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.1, 0.9)


def bits(state, wanted=lambda key: True):
    chosen = {key: value for key, value in state.items() if wanted(key)}
    assert chosen
    return {k: (v.dtype, v.reshape(-1).view(torch.uint8).tolist()) for k, v in chosen.items()}
