"""One optimizer step of an engine, from the gradient norm to the schedulers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import devices, internals
from halfstep.interrupts import uninterrupted
from halfstep.optim.binding import BoundOptimizer
from halfstep.scaling.scaler import scale_of
from halfstep.stepping.engine import Engine
from halfstep.stepping.result import Step, on_reading
from halfstep.stepping.state import Phase, Verdict, plain_arithmetic, stamp
from halfstep.weights.rollback import Overflow

Limit = Callable[[], float | None]


@internals.outside_graphs
def take_step(
    engine: Engine,
    closure: Callable[[], Any] | None,
    optimizer: Optimizer | None,
    clip_norm: Limit,
    keep_others: bool = False,
    *,
    conclude: Callable[[Verdict], None] | None = None,
) -> Step:
    """Take the gradient norm, apply the update, then advance the loss scale and schedulers.

    If it raises, the step was taken whole, or not at all, or the phase is TORN.

    Args:
        clip_norm: Gives the limit, which a trainer may set from within the closure.
        keep_others: Leave the gradients of the optimizers that do not step, as torch does.
        conclude: Takes the place of clearing the gradients and moving the loss scale.
    """
    current, begun = engine.current, list[object]()  # whatever may have changed the run
    refusal, current.refusal, current.agreed = current.refusal, None, False
    with ExitStack() as stack:
        try:
            # A closure brings a new batch, which the last one's refusal does not concern.
            if refusal is not None and (closure is None or engine.ranks.groups):
                raise refusal
            current.check_not_torn()
            engine.edits.read_marks(trust=True)
            engine.groups[0].memory.before_update()
            if engine.offload is not None:
                engine.offload.before_update()
            engine.refresh()
            chosen = _choose(engine, optimizer, closure is not None)
            first = chosen[0]
            if closure and len(chosen) == 1 and first.takes_closure and not first.is_fused():
                stack.enter_context(uninterrupted())
                current.settle()
                engine.averages.before_update(chosen)
                verdict = _update_by_closure(engine, first, closure, clip_norm, begun)
            else:
                if closure is not None:
                    with torch.enable_grad():
                        closure()
                stack.enter_context(uninterrupted())
                current.settle()
                engine.averages.before_update(chosen)
                with plain_arithmetic():
                    verdict = _update(engine, chosen, clip_norm, begun)
            begun[:] = [verdict]  # its plans would keep gradients alive that are now replaced
            with plain_arithmetic():
                step = Step(verdict.finite, verdict.norm, current.scale)
                error = _finish(engine, chosen, verdict, keep_others, conclude)
        except BaseException as failure:
            if begun:
                current.fail(Phase.TORN, "step")
            elif engine.ranks.groups and not current.agreed and isinstance(failure, Exception):
                _release_other_ranks(engine)
            raise
    guard_unread(engine, step)
    if error is not None:
        raise error
    return step


def guard_unread(engine: Engine, step: Step) -> None:
    """Whoever asks the step for its outcome completes it first."""
    if engine.current.unread:
        on_reading(step, engine.current.settle)


def shared_weights(engine: Engine, chosen: list[BoundOptimizer]) -> set[Tensor]:
    """Those of their weights that another optimizer steps too."""
    others = {w for bound in engine.optimizers if bound not in chosen for w in bound.weights}
    return others and others.intersection(w for bound in chosen for w in bound.weights)


def _release_other_ranks(engine: Engine) -> None:
    """They are waiting in the step's collective. Every rank gives this step up."""
    engine.ranks.report_failure()
    engine.discard()
    home = devices.home_of_fp64(engine.ranks.device)
    if home.type != "cpu":  # the others do not wait to read why, and only skip
        skipped = torch.tensor(False, device=home)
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


def _measure(engine: Engine, chosen: list[BoundOptimizer]) -> Verdict:
    """This rank's own verdict, and all the checks that could refuse the step."""
    engine.check_whole()
    engine.check_origin()
    if engine.outsiders.model_has_changed():
        engine.adopt_new_weights()
    engine.outsiders.check_parameters(engine.optimizers)
    weights = [w for bound in chosen for w in bound.weights if w.grad is not None]
    if len(chosen) > 1:
        weights = list(dict.fromkeys(weights))
    if not weights:
        raise RuntimeError(
            "The step found no gradients. Call run.backward(loss) or scaler.scale(loss).backward() "
            "before it, with no zero_grad() in between. A run ignores what another run's backward "
            "leaves on its parameters: to train two models on one loss, prepare them in one call."
        )
    unscaled = engine.current.unscaled
    if unscaled and not (unscaled.isdisjoint(weights) or unscaled.issuperset(weights)):
        engine.unscale(weights)  # the update has one multiplier for all
    verdict = engine.current.measure(weights, engine.kernels)
    engine.bypasses.check_plain_backward(verdict)
    for group in engine.groups:  # a replay may have gone wrong, which the host does not know yet
        verdict = verdict._replace(finite=group.memory.checks.vetoed(verdict.finite))
    engine.bypasses.unread.poll()
    engine.edits.before_update()
    engine.gradients.stale.check()
    engine.outsiders.check_averages(weights)
    if engine.current.scale is not None and not all(bound.is_fused() for bound in chosen):
        engine.bypasses.check_samples(verdict, engine.current.scale)
    # All of them edited is the mark of a `clip_grad_norm_` left over from another loop.
    stamps = engine.current.stamps if engine.current.carried_by(weights) is not None else {}
    edited = (stamps.get(w) not in (None, stamp(w.grad)) for w in weights)
    if stamps and len(weights) > 1 and all(edited):
        engine.bypasses.note_edit_of_all(verdict, engine.unscaling.by_optimizer)
    for weight in weights:
        engine.states[weight].loans.recall()
    return verdict


def _agree(engine: Engine, own: Verdict) -> Verdict:
    if not engine.ranks.groups:
        return own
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
    engine: Engine, chosen: list[BoundOptimizer], limit: Limit, begun: list[object]
) -> Verdict:
    own, clip_norm, kernels = _measure(engine, chosen), limit(), engine.kernels
    plans = [bound.plan() for bound in chosen]
    fused, later = [plan for plan in plans if plan is not None], engine.current.unread
    try:
        # All that the kernels need is made before the ranks agree, so that none fails afterwards.
        for plan in fused if not own.finite.is_cpu or own.finite else ():
            plan.allocate(kernels)
        verdict = _agree(engine, own).clipped(clip_norm)
        begun += engine.ranks.groups  # the others take this step, whatever happens here
        # An optimizer's own code may refuse, so it goes first, while nothing has changed.
        for bound, maybe in zip(chosen, plans, strict=True):
            if (maybe is None or maybe.left_over) and verdict.finite:
                carried = engine.current.carried_by(own.weights)
                edited = bound.step_own_code(maybe, kernels, verdict.multiplier, carried, begun)
                if engine.current.scale is not None:
                    engine.bypasses.check_hooks(bound.optimizer, edited, engine.models)
        begun += fused
        for bound, maybe in zip(chosen, plans, strict=True):
            bound.step_fused(
                maybe, kernels, verdict.multiplier, verdict.finite, verdict.norm, later
            )
        if engine.ranks.groups:  # an error must reach all of them in the same step
            later.finish()
    except BaseException:
        for plan in fused:
            plan.take_back()
        raise
    for plan in fused:
        plan.close(verdict.finite, later)
    return verdict


def _update_by_closure(
    engine: Engine,
    bound: BoundOptimizer,
    closure: Callable[[], Any],
    limit: Limit,
    begun: list[object],
) -> Verdict:
    """For an optimizer that decides itself where and how often to evaluate."""

    def measure() -> Verdict:
        verdict = _agree(engine, _measure(engine, [bound]))
        begun.extend(engine.ranks.groups)  # the others go on, whatever happens here
        return verdict.clipped(limit())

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
        begun.clear()  # an error in the closure reaches all ranks, and each takes the step back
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
        first = multiplier() if given else torch.ones(())
        carried = partial(engine.current.carried_by, bound.weights)
        bound.step_with_closure(evaluate, engine.kernels, first, carried)
        begun.append(bound)
        return history[-1 if given else 0] if history else measure()
    except Overflow:
        return history[-1]
    finally:
        plain.close()


def _finish(
    engine: Engine,
    chosen: list[BoundOptimizer],
    verdict: Verdict,
    keep_others: bool,
    conclude: Callable[[Verdict], None] | None,
) -> Exception | None:
    """Returns an error that is to be raised although the step is complete."""
    weights, finite = verdict.weights, verdict.finite
    engine.buffers.settle(finite)
    engine.averages.follow(finite)
    engine.states.forget_loads()
    engine.edits.after_update(weights)
    if conclude is not None:
        conclude(verdict)
    elif (hopeless := _conclude(engine, chosen, verdict, keep_others)) is not None:
        return hopeless
    if not engine.schedulers:
        return None
    if not all(bound.is_fused() for bound in chosen):
        finite = finite.cpu()  # the host has waited for it already
    idle = [bound.optimizer for bound in engine.optimizers if bound not in chosen]
    return engine.schedulers.advance(idle, finite, engine.current.unread)


def _conclude(
    engine: Engine, chosen: list[BoundOptimizer], verdict: Verdict, keep_others: bool
) -> FloatingPointError | None:
    """Clear the gradients and move the loss scale."""
    weights, squares, _, finite, _ = verdict
    scale = engine.current.scale
    shared = shared_weights(engine, chosen) if keep_others else set()
    for weight in weights if keep_others else ():
        if weight not in shared:
            weight.grad = None
    if keep_others and engine.gradients.present():
        engine.unscale()  # the scale is about to move
        engine.current.spent.add(shared)
    else:
        engine.clear()
        for bound in () if keep_others else chosen:
            if type(bound.optimizer).zero_grad is not Optimizer.zero_grad:
                bound.optimizer.zero_grad()  # it has more to clear, as Opacus's has
    engine.history.note(finite, scale)
    try:
        scale_of(engine.scaler).record(
            finite, squares, lambda: [engine.states[w].name for w in weights]
        )
    except FloatingPointError as hopeless:
        return hopeless
    return None
