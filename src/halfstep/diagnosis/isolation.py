"""A context that runs the user's own model under any policy, and then restores it.

The closure refers to the model, so a copy would not do. Instead each module computes with copies
of its tensors, and afterwards gets all its attributes back.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import devices, internals
from halfstep.changes import Changes
from halfstep.memory.regions import Cut, Region
from halfstep.precision import PolicyAttachment
from halfstep.tensors import HALF
from halfstep.weights.attachment import states_of
from halfstep.weights.quantised import quantised_in
from halfstep.wrappers import Layer, layers_of, set_aside, wrap


@contextmanager
def isolated(
    models: Sequence[nn.Module], casts: PolicyAttachment
) -> Iterator[dict[Tensor, Tensor]]:
    """Yields the copy of each parameter. Wrappers that are added inside come off at the end."""
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    weights = _copy_weights(modules, casts.weight_dtypes(), quantised_in(models))
    layers = [layer for module in modules for layer in layers_of(module, Layer)]
    copies = dict(weights)

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = tensor.detach().clone()
        return copies[tensor]

    with ExitStack() as stack:
        stack.enter_context(devices.forked_random_state({weight.device for weight in weights}))
        for weight in weights:  # out of reach of a `zero_grad` in the closure
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        stack.enter_context(borrowed(modules, copy_of))
        casts.attach(Changes())
        _recompute_as_before(layers)
        yield weights


@contextmanager
def borrowed(modules: Sequence[nn.Module], copy_of: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """The modules have copies of their tensors, and no run's layers. Host generators are forked."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(internals.uncompiled())
        stack.enter_context(set_aside(modules, lambda x: x.inherited and type(x) is not Region))
        for module in modules:
            stack.callback(_restore, module, dict(vars(module)))
            internals.replace_tensors(module, copy_of)
            for name, value in vars(module).items():
                _rewind_later(value, stack)
                if type(value) is Tensor and not value.requires_grad:  # an unregistered buffer
                    vars(module)[name] = copy_of(value)
        yield


def _restore(module: nn.Module, attributes: dict[str, object]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def _copy_weights(
    modules: Sequence[nn.Module], dtypes: dict[Tensor, torch.dtype], codes: set[Tensor]
) -> dict[Tensor, Tensor]:
    copies: dict[Tensor, Tensor] = {}
    for module in modules:
        states = states_of(module)
        for weight in internals.own_parameters(module).values():
            if weight in copies:
                continue
            if weight in codes or type(weight.data) is not Tensor or not weight.is_floating_point():
                copies[weight] = weight  # packed or quantised, so it cannot be cast
                continue
            dtype = dtypes.get(weight, weight.dtype)
            if states is not None and weight.dtype in HALF:
                value = states[weight].read().to(dtype)
            else:
                value = weight.detach().to(dtype, copy=True)
            copies[weight] = nn.Parameter(value, weight.requires_grad)
    return copies


def _recompute_as_before(layers: Sequence[Layer]) -> None:
    """The model may need its checkpointing to fit. New regions leave the run's plans alone."""
    fresh = {x: wrap(x.wrapper.module, Region(x.label)) for x in layers if isinstance(x, Region)}
    for old, new in fresh.items():
        new.links = old.links
    for cut in layers:
        if isinstance(cut, Cut) and cut.region in fresh:
            wrap(cut.wrapper.module, Cut(fresh[cut.region], cut.spacing))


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
