"""Unedited Hugging Face models, built on the meta device, against real steps of the same."""

import pytest
import torch
import transformers
from memory.watching import allocator_peak

import halfstep

pytestmark = [pytest.mark.long, pytest.mark.slow]
SIZES = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DENSE = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {**DENSE, "num_experts_per_tok": 2}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
MODELS = {
    "llama": (CAUSAL, DENSE),
    "gemma2": (CAUSAL, DENSE),
    "gpt2": (CAUSAL, SIZES),
    "opt": (CAUSAL, {**SIZES, "ffn_dim": 128, "word_embed_proj_dim": 64}),
    "mixtral": (CAUSAL, {**EXPERTS, "num_local_experts": 4}),
    "qwen3_moe": (CAUSAL, {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 64}),
    "bert": (MASKED, {**SIZES, "intermediate_size": 128}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {**SIZES, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}
TOKENS = torch.randint(512, (4, 96), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(96) < torch.tensor([[96], [80], [64], [96]])).long()


def build(name, device):
    kind, sizes = MODELS[name]
    with torch.device(device):
        config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
        model = kind.from_config(config).train()

    def closure():
        return model(input_ids=TOKENS, attention_mask=PADDING, labels=TOKENS).loss

    return model, closure, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_is_the_allocators_peak(name, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")  # oneDNN's scratch space varies by CPU

    def train():
        model, closure, optimizer = build(name, "cpu")
        run = halfstep.prepare(model, optimizer, precision="bf16")
        for _ in range(2):
            run.backward(closure())
            run.step()

    plan = halfstep.plan(*build(name, "meta"), precision="bf16")
    assert plan.peak == pytest.approx(allocator_peak(train), rel=0.08)
    has_experts = "num_experts_per_tok" in MODELS[name][1]
    assert any("experts" in each for each in plan.assumptions) == has_experts
    on_gpu = halfstep.plan(*build(name, "meta"), precision="bf16", memory="min", device="cuda")
    assert on_gpu.bytes.activations < plan.bytes.activations / 2
