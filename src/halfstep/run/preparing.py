"""`prepare`: check everything, attach the models, bind the optimizers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halfstep.kernels import Kernels
from halfstep.memory.attachment import MemoryAttachment
from halfstep.optim._binding import check_steppable, inherit_masters, keeps_compact
from halfstep.optim._optimizers import check_state
from halfstep.optim._stand_ins import weights_of
from halfstep.precision import Policy, PolicyAttachment, resolve_precision
from halfstep.run import arguments
from halfstep.run.running import Run
from halfstep.scaling import LossScaler
from halfstep.stepping import Stepper
from halfstep.stepping.footprint import FootprintCounter
from halfstep.weights.gradients import Gradients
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
    names = parameter_names(models)
    optimizers = arguments.check_optimizers(optimizer, names)
    schedulers = arguments.check_schedulers(scheduler, optimizers)
    state = check_state(state)
    compact = [each for each in optimizers if keeps_compact(each, state)]
    clip_norm = arguments.check_clip_norm(clip_norm)
    devices = {weight.device for weight in names}
    policy = resolve_precision(precision, devices, narrow=state == "compact" or bool(compact))
    casts = PolicyAttachment(models, policy)
    scaler = arguments.check_scaler(scaler, uses_fp16=torch.float16 in casts.dtypes)
    dtypes = casts.weight_dtypes()
    storage = WeightStorage(models, dtypes)
    for each in optimizers:
        check_steppable(each, (weight for weight, to in dtypes.items() if weight.dtype is not to))
    regions = MemoryAttachment(models, memory)
    kernels = Kernels()
    for device in devices if optimizers else ():
        kernels.backend(device)  # so that a broken install fails now

    for each in optimizers:
        inherit_masters(storage.masters, each)
    for each in compact:
        storage.masters.make_compact(names if state == "compact" else weights_of(each))
    storage.attach(training=bool(optimizers))
    regions.attach_regions()
    casts.attach()
    statistics = RunningStatistics(models, kernels)
    gradients = Gradients(scaling=scaler.is_enabled(), narrow=casts.casts)
    gradients.watch(names)
    stepper = Stepper(gradients, statistics, storage.masters, kernels, scaler, clip_norm)
    stepper.bind(optimizers, schedulers, compact)
    regions.attach_budget(FootprintCounter(models, storage.masters, stepper))
    if optimizers:  # outside the regions: a compiled checkpoint may have no side effects
        statistics.attach()
    stepper.replicas.attach(models)
    return Run((model, optimizer), models, casts, storage, stepper, regions)
