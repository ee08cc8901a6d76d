"""Move models to the device that `device=` names, once their weights have their dtypes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.internals import fsdp
from halfstep.tensors import overlapping
from halfstep.weights.attachment import module_names, parameter_names
from halfstep.weights.state import ParameterState, States


def check_movable(models: Sequence[nn.Module], device: torch.device) -> None:
    names = parameter_names(models)
    leaving = [weight for weight in names if weight.device != device]
    if any(map(fsdp.is_dtensor, leaving)):
        raise ValueError(
            f"The model is sharded on another device than {device}, and FSDP places its shards "
            "itself. Leave out device=."
        )
    if shared := sorted(names[weight] for weight in overlapping(leaving)):
        raise ValueError(
            f"{errors.listing(shared)} share memory but are different Parameters, so moving them "
            f"to {device} would untie them. Tie them as one object (`b.weight = a.weight`)."
        )


def move(
    models: Sequence[nn.Module], device: torch.device, states: States, changes: Changes
) -> None:
    """As `model.to(device)` does, with the masters."""
    for module in module_names(models):
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            changes.add(undo=partial(setattr, module, name, buffer))
    waiting = set()  # on the CPU, until their blocks run
    for weight in parameter_names(models):
        changes.add(undo=partial(_move_weight, states[weight], weight.device))
        if weight.is_cpu and states[weight].home.device_of(weight) != weight.device:
            waiting.add(weight)
        elif type(weight) is nn.Parameter:  # a subclass may have its own way, as bitsandbytes' do
            _move_weight(states[weight], device)
    for model in models:
        if waiting:
            getattr(model, internals.CONVERT_METHOD)(lambda t: t if t in waiting else t.to(device))
        else:
            model.to(device)


def _move_weight(state: ParameterState, device: torch.device) -> None:
    weight = state.parameter
    if weight.device != device:
        data = weight.data.to(device)
        grad = None if weight.grad is None else weight.grad.to(device)
        weight.grad, weight.data = None, data
        weight.grad = grad
        state.extra()  # it follows its weight when it is asked for
        state.home.put_away()  # what is offloaded leaves before the next weight comes
