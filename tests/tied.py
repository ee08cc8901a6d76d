"""A language model with a tied embedding, and each way to multiply by a weight."""

import torch
import torch.nn.functional as F
from torch import nn

from halfstep.ops import sums
from halfstep.precision import shortcuts
from halfstep.weights import gradients
from halfstep.weights.fp32_sums import graph_of

MATRICES = {
    "tokens.weight",
    *(f"blocks.{i}.{name}" for i in range(2) for name in ("up.weight", "down", "mix", "turn")),
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 40)
        self.down, self.bias = (
            nn.Parameter(torch.randn(40, width) / 8),
            nn.Parameter(torch.ones(width)),
        )
        self.mix, self.turn = (nn.Parameter(torch.randn(width, width) / 5) for _ in range(2))

    def forward(self, x):
        y = torch.addmm(self.bias, F.gelu(self.up(x)).flatten(0, 1), self.down).view_as(x)
        return x + y @ self.mix.T @ self.turn


class Tied(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(50, width), nn.Linear(width, 50, bias=False)
        self.tokens.weight = self.head.weight
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.bfloat16().float()  # so that every format of master rounds to the same weights

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids.to(self.head.weight.device))))


def loss_of(model, seed):
    ids = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(seed), device="cpu")
    logits = model(ids[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten().to(logits.device))


def exact_gradients(seeds, width=24):
    model = Tied(width).double()
    for seed in seeds:
        loss_of(model, seed).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def lower_thresholds(assign):
    """Have this model's matrices count as large, and as several tiles."""
    assign(sums, "LEAST", 200)
    assign(gradients, "_LARGE", 200)
    assign(sums, "_TILE_ON_CPU", 200)
    assign(sums, "LARGE_ON_DEVICE", 200)
    assign(shortcuts, "LARGE_ON_DEVICE", 200)


def summed_directly(model, loss):
    weights = {weight for node in graph_of(loss) for weight in sums.summed_by(node)}
    return {name for name, weight in model.named_parameters() if weight in weights}
