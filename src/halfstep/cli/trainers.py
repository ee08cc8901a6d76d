"""One training recipe, written with stock PyTorch and with halfstep."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.cli.language import next_byte_loss

_CLIP_NORM = 1.0


class Trainer(Protocol):
    model: Any

    def step(self, batch: Tensor, learning_rate: float) -> float:
        """Train on one batch, and return its loss."""


SetUp = Callable[[nn.Module], Trainer]


class StockTrainer:
    """Stock PyTorch at its best: fused AdamW, and autocast if `dtype` has 16 bits."""

    def __init__(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        self.model, self._dtype = model, dtype
        self._optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self._scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)

    def step(self, batch: Tensor, learning_rate: float) -> float:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        with torch.autocast("cpu", self._dtype, enabled=self._dtype is not torch.float32):
            loss = next_byte_loss(self.model, batch)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), _CLIP_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.item()


class _Checkpointed(nn.Sequential):
    def forward(self, stream: Tensor) -> Tensor:
        for layer in self:
            stream = checkpoint(layer, stream, use_reentrant=False)
        return stream


def checkpointed(model: Any, dtype: torch.dtype) -> StockTrainer:
    """With a stock checkpoint around each layer."""
    model.layers = _Checkpointed(*model.layers)
    return StockTrainer(model, dtype)


class HalfstepTrainer:
    """`options` go to `halfstep.prepare`."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        self.model = model
        self._optimizer = torch.optim.AdamW(model.parameters())
        self.run = halfstep.prepare(model, self._optimizer, clip_norm=_CLIP_NORM, **options)

    def step(self, batch: Tensor, learning_rate: float) -> float:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        loss = next_byte_loss(self.model, batch)
        self.run.backward(loss)
        self.run.step()
        return loss.item()


@torch.no_grad()
def held_out_loss(trainer: Trainer, windows: Tensor) -> float:
    """What was learnt, judged alike for every trainer: on a plain fp32 copy of its model."""
    return next_byte_loss(copy.deepcopy(trainer.model).float(), windows).item()
