"""`memory=` finds the regions of real architectures, and changes none of their gradients."""

import pytest
import torch
from memory.watching import Alive, assert_same, gradients
from torch import nn

import halfstep
from halfstep.memory.search import find_regions

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}


def language(name, **config):
    model = getattr(transformers, name)
    model = model(model.config_class(vocab_size=50, bos_token_id=1, eos_token_id=2, **config))
    ids = torch.randint(3, 50, (4, 24))
    mask = (torch.arange(24) < torch.tensor([[24], [20], [24], [9]])).long()
    return model, lambda: model(input_ids=ids, attention_mask=mask, labels=ids).loss


def vision(name, **config):
    model = getattr(transformers, name)
    model = model(model.config_class(num_labels=3, **config))
    images, labels = torch.randn(4, 3, 32, 32), torch.randint(3, (4,))
    return model, lambda: model(images, labels=labels).loss


def stock_transformer():
    model = nn.Transformer(32, 4, 2, 2, 64, batch_first=True)
    source, target = torch.randn(4, 12, 32), torch.randn(4, 9, 32)
    mask = nn.Transformer.generate_square_subsequent_mask(9)
    return model, lambda: model(source, target, tgt_mask=mask)[..., 0].square().mean()


def sequential():
    layers = [each for _ in range(9) for each in (nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.1))]
    model, x = nn.Sequential(*layers), torch.randn(64, 32)
    return model, lambda: model(x).square().mean()


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(9))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).sin()
        return x


def flat():
    model, x = Flat(), torch.randn(64, 32)
    return model, lambda: model(x).square().mean()


FAMILIES = {
    "llama": (lambda: language("LlamaForCausalLM", num_key_value_heads=2, **SIZES), "layers.2"),
    "gpt2": (lambda: language("GPT2LMHeadModel", n_embd=32, n_layer=3, n_head=4), "h.2"),
    "t5": (
        lambda: language(
            "T5ForConditionalGeneration",
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        ),
        "decoder.block.1",
    ),
    "bert": (lambda: language("BertForMaskedLM", **SIZES), "encoder.layer.2"),
    "vit": (lambda: vision("ViTForImageClassification", image_size=32, patch_size=8, **SIZES), "2"),
    "resnet": (
        lambda: vision(
            "ResNetForImageClassification", embedding_size=16, hidden_sizes=[32, 64], depths=[3, 2]
        ),
        "stages.1.layers.1",
    ),
    "nn.Transformer": (stock_transformer, "decoder.layers.1"),
    "Sequential": (sequential, ""),
    "flat": (flat, ""),
}


# The settings of each model, and some of what a careful user would recompute.
LAYOUTS = {
    "Wav2Vec2Model": ({}, ["feature_extractor.conv_layers.1", "encoder.layers.0"]),
    "MobileNetV1Model": ({}, ["layer.3"]),
    "RegNetModel": ({"depths": [1, 2, 2, 2]}, ["encoder.stages.1.layers.0"]),
    "AlbertModel": ({}, ["encoder.albert_layer_groups.0.albert_layers.0"]),
    "SwitchTransformersEncoderModel": (
        {"num_layers": 2, "num_sparse_encoder_layers": 1},
        ["encoder.block.0", "encoder.block.1"],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_stacks_are_opened_and_blocks_stay_whole(name):
    kind, (config, expected) = getattr(transformers, name), LAYOUTS[name]
    with torch.device("meta"):
        model = kind(kind.config_class(**config))
    assert {found.name for found in find_regions(model).values()} >= set(expected)


def trained(family, steps=3, **options):
    torch.manual_seed(0)
    model, loss = FAMILIES[family][0]()
    run = halfstep.prepare(model.train(), torch.optim.AdamW(model.parameters()), **options)
    history = []
    for _ in range(steps):
        with Alive() as alive:
            value = loss()
        held = alive.now()
        run.backward(value)
        history.append(gradients(model))
        run.step()
    return [history, run.export()], held


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_are_found(family):
    build, last_block = FAMILIES[family]
    names = [name for name, _ in find_regions(build()[0]).values()]
    assert any(name.endswith(last_block) for name in names)
    assert not any(a.startswith(f"{b}.") for a in names for b in names)


@pytest.mark.parametrize(
    ("precision", "arithmetic"),
    [("fp32", "wide"), ("bf16", "native"), ("bf16-mixed", "wide"), ("fp16", "wide")],
)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled
def test_training_is_bit_identical_in_far_less_memory(family, precision, arithmetic, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", arithmetic)

    def options():
        return {"precision": precision, "scaler": halfstep.LossScaler(init_scale=64)}

    expected, everything = trained(family, **options())
    found, least = trained(family, memory="min", **options())
    assert_same(found, expected)
    assert least < 0.45 * everything


@pytest.mark.parametrize("family", FAMILIES)
def test_a_roomy_budget_keeps_everything(family):
    expected, everything = trained(family, precision="fp32")
    found, held = trained(family, precision="fp32", memory="1GiB")
    assert_same(found, expected)
    assert held >= everything
