"""Give the user's models fake tensors for a while, and make an optimizer for those.

The closure refers to the model, so a copy of that would not do.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.containers import map_nested
from halfstep.diagnosis.isolation import borrowed
from halfstep.memory.regions import Region
from halfstep.optim.binding import state_holder
from halfstep.optim.fused import weights_of
from halfstep.optim.optimizers import Fused
from halfstep.planning.fakes import Ledger, is_ordinary
from halfstep.tensors import HALF
from halfstep.weights.attachment import module_names, states_of
from halfstep.wrappers import Layer, Order, has_forward, layers_of, wrap


@contextmanager
def faked(models: Sequence[nn.Module], ledger: Ledger) -> Iterator[None]:
    """The models are as they were before any `prepare`, and every tensor in them is a twin."""
    names = module_names(models)
    odd = [
        f"{prefix}.{name}".lstrip(".")
        for module, prefix in names.items()
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False))
        if not is_ordinary(tensor)
    ]
    if odd:
        raise TypeError(
            f"A plan needs plain, dense tensors, and {errors.listing(odd, 3)} are lazy, sharded, "
            "quantised or sparse. Plan the plain model, after one forward pass if it is lazy."
        )
    for module in filter(states_of, names):  # a run has narrowed these
        for weight in internals.own_parameters(module).values():
            if weight.dtype in HALF and weight.requires_grad:
                ledger.twin(weight, torch.float32)
    regions = [each for module in names for each in layers_of(module, Region) if each.inherited]
    with borrowed(list(names), lambda tensor: ledger.twin(tensor, resident=True)):
        for region in regions:  # the user's own, but new: what they learn here is of no use later
            wrap(region.wrapper.module, copy.copy(region))
        for module in names:
            if isinstance(module, nn.RNNBase):
                module.to(None)  # it lists its weights a second time
        for model in filter(has_forward, models):
            wrap(model, _ToDevice(ledger.device))
        yield


class _ToDevice(Layer):
    """Moves a model's inputs to the plan's device, since the closure may have none to name."""

    order = Order.PROBE

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_nested(lambda tensor: tensor.to(self._device), (args, kwargs))
        return self.inner(*args, **kwargs)


def twin_optimizer(optimizer: Optimizer, ledger: Ledger) -> Optimizer:
    """With the same settings, and no state yet."""
    twins: dict[int, Any] = {id(weight): ledger.twin(weight) for weight in weights_of(optimizer)}
    holder = state_holder(optimizer)
    twins[id(holder.state)] = defaultdict[Tensor, Any](dict)
    twin = type(holder).__new__(type(holder))
    # Only what torch's own copies have, and flags: no hooks, and nothing of a run's.
    state = Optimizer.__getstate__(holder)
    state |= {k: v for k, v in vars(holder).items() if type(v) in (bool, int, float, str)}
    if isinstance(holder, Fused):
        state["_saved_extras"] = {}
    twin.__setstate__(copy.deepcopy(state, twins))
    return twin
