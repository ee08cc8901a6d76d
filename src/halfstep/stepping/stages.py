"""Measure the gradients, update the weights, settle the books."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _torch, errors
from halfstep import _torch_fsdp as fsdp
from halfstep.kernels import Kernels
from halfstep.optim._binding import BoundOptimizer
from halfstep.ranks import Ranks
from halfstep.ranks.replicas import Replicas, share
from halfstep.ranks.shards import SHARD_FIRST, Shards
from halfstep.scaling import LossScaler
from halfstep.scaling.history import ScaleHistory
from halfstep.stepping.result import Step
from halfstep.stepping.sharded import ShardedOptimizer
from halfstep.weights.gradients import Gradients, is_watched, real_values
from halfstep.weights.masters import Masters
from halfstep.weights.rollback import Overflow
from halfstep.weights.statistics import RunningStatistics

_CLIP_EPSILON = 1e-6  # as in `clip_grad_norm_`
_FP32_MAX = torch.finfo(torch.float32).max


class Measurement(NamedTuple):
    weights: list[Tensor]  # those with a gradient
    squares: Tensor  # for each of them
    norm: Tensor
    finite: Tensor
    multiplier: Tensor  # unscales and clips
    scale: Tensor | None


class Stepper:
    def __init__(
        self,
        gradients: Gradients,
        statistics: RunningStatistics,
        masters: Masters,
        kernels: Kernels,
        scaler: LossScaler,
        clip_norm: float | None,
    ) -> None:
        self.gradients, self.statistics, self.scaler = gradients, statistics, scaler
        self.optimizers: list[BoundOptimizer] = []
        self.schedulers: list[Any] = []
        self._positions: dict[int, tuple[int | None, int]] = {}
        self.history = ScaleHistory()
        self._masters, self._kernels, self.clip_norm = masters, kernels, clip_norm
        # Which gradients had overflowed when they were unscaled. An edit may hide that, but the
        # scale was too high all the same.
        self.overflows: dict[Tensor, Tensor] = {}
        self.ranks = Ranks()
        self.shards: Shards | None = None
        self.unchecked: list[nn.Module] = []  # models that have had no backward yet
        self.replicas = Replicas(self.ranks, gradients, masters)
        self._agreed = False
        # As trainers expect, a step then leaves other optimizers' gradients alone.
        self.clears_only_stepped = False

    def bind(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        compact: Sequence[Optimizer] = (),
    ) -> None:
        self.optimizers += [
            BoundOptimizer(o, self._masters, self._kernels, compact=o in compact)
            if self.shards is None
            else ShardedOptimizer(o, self._masters, self._kernels, self.shards, o in compact)
            for o in optimizers
        ]
        self.schedulers += schedulers
        self.refresh()

    def take_shards(self, shards: Shards) -> None:
        self.shards = shards
        shards.enlist(self.ranks, self.gradients)
        for group in self.ranks.groups:
            self._share_scale(group)

    def _share_scale(self, group: Any) -> None:
        self.scaler._set_state(**share(self.scaler._state(), group))

    def release(self) -> None:
        """Leave the optimizers plain, and any gradients true."""
        with _plain_arithmetic():
            self.gradients.unscale()
        self.gradients.release()
        self.replicas.detach()
        self.statistics.detach()
        for bound in self.optimizers:
            bound.release()

    def refresh(self) -> None:
        """Take in parameters that have joined an optimizer."""
        for position, bound in enumerate(self.optimizers):
            if bound.refresh():
                new = {
                    weight: f"optimizer[{position}] parameter {index}"
                    for index, weight in enumerate(bound.weights)
                    if weight not in self.gradients.names
                }
                if taken := [name for weight, name in new.items() if is_watched(weight)]:
                    bound.forget_groups()
                    raise ValueError(
                        f"{errors.listing(taken)} already belong to another run. Take them out "
                        "of this optimizer, or prepare both models in one call."
                    )
                self.gradients.watch(new)

    def backward(
        self, loss: Tensor, policy: AbstractContextManager[object], **options: Any
    ) -> None:
        self.refresh()
        if self.unchecked:
            modules = (module for model in self.unchecked for module in model.modules())
            if self.shards is None and any(map(fsdp.is_unit, modules)):  # it replaced our weights
                raise RuntimeError(f"fully_shard came after halfstep.prepare. {SHARD_FIRST}")
            self.unchecked = []
        if (group := self.replicas.take_up()) is not None:
            self._share_scale(group)
        self.gradients.backward(loss, self.scaler._scale, policy, **options)
        self.overflows = {}

    def unscale(self) -> None:
        self.refresh()
        self.gradients.check_origin()
        weights = [weight for weight in self.gradients.names if weight.grad is not None]
        with _plain_arithmetic():
            if weights and self.gradients.scale is not None and not self.gradients.unscaled:
                self.overflows = dict(zip(weights, self._squares(weights) * 0, strict=True))
        self.gradients.unscale()  # with grad mode as it is: `create_graph` may have left a graph

    def step(self, closure: Callable[[], Any] | None, optimizer: Optimizer | None) -> Step:
        self._agreed = False
        try:
            if self.ranks.error is not None:
                error, self.ranks.error = self.ranks.error, None
                raise error
            return self._step(closure, optimizer)
        except Exception:
            if self.ranks.groups and not self._agreed:
                self._release_other_ranks()
            raise

    def _release_other_ranks(self) -> None:
        """They are waiting in the step's collective. Every rank gives this step up."""
        self.ranks.report_failure()
        self.discard()
        if self.ranks.device.type != "cpu":  # the others do not wait to read why, and only skip
            skipped = torch.tensor(False, device=self.ranks.device)
            self.scaler._record(skipped, torch.zeros(0), list)

    def _step(self, closure: Callable[[], Any] | None, optimizer: Optimizer | None) -> Step:
        self.refresh()
        chosen = self._choose(optimizer, closure is not None)
        if closure is not None:
            if len(chosen) == 1 and chosen[0].takes_closure and not chosen[0].is_fused():
                return self._step_by_closure(chosen[0], closure)
            with torch.enable_grad():
                closure()
        with _plain_arithmetic():
            measured = self.measure(chosen)
            self.update(chosen, measured)
            return self.settle(chosen, measured)

    def _choose(self, optimizer: Optimizer | None, has_closure: bool) -> list[BoundOptimizer]:
        if not self.optimizers:
            raise RuntimeError("This run has no optimizer to step. Pass one to halfstep.prepare.")
        chosen = [b for b in self.optimizers if optimizer is None or b.optimizer is optimizer]
        if not chosen:
            raise ValueError(
                "That optimizer is not one of this run's. Name one that halfstep.prepare was given."
            )
        for bound in chosen:
            if bound.needs_closure and not (has_closure and len(chosen) == 1):
                raise ValueError(
                    f"{type(bound.optimizer).__name__} evaluates the loss itself, so it must step "
                    "alone and with a closure: `run.step(closure, optimizer=...)`."
                )
        return chosen

    def measure(self, chosen: Sequence[BoundOptimizer]) -> Measurement:
        gradients = self.gradients
        gradients.check_origin()
        weights = [w for bound in chosen for w in bound.weights if w.grad is not None]
        if len(chosen) > 1:
            weights = list(dict.fromkeys(weights))
        if not weights:
            raise RuntimeError(
                "run.step() found no gradients. Call run.backward(loss) before it, with no "
                "zero_grad() in between. A run ignores what another run's backward leaves on its "
                "parameters: to train two models on one loss, prepare them in one call."
            )
        squares = self._squares(weights)
        if self.overflows:
            none = squares.new_zeros(())
            squares = squares + torch.stack([self.overflows.get(w, none) for w in weights])
        norm = squares.sum().sqrt()
        multiplier = torch.ones_like(norm)
        if gradients.scale is not None and not gradients.unscaled:
            multiplier = gradients.scale.to(norm).reciprocal()
            norm = norm * multiplier
        finite = norm < torch.inf
        if gradients.scale is not None:  # a scale below 1 can hide an overflow of fp32
            finite &= squares.max().sqrt() * multiplier <= squares.max().sqrt().clamp(min=_FP32_MAX)
        if self.ranks.groups:
            norm, finite = self._agree(weights, squares * multiplier.square(), finite)
        if self.clip_norm:
            multiplier = multiplier * (self.clip_norm / (norm + _CLIP_EPSILON)).clamp(max=1)
        gradients.warn_if_edited_while_scaled(weights, finite)
        return Measurement(weights, squares, norm, finite, multiplier.float(), gradients.scale)

    def _agree(
        self, weights: list[Tensor], squares: Tensor, finite: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The norm and the verdict over all ranks."""
        self._agreed = True
        total = self.ranks.total(weights, squares, finite)
        if total.failed.is_cpu and total.failed:
            self.discard()
            raise RuntimeError(
                "Another rank raised an error in this step, so no rank took it, and its gradients "
                "are discarded. The cause is in that rank's traceback."
            )
        return total.squares.sqrt(), total.finite

    def _squares(self, weights: list[Tensor]) -> Tensor:
        return self._kernels.sum_squares([real_values(w.grad) for w in weights])  # type: ignore[arg-type]

    def update(self, chosen: Sequence[BoundOptimizer], measured: Measurement) -> None:
        plans = [bound.plan() for bound in chosen]
        # An optimizer's own code may refuse, so it goes first, while nothing has changed.
        for bound, plan in zip(chosen, plans, strict=True):
            bound.step_own_code(plan, measured.multiplier, measured.finite)
        for bound, plan in zip(chosen, plans, strict=True):
            bound.step_fused(plan, measured.multiplier, measured.finite)

    def settle(self, chosen: Sequence[BoundOptimizer], measured: Measurement) -> Step:
        self.statistics.settle(measured.finite)
        self._masters.withdraw_offers()
        self._clear_spent(measured.weights)
        self.history.note(measured.finite, measured.scale)
        names = self.gradients.names
        self.scaler._record(
            measured.finite, measured.squares, lambda: [names[w] for w in measured.weights]
        )
        if self.schedulers and measured.finite:
            idle = [bound.optimizer for bound in self.optimizers if bound not in chosen]
            for scheduler in self.schedulers:
                if getattr(scheduler, "optimizer", None) not in idle:
                    self._advance(scheduler)
        return Step(measured.finite, measured.norm, measured.scale)

    def _clear_spent(self, weights: list[Tensor]) -> None:
        if self.clears_only_stepped:
            for weight in weights:
                weight.grad = None
            if any(weight.grad is not None for weight in self.gradients.names):
                self.unscale()  # the scale is about to move
                return
        self.clear()

    def _advance(self, scheduler: Any) -> None:
        position = getattr(scheduler, "last_epoch", None)
        left_at, overtaken = self._positions.get(id(scheduler), (None, 0))
        overtaken = overtaken + 1 if left_at is not None and position == left_at + 1 else 0
        if overtaken == 2:  # once could be a loaded state
            warnings.warn(
                f"{type(scheduler).__name__} moves twice for each update: run.step() steps it, and "
                "so does your loop. Remove the `scheduler.step()`.",
                stacklevel=6,
            )
        scheduler.step()
        self._positions[id(scheduler)] = getattr(scheduler, "last_epoch", None), overtaken

    def refuse(self, error: Exception) -> bool:
        """Give the step up. Returns whether `error` must wait for `step`, where all ranks meet."""
        self.discard()
        self.ranks.error = error if self.ranks.groups else None
        return self.ranks.error is not None

    def discard(self) -> None:
        """Forget the step that is under way, as if its batches had never been seen."""
        with _plain_arithmetic():
            self.statistics.settle(torch.tensor(False))
        self.clear()

    def clear(self) -> None:
        self.gradients.clear()
        self.overflows = {}

    def _step_by_closure(self, bound: BoundOptimizer, closure: Callable[[], Any]) -> Step:
        """For an optimizer that decides itself where and how often to evaluate."""
        history: list[Measurement] = []
        plain = _plain_arithmetic(grad=True)

        def measure() -> Tensor:
            history.append(self.measure([bound]))
            if not history[-1].finite:
                raise Overflow
            return history[-1].multiplier

        def evaluate(afresh: bool) -> tuple[Any, Tensor]:
            nonlocal plain
            self._agreed = False
            plain.close()  # the closure runs in the caller's context
            try:
                if afresh:
                    self.clear()
                with torch.enable_grad():
                    loss = closure()
            finally:
                plain = _plain_arithmetic(grad=True)
            return loss, measure()

        try:
            given = any(weight.grad is not None for weight in bound.weights)
            bound.step_with_closure(evaluate, measure() if given else torch.ones(()))
            outcome = history[-1 if given else 0] if history else self.measure([bound])
        except Overflow:
            outcome = history[-1]
        finally:
            plain.close()
        with _plain_arithmetic():
            return self.settle([bound], outcome)


def _plain_arithmetic(grad: bool = False) -> ExitStack:
    """Keeps the caller's autocast and cast policy, if any, away from the optimizer's own maths."""
    stack = ExitStack()
    stack.enter_context(_torch.disable_autocast())
    if not grad:
        stack.enter_context(torch.no_grad())
    return stack
