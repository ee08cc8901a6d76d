"""The models that are measured, each with one fixed batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from byte_model import ByteTransformer, next_byte_loss
from torch import Tensor, nn


class Workload(NamedTuple):
    """A model, and how to compute its loss."""

    model: nn.Module
    forward: Callable[[], Tensor]  # returns the loss
    blocks: Sequence[nn.Module]  # where stock checkpointing goes


def transformer(width: int, depth: int, context: int) -> Workload:
    model = ByteTransformer(width, depth, context)
    windows = torch.randint(256, (4, context + 1))
    return Workload(model, partial(next_byte_loss, model, windows), list(model.layers))


def random_transformer(
    width: int, depth: int, context: int, vocabulary: int, batch: int
) -> Workload:
    model = ByteTransformer(width, depth, context, vocabulary)
    windows = torch.randint(vocabulary, (batch, context + 1))
    return Workload(model, partial(next_byte_loss, model, windows), list(model.layers))


def random_llama(width: int, depth: int, context: int, vocabulary: int, batch: int) -> Workload:
    """With about as many parameters as `random_transformer`."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=round(width * 8 / 3 / 64) * 64,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        max_position_embeddings=context,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train()
    tokens = torch.randint(vocabulary, (batch, context))
    blocks = list(model.model.layers)
    return Workload(model, lambda: model(input_ids=tokens, labels=tokens).loss, blocks)


class BasicBlock(nn.Module):
    """ResNet's block of two convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        convolution = partial(nn.Conv2d, channels, channels, 3, padding=1, bias=False)
        self.first, self.first_norm = convolution(), nn.BatchNorm2d(channels)
        self.second, self.second_norm = convolution(), nn.BatchNorm2d(channels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first_norm(self.first(features)).relu_()
        return (self.second_norm(self.second(hidden)) + features).relu()


def resnet() -> Workload:
    stem, classifier = nn.Conv2d(3, 64, 3, padding=1), nn.Linear(64, 10)
    trunk = nn.Sequential(*(BasicBlock(64) for _ in range(10)))
    model = nn.Sequential(stem, trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier)
    pictures, classes = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return Workload(model, lambda: F.cross_entropy(model(pictures).float(), classes), list(trunk))


class SequenceLSTM(nn.LSTM):
    """An LSTM that returns only its outputs, to fit in a Sequential."""

    def forward(self, sequence: Tensor) -> Tensor:
        outputs, _state = super().forward(sequence)
        return outputs


def lstm() -> Workload:
    core = SequenceLSTM(512, 512, 2, batch_first=True)
    model = nn.Sequential(nn.Embedding(256, 512), core, nn.Linear(512, 256))
    return Workload(model, partial(next_byte_loss, model, torch.randint(256, (32, 65))), [core])


def from_the_hub(name: str, context: int) -> Workload:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model.config.use_cache = False
    # Weights that are mapped from their file would be resident only in part.
    for weight in model.parameters():
        weight.data = weight.detach().clone()
    tokens = torch.randint(model.config.vocab_size, (2, context))
    stack = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    return Workload(model, lambda: model(input_ids=tokens, labels=tokens).loss, list(stack))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "gpt": partial(transformer, width=384, depth=12, context=512),  # 22M parameters
    "resnet": resnet,
    "lstm": lstm,
    "finetune": partial(from_the_hub, "distilbert/distilgpt2", context=128),  # 82M
    "llama": partial(from_the_hub, "HuggingFaceTB/SmolLM2-135M-Instruct", context=512),
    "tiny": partial(transformer, width=64, depth=4, context=32),  # shows the cost per call
}


def build(name: str) -> Workload:
    """The same weights and batch at every call."""
    torch.manual_seed(0)
    return WORKLOADS[name]()
