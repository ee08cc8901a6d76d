"""Check the arguments of `prepare`, before anything is changed."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.optim.fused import weights_of
from halfstep.ranks.ddp import WRAP_AFTERWARDS
from halfstep.scaling import LossScaler
from halfstep.weights.attachment import parameter_names, states_of
from halfstep.weights.gradients import is_watched

_ENGINES = "Prepare the plain model: wrap it in DDP afterwards, or call fully_shard on it first."
# By class name, so that none of them has to be imported: the right form in its place.
_WRAPPERS = {
    "DistributedDataParallel": WRAP_AFTERWARDS,
    **dict.fromkeys(("DataParallel", "DeepSpeedEngine", "FullyShardedDataParallel"), _ENGINES),
}
# The attributes that other tools leave on a module or an optimizer whose precision they manage.
_MARKS = dict.fromkeys(
    ("_amp_stash", "_amp_converted"),
    "halfstep.prepare replaces apex.amp, and cannot work beside it. Leave out amp.initialize.",
)


def _as_list(option: str, given: Any, kind: type, wanted: str) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(
                f"{option} must be {wanted} or a list of them, not {type(item).__name__}."
            )
    if len(set(map(id, items))) != len(items):
        raise ValueError(f"The same {option} is listed twice. List each one once.")
    return items


def check_usable(model: Any, *, needs_values: bool = True) -> list[nn.Module]:
    """The models as a list, whether they are prepared or not."""
    models = _as_list("model", model, nn.Module, "a torch.nn.Module")
    models = [internals.inside_compiled(each) for each in models]
    if not models:
        raise ValueError("The list of models is empty. Pass at least one torch.nn.Module.")
    names = parameter_names(models)
    modules = [module for root in models for module in root.modules()]
    for module in modules:
        if "_original_forward" in vars(module):
            raise ValueError(
                "Accelerate's own mixed precision is switched on for this model. Write "
                "Accelerator(mixed_precision='no'), and call halfstep.prepare before its prepare."
            )
        for kind in type(module).__mro__:
            if kind.__name__ in _WRAPPERS:
                raise TypeError(
                    f"The model is wrapped in {type(module).__name__}, which halfstep.prepare "
                    f"cannot take. {_WRAPPERS[kind.__name__]}"
                )
    unready = [n for w, n in names.items() if nn.parameter.is_lazy(w) or w.is_meta]
    if unready and needs_values:
        raise ValueError(
            f"{errors.listing(unready, 3)} have no values yet. Run one forward pass for lazy "
            "modules, or load the weights of a model on the meta device, before halfstep.prepare."
        )
    return models


def _refuse_foreign(owners: Sequence[object]) -> None:
    for name, cure in _MARKS.items():
        if any(name in vars(owner) for owner in owners):
            raise RuntimeError(cure)


def check_models(model: Any) -> list[nn.Module]:
    models = check_usable(model, needs_values=internals.faking_mode() is None)
    modules = [module for root in models for module in root.modules()]
    _refuse_foreign(modules)
    if any(states_of(module) is not None for module in modules) or any(
        map(is_watched, parameter_names(models))
    ):
        raise ValueError(
            "This model, or a part of it, is already prepared. Use the run that the first "
            "halfstep.prepare returned, or call its detach() first. Models that share modules go "
            "into one call, as a list."
        )
    return models


def check_owned(optimizer: Any, names: dict[Tensor, str]) -> list[Optimizer]:
    """The optimizers as a list, whether they are in a run or not."""
    if optimizer is None:
        return []
    optimizers = _as_list("optimizer", optimizer, Optimizer, "a torch.optim.Optimizer")
    stepped = [weight for each in optimizers for weight in weights_of(each)]
    if optimizers and not any(weight in names for weight in stepped):
        raise ValueError(
            "The optimizer shares no parameter with the model. Build it from this model's "
            "`model.parameters()`, after any copying or replacing of layers."
        )
    return optimizers


def check_optimizers(optimizer: Any, names: dict[Tensor, str]) -> list[Optimizer]:
    optimizers = check_owned(optimizer, names)
    _refuse_foreign(optimizers)
    if any(is_watched(weight) for each in optimizers for weight in weights_of(each)):
        raise ValueError(
            "The optimizer holds parameters that are already prepared. Call detach() on their run "
            "first, or prepare all the models in one call, as a list."
        )
    return optimizers


def check_schedulers(scheduler: Any, optimizers: Sequence[Optimizer]) -> list[Any]:
    if scheduler is None:
        return []
    schedulers = _as_list("scheduler", scheduler, object, "a scheduler")
    for each in schedulers:
        kind = type(each).__name__
        if not callable(getattr(each, "step", None)) or isinstance(each, Optimizer):
            raise TypeError(f"scheduler must be a learning-rate scheduler, not {kind}.")
        try:
            inspect.signature(each.step).bind()
        except TypeError:
            raise ValueError(
                f"{kind}.step() needs an argument, which run.step() cannot supply. Leave it out of "
                "halfstep.prepare, and step it yourself."
            ) from None
        if not optimizers or getattr(each, "optimizer", optimizers[0]) not in optimizers:
            raise ValueError(
                f"The {kind} belongs to an optimizer that is not in this run. Pass that one too."
            )
    return schedulers


def check_clip_norm(clip_norm: Any) -> float | None:
    limit = 0.0 if clip_norm is None else errors.number("clip_norm", clip_norm, 0)
    return limit if 0 < limit < math.inf else None


def check_scaler(scaler: Any) -> LossScaler | None:
    if not isinstance(scaler, LossScaler | None):
        raise TypeError(
            f"scaler must be a halfstep.LossScaler, not {type(scaler).__name__}. It takes the "
            "arguments of torch's GradScaler, and loads its state."
        )
    return scaler
