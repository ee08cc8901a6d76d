"""Measure one pass for the planner, stretch by stretch, while it keeps nothing."""

import weakref
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from halfstep.memory import planner, storages
from halfstep.memory.meter import Meter
from halfstep.memory.replay import Replayer, Storages


class Profiler(Meter):
    """Measures two peaks for each stretch of a pass: with its gradients, and without.

    A new stretch starts where a region's forward ends, and where its replay begins.
    """

    def __init__(self, device: torch.device, resident: Iterable[Tensor]) -> None:
        super().__init__(device, resident)
        self.calls: dict[Hashable, planner.Call] = {}
        self.with_gradients, self.without_gradients = [0], [0]
        self._levels = [0]  # the live bytes as each stretch began
        self._twice: list[tuple[int, int]] = []  # the stretches of two replays of one call
        self._replayers = weakref.WeakKeyDictionary[Replayer, planner.Call]()

    def sample(self, scratch: int = 0) -> None:
        self._note_level(scratch)

    def _note_level(self, more: int) -> None:
        now = self.live + more
        self.without_gradients[-1] = max(self.without_gradients[-1], now)
        self.with_gradients[-1] = max(self.with_gradients[-1], now + self.gradients)

    def mark(self) -> int:
        """Start a new stretch, and return its number."""
        self.with_gradients.append(0)
        self.without_gradients.append(0)
        self._levels.append(self.live)
        self.sample()
        return len(self.with_gradients) - 1

    def add_call(self, key: Hashable, replayer: Replayer, sizes: dict[int, int]) -> planner.Call:
        """Note a call of a region that has ended, and could have kept `sizes`."""
        for holder in replayer.holders.values():
            if isinstance(holder, storages.Resident):
                self.track(holder.storage)
        call = planner.Call(key, replayer.structure, sizes, replayer.program, self.mark())
        self.calls[key] = self._replayers[replayer] = call
        return call

    def before_replay(self, replayer: Replayer) -> None:
        if replayer in self._replayers:  # no plan can keep what a stock checkpoint makes again
            call, stretch = self._replayers[replayer], self.mark()
            if call.end is not None:
                self._twice.append((call.end, stretch))
            call.end = stretch

    def allow_for_early_replays(self, loss_bytes: int) -> None:
        """No hook has watched the backward of `autograd.grad`. It rises as the later one does."""
        for early, late in reversed(self._twice):
            rise = self.without_gradients[late] - self._levels[late]
            for peaks in (self.with_gradients, self.without_gradients):
                peaks[early] = max(peaks[early], self._levels[early] + loss_bytes + rise)

    def during_replay(self, replayer: Replayer, alive: Storages, scratch: int) -> None:
        super().during_replay(replayer, alive, scratch)
        # Under a plan, those yet to be made may have been kept, and be here already.
        sizes = self._replayers[replayer].sizes if replayer in self._replayers else {}
        self._note_level(sum(sizes[value] for value in sizes.keys() - alive.keys()))
