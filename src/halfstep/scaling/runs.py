"""The runs that a `LossScaler` was given to, and that its methods then drive."""

import gc
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.weights.fp32_sums import leaves_of


class Finding(NamedTuple):
    """What `update` learns from: the arguments of `Scale.record`."""

    finite: Tensor
    squares: Tensor
    names: Callable[[], Sequence[str]]


def combined(findings: Sequence[Finding]) -> Finding:
    if len(findings) == 1:
        return findings[0]
    device = findings[0].finite.device
    return Finding(
        torch.stack([each.finite.to(device) for each in findings]).all(),
        torch.cat([each.squares.to(findings[0].squares) for each in findings]),
        lambda: [name for each in findings for name in each.names()],
    )


class Driven(Protocol):
    """The side of `stepping.loop.Loop` that a scaler uses."""

    @property
    def weights(self) -> Container[Tensor]: ...
    def steps(self, optimizer: Optimizer) -> bool: ...
    def note_scaling(self) -> None: ...
    def backward(self, loss: Tensor, factor: Tensor | None, *arguments: Any) -> None: ...
    def unscale(self, optimizer: Optimizer) -> None: ...
    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any: ...
    def awaits_update(self) -> bool: ...
    def finding(self) -> Finding | None: ...
    def end(self) -> None: ...


class Runs:
    """Nearly always one. They are held weakly, since a scaler may serve one run after another."""

    def __init__(self) -> None:
        self._held: list[weakref.ref[Driven]] = []

    def add(self, run: Driven) -> None:
        self._held = [*map(weakref.ref, self.alive()), weakref.ref(run)]

    def remove(self, run: Driven) -> None:
        self._held = [weakref.ref(each) for each in self.alive() if each is not run]

    def alive(self) -> list[Driven]:
        return [run for ref in self._held if (run := ref()) is not None]

    def find(self, optimizer: Optimizer) -> Driven | None:
        return next((run for run in self.alive() if run.steps(optimizer)), None)

    def owner(self, optimizer: Optimizer) -> Driven | None:
        """None only if the scaler is on its own."""
        if (run := self.find(optimizer)) is not None or not self.alive():
            return run
        gc.collect()  # a run that has been dropped has no say
        if self.alive():
            raise RuntimeError(
                f"This scaler belongs to a halfstep run, and the {type(optimizer).__name__} that "
                "it was given is not one of that run's. Pass all optimizers to halfstep.prepare, "
                "as a list, and name one of those here; or call run.unscale() and run.step()."
            )
        return None

    def backward(self, loss: Tensor, factor: Tensor | None, *arguments: Any) -> None:
        runs = self.alive()
        if len(runs) > 1:
            leaves = leaves_of(loss)[0]
            runs = [run for run in runs if any(leaf in run.weights for leaf in leaves)]
        if len(runs) == 1:
            runs[0].backward(loss, factor, *arguments)
        elif runs and factor is not None:
            raise RuntimeError(
                "This loss reaches several runs that share one scaler, so it is not clear which "
                "it trains. Give each run a scaler of its own, or prepare the models in one call."
            )
        else:
            loss.backward(*arguments)
