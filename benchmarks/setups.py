"""The ways to train a workload. Each uses AdamW, and clips the gradients' norm to 1."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from workloads import Workload

import halfstep

_LEARNING_RATE = 1e-4
_AUTOCAST = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stock:
    """Stock PyTorch with fused AdamW. Checkpoints and compilation are for each block."""

    def __init__(
        self,
        workload: Workload,
        autocast: str | None = None,
        checkpoint: bool = False,
        compile: bool = False,
    ):
        if autocast not in _AUTOCAST:
            raise ValueError(f"autocast must be bf16 or fp16, not {autocast!r}.")
        if not isinstance(checkpoint, bool):
            raise ValueError(f"checkpoint must be True or False, not {checkpoint!r}.")
        self._workload, self._dtype = workload, _AUTOCAST[autocast]
        self._weights = list(workload.model.parameters())
        self.optimizer = torch.optim.AdamW(self._weights, lr=_LEARNING_RATE, fused=True)
        self._device = self._weights[0].device.type
        self._scaler = torch.amp.GradScaler(self._device, enabled=autocast == "fp16")
        for block in workload.blocks if checkpoint else ():
            block.forward = partial(
                torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False
            )
        for block in workload.blocks if compile else ():
            block.compile()

    def forward_and_backward(self) -> Tensor:
        with torch.autocast(self._device, dtype=self._dtype, enabled=self._dtype is not None):
            loss = self._workload.forward()
        self._scaler.scale(loss).backward()
        return loss.detach()

    def update(self) -> None:
        self._scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self._weights, max_norm=1.0)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()


class Halfstep:
    """The same recipe with halfstep. `options` go to `halfstep.prepare`."""

    def __init__(self, workload: Workload, **options: Any):
        self._workload = workload
        self.optimizer = torch.optim.AdamW(workload.model.parameters(), lr=_LEARNING_RATE)
        options.setdefault("clip_norm", 1.0)
        self.run = halfstep.prepare(workload.model, self.optimizer, **options)

    def forward_and_backward(self) -> Tensor:
        loss = self._workload.forward()
        self.run.backward(loss)
        return loss.detach()

    def update(self) -> None:
        self.run.step()


Trainer = Stock | Halfstep
_KINDS = {"stock": Stock, "halfstep": Halfstep}


def parse(set_up: str) -> Callable[[Workload], Trainer]:
    """Reads `KIND` or `KIND:KEY=VALUE,...`. A key alone stands for `KEY=True`."""
    kind, _, listed = set_up.partition(":")
    if kind not in _KINDS:
        raise ValueError(f"A set-up starts with 'stock' or 'halfstep', not {kind!r}.")
    pairs = (option.partition("=") for option in listed.split(",") if option)
    return partial(_KINDS[kind], **{key: _value(text or "True") for key, _, text in pairs})


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
