"""Drive an engine as torch's `GradScaler` would: one optimizer at a time, and then one update.

Unlike `run.step`, a step here leaves the gradients, unscaled, for the loop to read and to zero. The
scale moves only in `update`.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import internals
from halfstep.scaling.runs import Finding, combined
from halfstep.scaling.scaler import runs_of, scale_of
from halfstep.stepping.engine import Engine
from halfstep.stepping.state import Phase, Verdict, plain_arithmetic
from halfstep.stepping.update import take_step

_UPDATE = "Call scaler.update() at the end of each iteration, after all optimizers have stepped."


def hand_to_scaler(engine: Engine) -> None:
    """Until the engine is detached. Its optimizers keep the loop alive."""
    if internals.faking_mode() is None:  # a plan only borrows the scaler
        loop, runs = Loop(engine), runs_of(engine.scaler)
        for bound in engine.optimizers:
            bound.on_release(partial(runs.remove, loop))
        if engine.optimizers:
            runs.add(loop)


class Loop:
    """What the methods of a run's scaler do."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def weights(self) -> Container[Tensor]:
        return self._engine.gradients.watched

    def steps(self, optimizer: Optimizer) -> bool:
        return self._engine.bound(optimizer) is not None

    def note_scaling(self) -> None:
        self._engine.current.has_scaled = True

    def backward(self, loss: Tensor, factor: Tensor | None, *arguments: Any) -> None:
        engine = self._engine
        chosen = engine.options.scaler is not None or torch.float16 in engine.groups[0].casts.dtypes
        if not chosen:  # else losses are scaled, or the user has decided that they are not
            engine.bypasses.check_unscaled(loss)
        engine.backward(loss, *arguments, scaled_by=factor)

    def unscale(self, optimizer: Optimizer) -> None:
        engine = self._engine
        self._check_not_stepped(optimizer)
        if optimizer in engine.current.checked:
            raise RuntimeError(
                "These gradients are already unscaled. Call unscale_() once for each optimizer, "
                f"before step(). {_UPDATE}"
            )
        self._begin()
        engine.unscale(self._weights(optimizer))
        if engine.scaler.is_enabled():  # torch's does nothing otherwise, however often
            engine.current.checked.add(optimizer)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        engine, results = self._engine, []
        self._check_not_stepped(optimizer)
        self._begin()
        weights = [weight for weight in self._weights(optimizer) if weight.grad is not None]
        if closure is not None:
            for weight in filter(engine.current.spent.covers, weights):
                weight.grad = None  # or an overflow of the last step would skip this one too
        elif not weights and self._may_idle():
            engine.current.stepped[optimizer] = None
            return None

        def evaluate() -> Any:
            results.append(closure())  # type: ignore[misc]
            return results[-1]

        def conclude(verdict: Verdict) -> None:
            engine.current.stepped[optimizer] = verdict
            if engine.current.carried is not None:
                engine.unscaling.unscale(verdict.weights)
            engine.current.spent.add(verdict.weights)
            for weight in verdict.weights if engine.current.overflows else ():
                engine.current.overflows.pop(weight, None)  # the verdict has them

        limit = engine.options.clip_norm
        take_step(engine, closure and evaluate, optimizer, lambda: limit, conclude=conclude)
        return results[0] if results else None

    def awaits_update(self) -> bool:
        return bool(self._engine.current.stepped or self._engine.current.checked)

    def finding(self) -> Finding | None:
        """Of all optimizers since the last update, also of those that were only unscaled."""
        engine, current = self._engine, self._engine.current
        verdicts = filter(None, current.stepped.values())
        found = [(each.finite, each.squares, each.weights) for each in verdicts]
        with plain_arithmetic():
            if current.overflows:  # a step has taken its own out
                weights, marks = list(current.overflows), [*current.overflows.values()]
                squares = torch.stack([mark.to(marks[0].device) for mark in marks])
                finite = squares.isfinite().all()
                if engine.ranks.groups:
                    finite = engine.ranks.total(weights, squares, finite).finite
                engine.buffers.settle(finite)
                found.append((finite, squares, weights))
            if not found:
                return None
            whole = combined([Finding(*each[:2], partial(self._names, each[2])) for each in found])
            engine.history.note(whole.finite, current.scale)
        return whole

    def end(self) -> None:
        """Once the scale has moved. Gradients that go on adding up must follow it."""
        engine, current = self._engine, self._engine.current
        current.stepped, current.has_scaled = {}, False
        current.checked.clear()
        if current.phase in (Phase.SPOILED, Phase.TORN):
            return
        stepped = {weight for bound in engine.optimizers for weight in bound.weights}
        pending = engine.unscaling.pending()
        done = [weight for weight in pending if weight in current.unscaled or weight not in stepped]
        current.spent.note_kept()  # the loop may have zeroed them already
        current.spent.add(done)
        if len(done) == len(pending) or current.phase is Phase.IDLE:
            current.enter(Phase.IDLE, None)
        else:
            with plain_arithmetic():
                engine.unscaling.carry(scale_of(engine.scaler).in_force())

    def _begin(self) -> None:
        engine = self._engine
        if engine.scaler.is_enabled():
            engine.unscaling.by_optimizer = True
            if engine.current.takes_assigned:
                engine.current.enter(Phase.ACCUMULATING, scale_of(engine.scaler).in_force())

    def _may_idle(self) -> bool:
        """Without scaling, torch steps an optimizer that has no gradients, which does nothing."""
        engine, current = self._engine, self._engine.current
        if engine.scaler.is_enabled() or engine.ranks.groups or current.refusal is not None:
            return False
        engine.check_whole()
        return current.phase is not Phase.IDLE or bool(engine.gradients.present())

    def _check_not_stepped(self, optimizer: Optimizer) -> None:
        if optimizer in self._engine.current.stepped:
            raise RuntimeError(f"This optimizer has already stepped. {_UPDATE}")

    def _weights(self, optimizer: Optimizer) -> Sequence[Tensor]:
        self._engine.refresh()
        bound: Any = self._engine.bound(optimizer)
        return bound.weights

    def _names(self, weights: list[Tensor]) -> list[str]:
        return [self._engine.states[weight].name for weight in weights]
