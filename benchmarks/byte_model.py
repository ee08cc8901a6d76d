"""The transformer that the benchmarks train, with its text and learning rate schedule.

The demo has a model of its own, so that a change to the demo moves no published figure.
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BYTE_VALUES = 256
_HEAD_WIDTH = 64


class Layer(nn.Module):
    """A pre-norm transformer block with causal attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: Tensor) -> Tensor:
        batch, length, _ = stream.shape
        heads = self.to_heads(stream).view(batch, length, -1, _HEAD_WIDTH).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.from_heads(attended.transpose(1, 2).reshape(stream.shape))
        return stream + self.feed_forward(stream)


class ByteTransformer(nn.Module):
    """A decoder whose tokens are bytes, unless it is given another vocabulary."""

    def __init__(
        self, width: int, depth: int, context: int, vocabulary: int = _BYTE_VALUES
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
        for table in (self.embedding.weight, self.positions):
            nn.init.normal_(table, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.layers(self.embedding(tokens) + self.positions[: tokens.shape[1]]))


class Corpus:
    """A text as UTF-8 bytes, with the last tenth held out."""

    def __init__(self, text: str, context: int) -> None:
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        cut = len(data) * 9 // 10
        self._training = data[:cut].unfold(0, context + 1, 1)
        held_out = data[cut:].unfold(0, context + 1, context)
        self.held_out = held_out[:: 1 + len(held_out) // 256].long()

    def batch(self, step: int, size: int, seed: int = 0) -> Tensor:
        """Random windows that depend only on the step and the seed, so all set-ups see the same."""
        generator = generator_for(step, seed)
        starts = torch.randint(len(self._training), (size,), generator=generator)
        return self._training[starts].long()


def generator_for(step: int, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(1_000_003 * seed + step)  # only 32 bits of it count


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1]).float()
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def warm_up_and_decay(step: int, steps: int) -> float:
    """The learning rate's factor: up over the first tenth of the steps, then down to zero."""
    return min((step + 1) / max(1, steps // 10), (steps - step) / (steps - steps // 10))


def language_reference() -> str:
    """Python's own. Its topics overlap, so each paragraph is kept only once."""
    parts = (part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(parts))
