"""Train one model in several set-ups, side by side, and measure each."""

import copy
import gc
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn
from torch.autograd import profiler

from halfstep.cli.language import Corpus, warm_up_and_decay
from halfstep.cli.trainers import SetUp, Trainer

BATCH_SIZE = 16
_LEARNING_RATE = 2e-3
# Stock 16-bit arithmetic is many times slower than fp32 on some CPUs.
_TOLERATED_SLOWDOWN, _GRACE_SECONDS = 1.5, 3.0


@dataclass
class Entrant:
    name: str
    trainer: Trainer
    peak_bytes: int
    step_seconds: list[float] = field(default_factory=list)
    stopped: bool = False

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)


def compare(
    set_ups: Mapping[str, SetUp],
    model: nn.Module,
    corpus: Corpus,
    steps: int,
    on_step: Callable[[int, float], None],
) -> list[Entrant]:
    """Train a copy of `model` in each set-up. They take turns, so other load slows all alike.

    The first is the baseline, and the last is the one whose loss `on_step` gets. Any between them
    is stopped if it falls far behind the baseline.
    """
    entrants = []
    for name, set_up in set_ups.items():
        peak = peak_tensor_bytes(set_up, model, corpus.batch(0, BATCH_SIZE))
        entrants.append(Entrant(name, set_up(copy.deepcopy(model)), peak))
    for step in range(steps):
        batch = corpus.batch(step, BATCH_SIZE)
        learning_rate = _LEARNING_RATE * warm_up_and_decay(step, steps)
        allowed = _TOLERATED_SLOWDOWN * sum(entrants[0].step_seconds) + _GRACE_SECONDS
        for entrant in entrants[1:-1]:
            entrant.stopped |= sum(entrant.step_seconds) > allowed
        for entrant in entrants:
            if not entrant.stopped:
                start = time.perf_counter()
                loss = entrant.trainer.step(batch, learning_rate)
                entrant.step_seconds.append(time.perf_counter() - start)
        on_step(step + 1, loss)
    return entrants


def peak_tensor_bytes(set_up: SetUp, model: nn.Module, batch: Tensor) -> int:
    """The most that torch's allocator holds at once for a new copy of `model` in training.

    Resident memory would not do: for a model this small, the libraries' own would swamp it.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    gc.collect()
    with profiler.profile(profile_memory=True, use_kineto=True) as recording:
        trainer = set_up(copy.deepcopy(model))
        for _ in range(2):  # the optimizer has its state only from the second step on
            trainer.step(batch, _LEARNING_RATE)
        del trainer
        gc.collect()  # the profiler expects to see the end of what it saw begin
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        recording.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    changes = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    before = changes[0]["args"]["Total Allocated"] - changes[0]["args"]["Bytes"]
    return max(change["args"]["Total Allocated"] for change in changes) - before
