"""The models that are measured, each with one fixed batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from byte_model import ByteTransformer, next_byte_loss
from torch import Tensor, nn

_CHUNK_ROWS = 256  # with torch's default of a few rows, the loss takes several times as long
_SMALL_DEPTH, _SMALL_CONTEXT = 2, 32


class Workload(NamedTuple):
    """A model, and how to compute its loss."""

    model: nn.Module
    forward: Callable[[], Tensor]  # returns the loss
    blocks: Sequence[nn.Module]  # where stock checkpointing goes
    chunked: Callable[[], Tensor] | None = None  # the same loss, without all the logits at once


def transformer(width: int, depth: int, context: int, small: bool = False) -> Workload:
    if small:
        depth, context = _SMALL_DEPTH, _SMALL_CONTEXT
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


def residual_network(colours: int, depth: int) -> nn.Sequential:
    stem, classifier = nn.Conv2d(colours, 64, 3, padding=1), nn.Linear(64, 10)
    trunk = nn.Sequential(*(BasicBlock(64) for _ in range(depth)))
    return nn.Sequential(stem, trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier)


def resnet(small: bool = False) -> Workload:
    depth, batch = (_SMALL_DEPTH, 2) if small else (10, 32)
    model = residual_network(3, depth)
    pictures, classes = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))
    blocks = list(model[1])
    return Workload(model, lambda: F.cross_entropy(model(pictures).float(), classes), blocks)


class SequenceLSTM(nn.LSTM):
    """An LSTM that returns only its outputs, to fit in a Sequential."""

    def forward(self, sequence: Tensor) -> Tensor:
        outputs, _state = super().forward(sequence)
        return outputs


def recurrent_network(width: int) -> nn.Sequential:
    core = SequenceLSTM(width, width, 2, batch_first=True)
    return nn.Sequential(nn.Embedding(256, width), core, nn.Linear(width, 256))


def lstm(small: bool = False) -> Workload:
    model, windows = recurrent_network(512), torch.randint(256, (32, 5 if small else 65))
    return Workload(model, partial(next_byte_loss, model, windows), [model[1]])


def from_the_hub(name: str, context: int, rank: int = 0, small: bool = False) -> Workload:
    """With a `rank`, only LoRA adapters on the blocks' linear layers are trained."""
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model.config.use_cache = False
    stack = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    if small:
        del stack[_SMALL_DEPTH:]
    # Weights that are mapped from their file would be resident only in part.
    for weight in model.parameters():
        weight.data = weight.detach().clone()
    tokens = torch.randint(model.config.vocab_size, (2, _SMALL_CONTEXT if small else context))
    if rank:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="all-linear"), model)

    def chunked() -> Tensor:
        hidden = model.base_model(input_ids=tokens).last_hidden_state[:, :-1].flatten(0, 1)
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=_CHUNK_ROWS, chunking_method=None)
        targets = tokens[:, 1:].flatten()
        return F.linear_cross_entropy(hidden, model.lm_head.weight, targets, options=options)

    return Workload(
        model, lambda: model(input_ids=tokens, labels=tokens).loss, list(stack), chunked
    )


_smol = partial(from_the_hub, "HuggingFaceTB/SmolLM2-135M-Instruct", context=512)
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "gpt": partial(transformer, width=384, depth=12, context=512),  # 22M parameters
    "resnet": resnet,
    "lstm": lstm,
    "finetune": partial(from_the_hub, "distilbert/distilgpt2", context=128),  # 82M
    "llama": _smol,
    "lora": partial(_smol, rank=16),
    "tiny": partial(transformer, width=64, depth=4, context=32),  # shows the cost per call
}


def build(name: str, small: bool = False) -> Workload:
    """The same weights and batch at every call. A `small` one has fewer layers and less data."""
    torch.manual_seed(0)
    return WORKLOADS[name](small=small)
