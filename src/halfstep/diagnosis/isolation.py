"""Run the user's own model objects under any policy, and leave no trace.

The closure refers to the model, so a copy would not do. Instead each module gets copies of its
tensors for the time being, and afterwards all its attributes back.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import _torch
from halfstep._overrides import in_force
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.memory.regions import Cut, Region
from halfstep.precision import PolicyAttachment
from halfstep.weights.storage import masters_of


class Isolated(NamedTuple):
    casts: PolicyAttachment
    weights: dict[Tensor, Tensor]  # the copy of each parameter


@contextmanager
def isolated(models: Sequence[nn.Module], casts: PolicyAttachment) -> Iterator[Isolated]:
    """Stand-ins that are put on the modules within this context come off with it."""
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    weights = _copy_weights(modules, casts.weight_dtypes())
    overrides = [override for module in modules for override in in_force(module)]
    attributes = [dict(vars(module)) for module in modules]
    gradients = {weight: weight.grad for weight in weights}
    copies = dict(weights)

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = tensor.detach().clone()
        return copies[tensor]

    with ExitStack() as stack:
        stack.enter_context(_same_random_state({weight.device for weight in weights}))
        for value in (value for before in attributes for value in before.values()):
            _rewind_later(value, stack)
        stack.enter_context(_torch.uncompiled())
        try:
            for override in overrides:
                override.removed = True
            for weight in gradients:  # out of reach of a `zero_grad` in the closure
                weight.grad = None
            for module in modules:
                _torch.replace_tensors(module, copy_of)
                for name, value in vars(module).items():  # buffers in all but name
                    if type(value) is Tensor and not value.requires_grad:
                        vars(module)[name] = copy_of(value)
            casts.attach()
            _recompute_as_before(overrides)
            yield Isolated(casts, weights)
        finally:
            for module, before in zip(modules, attributes, strict=True):
                vars(module).clear()
                vars(module).update(before)
            for weight, grad in gradients.items():
                weight.grad = grad
            for override in overrides:
                override.removed = False


def _copy_weights(
    modules: Sequence[nn.Module], dtypes: dict[Tensor, torch.dtype]
) -> dict[Tensor, Tensor]:
    copies: dict[Tensor, Tensor] = {}
    for module in modules:
        masters = masters_of(module)
        for weight in _torch.own_parameters(module).values():
            if weight in copies:
                continue
            if type(weight.data) is not Tensor or not weight.is_floating_point():
                copies[weight] = weight  # packed or quantised: it knows best how it is stored
                continue
            dtype = dtypes.get(weight, weight.dtype)
            if masters is not None and weight.dtype in HALF_DTYPES:
                value = masters.read(weight).to(dtype)
            else:
                value = weight.detach().to(dtype, copy=True)
            copies[weight] = nn.Parameter(value, weight.requires_grad)
    return copies


def _recompute_as_before(overrides: Sequence[object]) -> None:
    """A model that has regions may not fit without. New ones leave the run's plans alone."""
    twins = {old: Region(old.module, old.label) for old in overrides if isinstance(old, Region)}
    for old, new in twins.items():
        new.links = old.links
    for cut in overrides:
        if isinstance(cut, Cut) and cut.region in twins:
            Cut(cut.module, twins[cut.region], cut.every)


def _rewind_later(value: object, stack: ExitStack) -> None:
    """A module may draw from a generator of its own."""
    if isinstance(value, torch.Generator):
        stack.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.RandomState):
        stack.callback(value.set_state, value.get_state(legacy=False))
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())


@contextmanager
def _same_random_state(devices: set[torch.device]) -> Iterator[None]:
    others = [device for device in devices if device.type != "cpu"]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(others, device_type=others[0].type if others else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
