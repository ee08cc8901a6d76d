"""`plan`: run a step of the real engine on fake tensors, and report what the ledger counted."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import devices, errors
from halfstep.memory.attachment import MemoryAttachment
from halfstep.memory.sizes import parse_size
from halfstep.optim.fallback import moment_bytes
from halfstep.planning import offloading, updates
from halfstep.planning.rehearsal import Rehearsal, device_for
from halfstep.report import Plan
from halfstep.run import Run, checks, prepare
from halfstep.run.api import engine_of
from halfstep.tensors import dtype_name, total_bytes
from halfstep.weights.attachment import parameter_names

# The second micro-batch widens the gradients, and all later ones are like the third.
_MOST_PASSES = 3
_BOUNDLESS = 1 << 60  # a budget that only measures
Options = dict[str, Any]
_HEADROOM = 1.005  # on the least budget, for step counts and the like


def plan(
    model: nn.Module | Sequence[nn.Module],
    closure: Callable[[], Tensor],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    device: str | torch.device | None = None,
    micro_batches: int = 1,
    **options: Any,
) -> Plan:
    """Predict the memory of a training step, without computing or changing anything.

    Args:
        model: A module, or a list of them. It may be on the meta device.
        closure: Runs one forward pass, and returns the loss.
        optimizer: As for `prepare`. Without one there are no master weights and no moments.
        device: "cpu" or "cuda", which needs no GPU. By default it is that of the weights, or the
            CPU for a model on the meta device.
        micro_batches: The backward passes whose gradients add up in one step.
        **options: Those of `prepare`.

    Raises:
        TypeError: The model has lazy, sharded, quantised or sparse tensors.
        RuntimeError: The model cannot run on fake tensors. It names the module and the operation.

    Example:
        >>> closure = lambda: loss_fn(model(inputs), targets)
        >>> halfstep.plan(model, closure, optimizer, precision="bf16", memory="min").peak
    """
    accepted = [*inspect.signature(prepare).parameters][2:]
    for name in options.keys() - accepted:
        raise TypeError(f"plan() has no option {name!r}." + errors.suggestion(name, accepted))
    models, optimizers = _checked(model, closure, optimizer)
    checks.check_schedulers(options.pop("scheduler", None), optimizers)
    options["scaler"] = copy.deepcopy(checks.check_scaler(options.get("scaler")))
    passes, place = errors.count("micro_batches", micro_batches), device_for(models, device)
    if isinstance(memory := options.get("memory"), str) and "%" in memory:
        if devices.is_absent(place.type):
            raise ValueError(
                f"memory={memory!r} is a share of a GPU that is not here. Give a size, such as "
                "'24GiB'."
            )
        options["memory"] = parse_size(memory, place)
    rehearse = partial(Rehearsal, models, closure, place)
    if (target := options.pop("offload", None)) is None:
        found = _resident(rehearse, optimizers, passes, options)
    else:
        offloading.check_target(target, place)
        found = _offloaded(rehearse, optimizers, passes, options, target)
    return replace(found, micro_batches=micro_batches)


def _resident(
    rehearse: Callable[[], Rehearsal], optimizers: list[Optimizer], passes: int, options: Options
) -> Plan:
    first = found = _attempt(rehearse(), optimizers, passes, options)
    while isinstance(found, _Refused):  # a later micro-batch may need more again
        least = found.enough
        found = _attempt(rehearse(), optimizers, passes, {**options, "memory": least})
    if isinstance(first, _Refused):
        return replace(found, fits=False, memory=first.budget, peak=least)
    return found


def _offloaded(
    rehearse: Callable[[], Rehearsal], optimizers: list[Optimizer], passes: int, options: Options,
    target: object,
) -> Plan:  # fmt: skip
    rehearsal = rehearse()
    memory = "min" if options.get("memory") is None else options["memory"]
    setting = MemoryAttachment([], memory, rehearsal.device).setting
    limit = setting if isinstance(setting, int) else None
    with _prepared(rehearsal, optimizers, {**options, "memory": _BOUNDLESS}) as run:
        rehearsal.take_pass(run.backward)
        least = replace(_result(rehearsal, run, optimizers), memory=setting)
        found = offloading.placed(least, engine_of(run), target, limit, passes)
        could_keep = sum(region.recomputed for region in run.report().regions)
    if limit is None:
        return found
    if found.peak > limit:
        return replace(found, fits=False, peak=math.ceil(found.peak * _HEADROOM))
    if found.offloaded is not None and not found.offloaded.window + found.offloaded.state:
        resident = _resident(rehearse, optimizers, passes, options)  # nothing has to leave
        return replace(resident, offloaded=found.offloaded)
    return offloading.with_activations(found, could_keep, limit, rehearsal.device)


class _Refused(NamedTuple):
    """A budget that a pass could not meet, and one that it could."""

    budget: int
    enough: int


def _attempt(
    rehearsal: Rehearsal, optimizers: list[Optimizer], passes: int, options: Options
) -> Plan | _Refused:
    with _prepared(rehearsal, optimizers, options) as run:
        engine = engine_of(run)
        budget, device = engine.groups[0].memory.budget, engine.groups[0].memory.device
        # A budget measures its first step, and follows its plan from the second.
        for _ in range(1 if budget is None else 2):
            engine.clear()
            for _ in range(min(passes, _MOST_PASSES)):
                at_update = engine.footprint(device).at_update if budget else 0
                try:
                    rehearsal.take_pass(run.backward)
                except torch.OutOfMemoryError:
                    if budget is None:
                        raise
                    least = max(budget.planned_peak() or 0, at_update, budget.limit)
                    return _Refused(budget.limit, math.ceil(least * _HEADROOM))
        return _result(rehearsal, run, optimizers)


@contextmanager
def _prepared(rehearsal: Rehearsal, optimizers: list[Optimizer], options: Options) -> Iterator[Run]:
    with rehearsal.running(optimizers) as twins, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The memory budget of")  # `fits` says so
        with rehearsal.setting_up():
            run = prepare(rehearsal.models, twins or None, **options)
            for _ in range(rehearsal.averages if twins else 0):
                run.average(0.5)
        memory = engine_of(run).groups[0].memory
        if memory.budget is not None:  # so that it finds the least that would do
            memory.budget.stops_early = False
        yield run


def _result(rehearsal: Rehearsal, run: Run, optimizers: list[Optimizer]) -> Plan:
    engine, report = engine_of(run), run.report()
    update = updates.temporaries(rehearsal, engine)
    footprint = engine.footprint(engine.groups[0].memory.device)
    return rehearsal.result(
        (repr(report.policy), report.state, report.memory),
        masters=footprint.masters,
        moments=footprint.moments + footprint.to_come,
        update=None if not optimizers else footprint.update if update is None else update,
        assumed=updates.estimated(optimizers),
        averages=footprint.averages,
    )


def plan_stock(
    model: nn.Module | Sequence[nn.Module],
    closure: Callable[[], Tensor],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    autocast: torch.dtype | None = None,
    device: str | torch.device | None = None,
    micro_batches: int = 1,
) -> Plan:
    """The same for PyTorch without halfstep, with an optimizer that makes no temporaries."""
    models, optimizers = _checked(model, closure, optimizer)
    rehearsal = Rehearsal(models, closure, device_for(models, device), autocast)
    with rehearsal.running(optimizers) as twins:
        for _ in range(min(errors.count("micro_batches", micro_batches), 2)):
            rehearsal.take_pass(Tensor.backward)
        moments = 0.0
        for twin in twins:
            for group in twin.param_groups:
                trained = (weight for weight in group["params"] if weight.requires_grad)
                moments += total_bytes(trained) * moment_bytes(twin, group) / 4
        name = "stock PyTorch" + (f", autocast to {dtype_name(autocast)}" if autocast else "")
        update = 0 if optimizers else None
        found = rehearsal.result((name, "exact", None), 0, int(moments), update, [])
    return replace(found, micro_batches=micro_batches)


def _checked(model: Any, closure: Any, optimizer: Any) -> tuple[list[nn.Module], list[Optimizer]]:
    models = checks.check_usable(model, needs_values=False)
    if not callable(closure) or isinstance(closure, nn.Module):
        raise TypeError(
            f"The second argument of plan() is a closure, not {type(closure).__name__}. Write "
            "plan(model, lambda: loss_fn(model(inputs), targets), optimizer)."
        )
    return models, checks.check_owned(optimizer, parameter_names(models))
