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

from halfstep import devices, internals
from halfstep.changes import Changes
from halfstep.memory.regions import Cut, Region
from halfstep.precision import PolicyAttachment
from halfstep.tensors import HALF
from halfstep.weights.attachment import states_of
from halfstep.wrappers import Layer, layers_of, set_aside, wrap


class Isolated(NamedTuple):
    casts: PolicyAttachment
    weights: dict[Tensor, Tensor]  # the copy of each parameter


@contextmanager
def isolated(models: Sequence[nn.Module], casts: PolicyAttachment) -> Iterator[Isolated]:
    """Wrappers that are put on the modules within this context come off with it."""
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    weights = _copy_weights(modules, casts.weight_dtypes())
    layers = [layer for module in modules for layer in layers_of(module, Layer)]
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
        stack.enter_context(internals.uncompiled())
        stack.enter_context(set_aside(modules, lambda x: x.inherited and type(x) is not Region))
        try:
            for weight in gradients:  # out of reach of a `zero_grad` in the closure
                weight.grad = None
            for module in modules:
                internals.replace_tensors(module, copy_of)
                for name, value in vars(module).items():  # buffers in all but name
                    if type(value) is Tensor and not value.requires_grad:
                        vars(module)[name] = copy_of(value)
            casts.attach(Changes())
            _recompute_as_before(layers)
            yield Isolated(casts, weights)
        finally:
            for module, before in zip(modules, attributes, strict=True):
                vars(module).clear()
                vars(module).update(before)
            for weight, grad in gradients.items():
                weight.grad = grad


def _copy_weights(
    modules: Sequence[nn.Module], dtypes: dict[Tensor, torch.dtype]
) -> dict[Tensor, Tensor]:
    copies: dict[Tensor, Tensor] = {}
    for module in modules:
        states = states_of(module)
        for weight in internals.own_parameters(module).values():
            if weight in copies:
                continue
            if type(weight.data) is not Tensor or not weight.is_floating_point():
                copies[weight] = weight  # packed or quantised: it knows best how it is stored
                continue
            dtype = dtypes.get(weight, weight.dtype)
            if states is not None and weight.dtype in HALF:
                value = states[weight].read().to(dtype)
            else:
                value = weight.detach().to(dtype, copy=True)
            copies[weight] = nn.Parameter(value, weight.requires_grad)
    return copies


def _recompute_as_before(layers: Sequence[Layer]) -> None:
    """A model that has regions may not fit without. New ones leave the run's plans alone."""
    fresh = {x: wrap(x.wrapper.module, Region(x.label)) for x in layers if isinstance(x, Region)}
    for old, new in fresh.items():
        new.links = old.links
    for cut in layers:
        if isinstance(cut, Cut) and cut.region in fresh:
            wrap(cut.wrapper.module, Cut(fresh[cut.region], cut.every))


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
def _same_random_state(places: set[torch.device]) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with devices.forked_random_state(places):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
