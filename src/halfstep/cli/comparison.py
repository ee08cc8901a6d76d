"""One training recipe in stock PyTorch and in halfstep, and their side-by-side measurement."""

import copy
import gc
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.cli.language_model import Corpus, next_byte_loss, warm_up_and_decay

BATCH_SIZE = 16
_LEARNING_RATE, _CLIP_NORM = 2e-3, 1.0
# Stock 16-bit arithmetic is many times slower than fp32 on some CPUs.
_TOLERATED_SLOWDOWN, _GRACE_SECONDS = 1.5, 3.0


class StockTrainer:
    """Stock PyTorch: fused AdamW, autocast if `dtype` has 16 bits, optional checkpointing."""

    def __init__(
        self, model: Any, dtype: torch.dtype = torch.float32, checkpointed: bool = False
    ) -> None:
        self.model, self._dtype = model, dtype
        self._optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self._scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
        for layer in model.layers if checkpointed else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def step(self, batch: Tensor, learning_rate: float) -> float:
        """Train on one batch, and return its loss."""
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


class HalfstepTrainer:
    """The same recipe with halfstep. `options` go to `halfstep.prepare`."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.model = model
        self._optimizer = torch.optim.AdamW(model.parameters())
        self.run = halfstep.prepare(model, self._optimizer, clip_norm=_CLIP_NORM, **options)

    def step(self, batch: Tensor, learning_rate: float) -> float:
        """Train on one batch, and return its loss."""
        self._optimizer.param_groups[0]["lr"] = learning_rate
        loss = next_byte_loss(self.model, batch)
        self.run.backward(loss)
        self.run.step()
        return loss.item()


Trainer = StockTrainer | HalfstepTrainer
SetUp = Callable[[nn.Module], Trainer]


@dataclass
class Result:
    """One set-up in the comparison, with its measurements."""

    name: str
    trainer: Trainer
    peak_bytes: int
    step_seconds: list[float] = field(default_factory=list)
    stopped: bool = False

    @torch.no_grad()
    def loss_on(self, windows: Tensor) -> float:
        """What was learnt, judged alike for every trainer: on a plain fp32 copy of its model."""
        return next_byte_loss(copy.deepcopy(self.trainer.model).float(), windows).item()


def compare(
    set_ups: Mapping[str, SetUp],
    model: nn.Module,
    corpus: Corpus,
    steps: int,
    on_step: Callable[[int, float], None],
) -> list[Result]:
    """Train a copy of `model` in each set-up. They take turns, so other load slows all alike.

    The first is the baseline, and `on_step` gets the loss of the last. A stock set-up between
    them is stopped if it falls far behind the baseline.
    """
    results = []
    for name, set_up in set_ups.items():
        peak = peak_tensor_bytes(set_up, model, corpus.batch(0, BATCH_SIZE))
        results.append(Result(name, set_up(copy.deepcopy(model)), peak))
    for step in range(steps):
        batch = corpus.batch(step, BATCH_SIZE)
        learning_rate = _LEARNING_RATE * warm_up_and_decay(step, steps)
        allowed = _TOLERATED_SLOWDOWN * sum(results[0].step_seconds) + _GRACE_SECONDS
        for result in results[1:-1]:
            if not isinstance(result.trainer, HalfstepTrainer):
                result.stopped |= sum(result.step_seconds) > allowed
        for result in results:
            if not result.stopped:
                start = time.perf_counter()
                loss = result.trainer.step(batch, learning_rate)
                result.step_seconds.append(time.perf_counter() - start)
        on_step(step + 1, loss)
    return results


def peak_tensor_bytes(set_up: SetUp, model: nn.Module, batch: Tensor) -> int:
    """The most that torch's allocator holds at once for a new copy of `model` in training.

    Resident memory would not do: for a model this small, the libraries' own would swamp it.
    The allocator does not see offloaded blocks that are mapped in, so the room for those is added.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    gc.collect()
    with profiler.profile(profile_memory=True, use_kineto=True) as recording:
        trainer = set_up(copy.deepcopy(model))
        for _ in range(2):  # the optimizer has its state only from the second step on
            trainer.step(batch, _LEARNING_RATE)
        away = trainer.run.report().offloaded if isinstance(trainer, HalfstepTrainer) else None
        del trainer
        gc.collect()  # the profiler expects to see the end of what it saw begin
    events: list[Any] = recording.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate(change.nbytes() for change in changes)) + (away.window if away else 0)
