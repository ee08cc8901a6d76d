"""`plan`: run a step of the real engine on fake tensors, and report what the ledger counted."""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import devices, errors
from halfstep.memory.sizes import parse_size
from halfstep.optim.fallback import moment_bytes
from halfstep.planning.rehearsal import Rehearsal
from halfstep.report import Plan
from halfstep.run import checks, prepare
from halfstep.run.api import engine_of
from halfstep.tensors import dtype_name, total_bytes
from halfstep.weights.attachment import parameter_names

# The second micro-batch widens the gradients, and all later ones are like the third.
_MOST_PASSES = 3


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
    passes = min(errors.count("micro_batches", micro_batches), _MOST_PASSES)
    rehearsal = Rehearsal(models, closure, device)
    if isinstance(memory := options.get("memory"), str) and "%" in memory:
        if devices.is_absent(rehearsal.device.type):
            raise ValueError(
                f"memory={memory!r} is a share of a GPU that is not here. Give a size, such as "
                "'24GiB'."
            )
        options["memory"] = parse_size(memory, rehearsal.device)
    with rehearsal.running(optimizers) as twins, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The memory budget of")  # `fits` says so
        with rehearsal.setting_up():
            run = prepare(models, twins or None, **options)
        engine = engine_of(run)
        memory, fits = engine.groups[0].memory, True
        if memory.budget is not None:  # so that a refusal knows the least that would do
            memory.budget.stops_early = False
        # A budget measures its first step, and follows its plan from the second.
        for _ in range(1 if memory.budget is None else 2):
            engine.clear()
            try:
                for _ in range(passes):
                    rehearsal.take_pass(run.backward)
            except torch.OutOfMemoryError:
                fits = False
                break
        report, footprint = run.report(), engine.footprint(memory.device)
        return rehearsal.result(
            repr(report.policy),
            report.state,
            report.memory,
            micro_batches,
            masters=footprint.masters,
            moments=footprint.to_come,
            update=footprint.update if optimizers else None,
            fits=fits,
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
    rehearsal = Rehearsal(models, closure, device, autocast)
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
        return rehearsal.result(name, "exact", None, micro_batches, 0, int(moments), update, True)


def _checked(model: Any, closure: Any, optimizer: Any) -> tuple[list[nn.Module], list[Optimizer]]:
    models = checks.check_usable(model, needs_values=False)
    if not callable(closure) or isinstance(closure, nn.Module):
        raise TypeError(
            f"The second argument of plan() is a closure, not {type(closure).__name__}. Write "
            "plan(model, lambda: loss_fn(model(inputs), targets), optimizer)."
        )
    return models, checks.check_owned(optimizer, parameter_names(models))
