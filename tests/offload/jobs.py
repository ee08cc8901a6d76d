"""A small language model, its job, and what the system says of the files that a run maps."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import assert_same, prepare
from torch import nn

from halfstep.run.api import engine_of

MIB = 1 << 20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)


class Model(nn.Module):
    """`tie`: "module" shares the head's weight, and "call" uses the table's with no module."""

    def __init__(self, width=64, depth=6, words=96, tie=None):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = None if tie == "call" else nn.Linear(width, words, bias=False)
        if tie == "module":
            self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x)
        x = x / x.shape[-1] ** 0.5
        return F.linear(x, self.words.weight) if self.head is None else self.head(x)


def from_file(path, dtype=torch.bfloat16, trained=("norm",), **sizes):
    """As `from_pretrained` leaves it: mapped from its file. Only `trained` parts are not frozen."""
    if not Path(path).exists():
        save_file(Model(**sizes).to(dtype).state_dict(), path)
    with torch.device("meta"):
        model = Model(**sizes)
    model.load_state_dict(load_file(path), assign=True)
    for name, weight in model.named_parameters():
        weight.requires_grad = any(part in name for part in trained)
    return model


def loss_of(model, seed, tokens=16):
    words = getattr(model, "module", model).words.num_embeddings
    ids = torch.randint(words, (tokens,), generator=torch.Generator().manual_seed(seed))
    return F.cross_entropy(model(ids).float(), ids.roll(1))


def start(model, precision="bf16", kind=torch.optim.AdamW, **options):
    optimizer = kind([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    torch.manual_seed(1)
    return prepare(model, optimizer, precision, **{"clip_norm": 0.1, "memory": "min", **options})


def train(run, model, steps=range(3), batches=1, tokens=16):
    seen = []
    for step in steps:
        for batch in range(batches):
            run.backward(loss := loss_of(model, 10 * step + batch, tokens))
        result = run.step()
        seen.append((loss.item(), float(result.grad_norm), bool(result.applied)))
    return seen


def assert_like_resident(folder, job, make=Model, precision="bf16", memory="min", **options):
    """`job(run, model)` returns the same, and leaves the same state, as without offloading."""
    outcomes = []
    for more in ({}, {"offload": folder, "memory": memory}):
        model = make()
        run = start(model, precision, **options, **more)
        outcomes.append((job(run, model), run.state_dict()))
    assert_same(outcomes[1], outcomes[0])
    assert memory != "min" or engine_of(run).offload.placement.away
    return run, model


def _mappings(folder):
    pattern = rf"(\w+)-(\w+) .* {re.escape(str(folder))}.*\n(?:.*\n)*?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return [(int(start, 16), int(end, 16), 1024 * int(size)) for start, end, size in found]


def lies_in(folder, tensor):
    return any(start <= tensor.data_ptr() < end for start, end, _ in _mappings(folder))


def resident(folder):
    """The bytes of the files under `folder` that the process holds."""
    return sum(size for _, _, size in _mappings(folder))


def mapped(folder):
    return sum(end - start for start, end, _ in _mappings(folder))
