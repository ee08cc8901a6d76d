"""A model large enough for compact state, and batches that ranks share out."""

import torch
import torch.distributed as dist
from torch import nn

ROWS = 24


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width + 3), nn.Linear(4 * width + 3, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """No size divides by two and three, and the head has fewer rows than there are ranks."""

    def __init__(self, seed=0, width=67):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Linear(8, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 1)

    def forward(self, x, blocks=(0, 1)):
        x = self.stem(x)
        for index in blocks:
            x = self.blocks[index](x)
        return self.head(x)


def joined_loss(model, seed, rows=slice(None), **options):
    batch = torch.randn(ROWS, 9, generator=torch.Generator().manual_seed(seed))[rows]
    return nn.functional.mse_loss(model(batch[:, :8], **options), batch[:, 8:])


def own_loss(model, seed, **options):
    """On this rank's share of the batch."""
    return joined_loss(model, seed, slice(dist.get_rank(), None, dist.get_world_size()), **options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)


def stock_training(steps, calls=1, make=sgd, clip=0.5, loss=joined_loss):
    """One process in fp32 on the joined batches: how far the weights moved, and the norms."""
    model, norms = Net(), []
    optimizer = make(model.parameters())
    for step in range(steps):
        for call in range(calls):
            loss(model, step * calls + call).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip)))
        optimizer.step()
        optimizer.zero_grad()
    return movement(model.state_dict()), norms


def movement(weights):
    with torch.random.fork_rng():
        return {name: weights[name] - start for name, start in Net().state_dict().items()}
