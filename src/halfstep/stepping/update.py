"""One optimizer step of an engine, from the gradient norm to the schedulers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import errors
from halfstep.optim.binding import BoundOptimizer
from halfstep.scaling.scaler import scale_of
from halfstep.stepping.engine import Engine
from halfstep.stepping.result import Step
from halfstep.stepping.state import Verdict, plain_arithmetic, stamp
from halfstep.weights.rollback import Overflow


def take_step(
    engine: Engine,
    closure: Callable[[], Any] | None,
    optimizer: Optimizer | None,
    clip_norm: Callable[[], float | None],
    keep_others: bool = False,
) -> Step:
    """Take the gradient norm, apply the update, then advance the loss scale and schedulers.

    Args:
        clip_norm: Gives the limit, which a trainer may set from within the closure.
        keep_others: Leave the gradients of the optimizers that do not step, as torch does.
    """
    current = engine.current
    refusal, current.refusal, current.agreed = current.refusal, None, False
    try:
        if refusal is not None and (closure is None or engine.ranks.groups):  # else a new batch
            raise refusal
        engine.groups[0].memory.before_update()
        engine.refresh()
        chosen = _choose(engine, optimizer, closure is not None)
        measure = partial(_measure, engine, chosen, clip_norm)
        if closure and len(chosen) == 1 and chosen[0].takes_closure and not chosen[0].is_fused():
            verdict = _update_by_closure(engine, chosen[0], closure, measure)
        else:
            verdict = _update(engine, chosen, closure, measure)
    except Exception:
        if engine.ranks.groups and not current.agreed:
            _release_other_ranks(engine)
        raise
    with plain_arithmetic():
        return _finish(engine, chosen, verdict, keep_others)


def _release_other_ranks(engine: Engine) -> None:
    """They are waiting in the step's collective. Every rank gives this step up."""
    engine.ranks.report_failure()
    engine.discard()
    if engine.ranks.device.type != "cpu":  # the others do not wait to read why, and only skip
        skipped = torch.tensor(False, device=engine.ranks.device)
        scale_of(engine.scaler).record(skipped, torch.zeros(0), list)


def _choose(engine: Engine, optimizer: Optimizer | None, has_closure: bool) -> list[BoundOptimizer]:
    if not engine.optimizers:
        raise RuntimeError("This run has no optimizer to step. Pass one to halfstep.prepare.")
    chosen = [b for b in engine.optimizers if optimizer is None or b.optimizer is optimizer]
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


def _measure(
    engine: Engine, chosen: list[BoundOptimizer], limit: Callable[[], float | None]
) -> Verdict:
    engine.check_origin()
    weights = [w for bound in chosen for w in bound.weights if w.grad is not None]
    if len(chosen) > 1:
        weights = list(dict.fromkeys(weights))
    if not weights:
        raise RuntimeError(
            "run.step() found no gradients. Call run.backward(loss) before it, with no "
            "zero_grad() in between. A run ignores what another run's backward leaves on its "
            "parameters: to train two models on one loss, prepare them in one call."
        )
    verdict = engine.current.measure(weights, engine.kernels)
    if engine.ranks.groups:
        verdict = _agree(engine, verdict)
    # All of them edited is the mark of a `clip_grad_norm_` left over from another loop.
    stamps = engine.current.stamps if engine.current.carried is not None else {}
    edited = (stamps.get(w) not in (None, stamp(w.grad)) for w in weights)
    if stamps and len(weights) > 1 and all(edited) and verdict.finite:
        errors.warn(
            "Every gradient was edited while it still carried the loss scale, so a limit such "
            "as clip_grad_norm_'s was far too tight. Call run.unscale() before editing, or "
            "pass clip_norm= to halfstep.prepare."
        )
    return verdict.clipped(limit())


def _agree(engine: Engine, own: Verdict) -> Verdict:
    engine.current.agreed = True
    total = engine.ranks.total(own.weights, own.squares * own.multiplier.square(), own.finite)
    if total.failed.is_cpu and total.failed:
        engine.discard()
        raise RuntimeError(
            "Another rank raised an error in this step, so no rank took it, and its gradients "
            "are discarded. The cause is in that rank's traceback."
        )
    return own._replace(norm=total.squares.sqrt(), finite=total.finite)


def _update(
    engine: Engine, chosen: list[BoundOptimizer], closure: Any, measure: Callable[[], Verdict]
) -> Verdict:
    if closure is not None:
        with torch.enable_grad():
            closure()
    with plain_arithmetic():
        verdict = measure()
        plans = [(bound, bound.plan()) for bound in chosen]
        # An optimizer's own code may refuse, so it goes first, while nothing has changed.
        for bound, plan in plans:
            bound.step_own_code(plan, verdict.multiplier, verdict.finite)
        for bound, plan in plans:
            bound.step_fused(plan, engine.kernels, verdict.multiplier, verdict.finite)
    return verdict


def _update_by_closure(
    engine: Engine,
    bound: BoundOptimizer,
    closure: Callable[[], Any],
    measure: Callable[[], Verdict],
) -> Verdict:
    """For an optimizer that decides itself where and how often to evaluate."""
    history: list[Verdict] = []
    plain = plain_arithmetic(grad=True)

    def multiplier() -> Tensor:
        history.append(measure())
        if not history[-1].finite:
            raise Overflow
        return history[-1].multiplier

    def evaluate(afresh: bool) -> tuple[Any, Tensor]:
        nonlocal plain
        engine.current.agreed = False
        plain.close()  # the closure runs in the caller's context
        try:
            if afresh:
                engine.clear()
            with torch.enable_grad():
                loss = closure()
        finally:
            plain = plain_arithmetic(grad=True)
        return loss, multiplier()

    try:
        given = any(weight.grad is not None for weight in bound.weights)
        bound.step_with_closure(evaluate, multiplier() if given else torch.ones(()))
        return history[-1 if given else 0] if history else measure()
    except Overflow:
        return history[-1]
    finally:
        plain.close()


def _finish(
    engine: Engine, chosen: list[BoundOptimizer], verdict: Verdict, keep_others: bool
) -> Step:
    weights, squares, norm, finite, _ = verdict
    scale = engine.current.scale
    engine.buffers.settle(finite)
    engine.states.forget_loads()
    for weight in weights if keep_others else ():
        weight.grad = None
    if keep_others and engine.gradients.present():
        engine.unscale()  # the scale is about to move
    else:
        engine.clear()
    engine.history.note(finite, scale)
    scale_of(engine.scaler).record(
        finite, squares, lambda: [engine.states[w].name for w in weights]
    )
    if engine.schedulers and finite:
        engine.schedulers.advance([b.optimizer for b in engine.optimizers if b not in chosen])
    return Step(finite, norm, scale)
