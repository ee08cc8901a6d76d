"""Measure a few of a run's passes, for its report.

The measurement starts from the finished graph, so the forward pass runs unwatched: a dispatch mode
there would switch `torch.compile` off. The first three passes are measured, the 100th, and every
1000th.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import internals
from halfstep.memory import storages
from halfstep.memory.budget import Budget
from halfstep.memory.census import Census
from halfstep.memory.meter import Meter
from halfstep.memory.saved import Inspector
from halfstep.tensors import size_of
from halfstep.weights import fp32_sums

_EARLY, _GAP = (1, 2, 3, 100), 1000
_POINTS = 200  # of each half of the curve


class Level(NamedTuple):
    activations: int  # with temporaries
    gradients: int


class Pass(NamedTuple):
    """What one forward and backward pass held, beside the weights and the optimizer's state."""

    regions: dict[int | None, Counter[str]]
    activations: int  # as backward began
    activations_in_fp32: int
    hidden: bool
    gradients: int
    forward: list[Level]
    backward: list[Level]
    planned_peak: int | None

    @property
    def peak(self) -> int:
        return max(map(sum, (*self.forward, *self.backward)), default=0)


class Survey:
    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._models, self._device = models, device
        self.passes = 0
        self.highest: Pass | None = None

    def around(
        self, backward: AbstractContextManager[None], loss: Tensor, budget: Budget | None
    ) -> AbstractContextManager[None]:
        """The context for a backward, with a measurement if one is due."""
        self.passes = count = self.passes + 1
        if (count not in _EARLY and count % _GAP) or internals.is_transforming():
            return backward
        return self._measuring(backward, loss, budget)

    @contextmanager
    def _measuring(
        self, backward: AbstractContextManager[None], loss: Tensor, budget: Budget | None
    ) -> Iterator[None]:
        trace = None
        try:
            with backward, ExitStack() as hooks:  # a budget may still free tensors as it enters
                with storages.unobserved():
                    weights = list({w: None for model in self._models for w in model.parameters()})
                    resident = [*weights, *(b for model in self._models for b in model.buffers())]
                    census = Census(loss, self._device, resident, planned=budget is not None)
                    trace = _Trace(self._device, resident, lambda: self._gradient_bytes(weights))
                    trace.follow(census, loss, hooks)
                yield
                trace.finish()
        finally:  # a pass that ran out of memory is the one that people ask about
            if trace is not None:
                self._keep(census, trace, None if budget is None else budget.planned_peak())

    def _gradient_bytes(self, weights: list[nn.Parameter]) -> int:
        grads = [w.grad for w in weights if w.grad is not None and w.device == self._device]
        return sum(size_of(grad) for grad in grads)

    def _keep(self, census: Census, trace: "_Trace", planned_peak: int | None) -> None:
        found = Pass(
            dict(census.regions),
            max(census.growth, default=0),
            census.in_fp32,
            census.hidden,
            trace.after,
            _thinned([Level(size, trace.before) for size in census.growth]),
            _thinned(trace.levels()),
            planned_peak,
        )
        if self.highest is None or found.peak >= self.highest.peak:
            self.highest = found


class _Trace(Meter):
    """A meter that keeps every sample."""

    def __init__(
        self, device: torch.device, resident: list[Tensor], gradient_bytes: Callable[[], int]
    ) -> None:
        super().__init__(device, resident)
        self.device, self._gradient_bytes = device, gradient_bytes
        self._samples: list[Level] = []
        self.spared: set[int] = set()  # tensors that the next `track_all` must not touch
        self.before = self.after = gradient_bytes()

    def sample(self, scratch: int = 0) -> None:
        self._samples.append(Level(self.live + scratch, self.gradients))

    def follow(self, census: Census, loss: Tensor, hooks: ExitStack) -> None:
        """Takes the census's references, which would keep everything alive."""
        while census.held:
            self.track(census.held.pop())
        while census.replayers:
            replayer, _ = census.replayers.popitem()
            replayer.on_backward = _also_telling(weakref.ref(self), replayer.on_backward)
        nodes = fp32_sums.graph_of(loss)
        for (leaf, _), feeds in fp32_sums.feeds(nodes).items():
            if len(feeds) > 1 and isinstance(leaf, internals.AccumulateGrad):
                total = _Sum(self)
                for node, output in feeds:
                    hooks.enter_context(node.register_hook(partial(total.add, output)))
                hooks.enter_context(leaf.register_prehook(total.close))
        self.watch_backward(loss, hooks)

    def track_all(self, values: Iterable[Any]) -> int:
        spared, self.spared = self.spared, set()
        return super().track_all(value for value in values if id(value) not in spared)

    def finish(self) -> None:
        with storages.unobserved():
            self.after = self._gradient_bytes()

    def levels(self) -> list[Level]:
        """Gradients that are added to earlier ones take little new room, or none."""
        share = (self.after - self.before) / self.gradients if self.gradients and self.after else 1
        return [Level(live, self.before + int(made * share)) for live, made in self._samples]


class _Sum:
    """The gradient of a tied weight, counted by hand.

    Autograd adds in place only to a storage that Python has never seen, so tracking this one would
    cost a copy of what is often the largest tensor.
    """

    def __init__(self, trace: _Trace) -> None:
        self._trace, self._terms, self._size, self._in_place = trace, 0, 0, True

    def add(self, output: int, grads: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        grad, trace = grads[output], self._trace
        with internals.disable_function_modes():
            if grad is None or not storages.has_storage(grad):
                return
            fresh = internals.view_base(grad) is grad and all(grad is not each for each in given)
            size = size_of(grad) if grad.device == trace.device else 0
        self._terms += 1
        if self._terms == 1:
            self._in_place = fresh
        if fresh:
            trace.spared.add(id(grad))
            trace.sample(size)
        if not self._size and self._in_place:
            self._size = size
            trace.live += size

    def close(self, grads: tuple[Any, ...]) -> None:
        self._trace.live -= self._size
        if not self._in_place and self._terms > 1 and grads[0] is not None:
            with internals.disable_function_modes():  # two terms and their sum have just been there
                self._trace.sample(3 * size_of(grads[0]))


def _also_telling(
    trace: "weakref.ref[_Trace]", earlier: Callable[[], Inspector | None] | None
) -> Callable[[], Inspector | None]:
    def on_backward() -> Inspector | None:
        meter, other = trace(), None if earlier is None else earlier()
        if meter is None:
            return other

        def inspect(index: int, alive: dict[int, UntypedStorage]) -> None:
            if other is not None:
                other(index, alive)
            for storage in alive.values():
                meter.track(storage)
            meter.sample()

        return inspect

    return on_backward


def _thinned(levels: list[Level]) -> list[Level]:
    """The highest of each stretch, so that the peak survives."""
    width = -(-len(levels) // _POINTS) or 1
    return [max(levels[i : i + width], key=sum) for i in range(0, len(levels), width)]
