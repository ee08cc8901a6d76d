"""`prepare`: check everything, attach the models, bind the optimizers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from halfstep.kernels import Kernels
from halfstep.memory.attachment import MemoryAttachment
from halfstep.optim._binding import check_steppable, inherit_masters, keeps_compact
from halfstep.optim._optimizers import check_state
from halfstep.optim._stand_ins import weights_of
from halfstep.precision import Policy, PolicyAttachment, resolve_precision
from halfstep.ranks.shards import Shards
from halfstep.run import arguments
from halfstep.run.running import Run
from halfstep.scaling import LossScaler
from halfstep.stepping import Stepper
from halfstep.stepping.footprint import FootprintCounter
from halfstep.stepping.sharded import check_shardable
from halfstep.weights.gradients import Gradients
from halfstep.weights.masters import Masters
from halfstep.weights.statistics import RunningStatistics
from halfstep.weights.storage import WeightStorage, parameter_names


def prepare(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    precision: str | torch.dtype | Policy = "auto",
    state: str = "exact",
    memory: str | float | None = None,
    clip_norm: float | None = None,
    scheduler: Any = None,
    scaler: LossScaler | None = None,
) -> Run:
    """Take over a model's precision, loss scaling and update, in place.

    The model keeps its class, its parameter objects, their names and their ties. If an argument
    is refused, nothing has changed.

    Args:
        model: A module, or a list of them.
        optimizer: Any optimizer, a list of them, or None for a model that is not trained.
        precision: "fp32"; "bf16-mixed" or "fp16-mixed" for fp32 weights and 16-bit compute; "bf16"
            or "fp16" for 16-bit weights with fp32 masters; or a `Policy`. "auto" is "bf16-mixed",
            or "fp16-mixed" on a GPU without bf16; with compact state, "bf16" or "fp16".
        state: "exact", for fp32 masters and moments, or "compact", for 24-bit masters and 8-bit
            moments under Adam, AdamW or SGD. A `halfstep.optim` optimizer that was built compact
            stays so.
        memory: None keeps what autograd saves, and "min" recomputes all that it can. Bytes, or
            text such as "6GiB" or "80%", bound the peak of the whole step.
        clip_norm: The limit on the norm of all gradients that are stepped. None and 0 mean none.
        scheduler: One or a list, stepped once for each update that is applied.
        scaler: A `LossScaler`. By default losses are scaled only where fp16 is in use.

    Example:
        >>> run = halfstep.prepare(model, optimizer, precision="bf16", clip_norm=1.0)
        >>> for inputs, targets in loader:
        ...     run.backward(loss_fn(model(inputs), targets))
        ...     run.step()
    """
    models = arguments.check_models(model)
    optimizers = arguments.check_optimizers(optimizer, parameter_names(models))
    schedulers = arguments.check_schedulers(scheduler, optimizers)
    options = Options(precision, state, memory, clip_norm, scaler)
    run = attach((model, optimizer), models, options, optimizers, training=bool(optimizers))
    bind(run, optimizers, schedulers, state)
    return run


class Options(NamedTuple):
    precision: str | torch.dtype | Policy
    state: str
    memory: str | float | None
    clip_norm: float | None
    scaler: LossScaler | None


def attach(
    given: tuple[Any, Any],
    models: list[nn.Module],
    options: Options,
    optimizers: Sequence[Optimizer] = (),
    *,
    training: bool,
    joining: Run | None = None,
) -> Run:
    """The first half of `prepare`. It checks any `optimizers` that exist, but does not bind them.

    Args:
        joining: A run with the same options, whose backward and step serve these models too.
    """
    names = parameter_names(models)
    state = check_state(options.state)
    compact = [each for each in optimizers if keeps_compact(each, state)]
    clip_norm = arguments.check_clip_norm(options.clip_norm)
    devices = {weight.device for weight in names}
    narrow = state == "compact" or bool(compact)
    casts = PolicyAttachment(models, resolve_precision(options.precision, devices, narrow=narrow))
    scaler = arguments.check_scaler(options.scaler, uses_fp16=torch.float16 in casts.dtypes)
    masters = Masters() if joining is None else joining._storage.masters
    shards = Shards(models, masters)
    dtypes = casts.weight_dtypes(set(shards.weights))
    shards.check(dtypes)
    shard_dtypes = {weight: dtypes.pop(weight) for weight in shards.weights if weight in dtypes}
    for each in optimizers if shards.weights else ():
        check_shardable(each)
    storage = WeightStorage(models, dtypes, masters)
    for each in optimizers:
        check_steppable(each, (weight for weight, to in dtypes.items() if weight.dtype is not to))
    regions = MemoryAttachment(models, options.memory)
    kernels = Kernels()
    for device in devices if training else ():
        kernels.backend(device)  # so that a broken install fails now

    for each in optimizers:
        inherit_masters(storage.masters, each)
    if state == "compact" and training:
        storage.masters.make_compact(names)
    for each in compact:
        storage.masters.make_compact(weights_of(each))
    storage.attach(training=training)
    shards.attach(shard_dtypes, training=training, compact=training and narrow)
    regions.attach_regions()
    casts.attach()
    if joining is None:
        gradients = Gradients(scaling=scaler.is_enabled(), narrow=casts.casts)
        statistics = RunningStatistics(kernels)
        stepper = Stepper(gradients, statistics, storage.masters, kernels, scaler, clip_norm)
    else:
        stepper = joining._stepper
    stepper.gradients.watch(names)
    stepper.unchecked += models
    if shards.weights:
        stepper.take_shards(shards)
    regions.attach_budget(FootprintCounter(models, storage.masters, stepper))
    if training:  # outside the regions: a compiled checkpoint may have no side effects
        stepper.statistics.attach(models)
    stepper.replicas.attach(models)
    return Run(given, models, casts, storage, stepper, regions)


def bind(run: Run, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], state: str) -> None:
    """The second half of `prepare`."""
    compact = [each for each in optimizers if keeps_compact(each, check_state(state))]
    run._stepper.bind(optimizers, schedulers, compact)
