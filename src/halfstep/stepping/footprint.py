"""Count the bytes of a step apart from its activations, before the optimizer has made its state."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._nested import tensors_in
from halfstep.kernels.formats import COMPACT_EXTRA, EXTRA_DTYPES, HALF_DTYPES
from halfstep.kernels.packing import GROUP
from halfstep.memory.budget import Footprint
from halfstep.memory.storages import has_storage
from halfstep.stepping.sharded import own_parts
from halfstep.stepping.stages import Stepper
from halfstep.weights.masters import Masters

_PROBE = (32, 32)
_LIKE_ADAM = 8.0  # bytes an element
_PACKED = (GROUP + 4) / (4 * GROUP)  # a compact moment's share of an fp32 one's bytes


class FootprintCounter:
    def __init__(self, models: Sequence[nn.Module], masters: Masters, stepper: Stepper) -> None:
        self._models, self._masters, self._stepper = models, masters, stepper
        self._probed: dict[tuple[int, int], float] = {}

    def __call__(self, device: torch.device) -> Footprint:
        stepper = self._stepper
        stepper.refresh()
        parts, optimizers = own_parts(stepper.shards, stepper.gradients.names, stepper.optimizers)
        weights = [weight for weight in parts if weight.device == device]
        trained = [weight for weight in weights if weight.requires_grad]
        buffers = [b for model in self._models for b in model.buffers() if b.device == device]
        held = [extra for weight in weights if (extra := self._masters.extra(weight)) is not None]
        to_come = update = 0.0
        for bound in optimizers:
            stepped = 0
            for index, group in enumerate(bound.optimizer.param_groups):
                for weight in group["params"]:
                    state = tensors_in(bound.optimizer.state.get(weight))
                    held += [tensor for tensor in state if tensor.device == device]
                    if not weight.requires_grad or weight.device != device:
                        continue
                    compact = weight in self._masters.compact
                    if not state:
                        size = self.state_size(bound.optimizer, index)
                        to_come += weight.numel() * (size * _PACKED if compact else size)
                    if weight.dtype in HALF_DTYPES and self._masters.extra(weight) is None:
                        extra_dtype = COMPACT_EXTRA if compact else EXTRA_DTYPES[weight.dtype]
                        to_come += weight.numel() * extra_dtype.itemsize
                    # Its own code gets a true gradient and a master, and makes a temporary or two.
                    stepped += weight.numel() * (12 if weight.dtype in HALF_DTYPES else 8)
            update = max(update, 0 if bound.is_fused() else stepped)
        return Footprint(
            weights=_size(weights) + 2 * _size(buffers),  # a skipped step needs their old values
            state=_size(held) + int(to_come),
            gradients=_size(trained),
            accumulated=sum(w.numel() * max(4, w.element_size()) for w in trained),
            update=int(update),
            accumulating=any(weight.grad is not None for weight in trained),
            tensors=[*weights, *buffers, *held],
        )

    def state_size(self, optimizer: Optimizer, group: int) -> float:
        key = id(optimizer), group
        if key not in self._probed:
            self._probed[key] = _probe(optimizer, optimizer.param_groups[group])
        return self._probed[key]


def _probe(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """Bytes of state for each element, from a step of a copy on a small stand-in."""
    kind: Any = next(k for k in type(optimizer).__mro__ if not k.__module__.startswith("halfstep."))
    if kind.__module__.split(".")[:2] != ["torch", "optim"]:
        return _LIKE_ADAM  # nobody else's code is run for a guess
    weight = torch.ones(_PROBE, dtype=torch.float32, device="cpu")
    weight.grad = torch.ones_like(weight)
    settings = {key: copy.copy(value) for key, value in group.items() if key != "param_names"}
    settings.update(params=[weight], capturable=False, fused=None)
    twin = kind.__new__(kind)
    try:
        twin.__setstate__(
            {
                "defaults": dict(optimizer.defaults),
                "state": defaultdict(dict),
                "param_groups": [settings],
            }
        )
        twin.step()
    except (RuntimeError, TypeError, KeyError, AttributeError):  # it wants a closure, or the like
        return _LIKE_ADAM
    full = [tensor for tensor in tensors_in(twin.state[weight]) if tensor.ndim]
    return _size(full) / weight.numel()


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if has_storage(t))
