"""Count the bytes of a step under amp, apart from its activations.

The core's count does not serve: amp's masters are whole fp32 tensors with gradients of their own,
and a scaled backward pass makes new gradients while the old ones wait aside.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep.compat.apex.amp._amp_state import _amp_state
from halfstep.compat.apex.amp._optimizers import innermost, stash_of
from halfstep.compat.apex.amp._stash import Stash
from halfstep.containers import tensors_in
from halfstep.internals.optim import wrapped_by
from halfstep.memory.footprint import Footprint
from halfstep.optim.fallback import moment_bytes
from halfstep.optim.optimizers import hooks_of
from halfstep.tensors import HALF, total_bytes

_IN_FP32 = 4  # bytes an element
_TORCHS_TEMPORARIES = 3  # tensors of a weight's size, where it steps one weight at a time
_OTHERS_TEMPORARIES = 2  # copies of all the weights


@dataclass
class _Share:
    """What the optimizers hold on one device, and the bytes that they will add."""

    weights: list[Tensor] = field(default_factory=list)
    masters: list[Tensor] = field(default_factory=list)
    moments: list[Tensor] = field(default_factory=list)
    to_come: int = 0  # masters and moments
    sums: int = 0  # the masters' gradients
    sums_to_come: int = 0
    temporaries: int = 0

    def add_master(self, stash: Stash, weight: Tensor) -> None:
        size, master = _IN_FP32 * weight.numel(), stash.masters.get(weight)
        if master is None:
            self.to_come += size
        else:
            self.masters.append(master)
        if master is None or stash.sum_of(weight) is None:
            self.sums_to_come += size
        else:
            self.sums += size


class Counter:
    """Remembers how much state each parameter group makes, which takes a trial step."""

    def __init__(self) -> None:
        self._moment_bytes: dict[tuple[Any, ...], float] = {}

    def count(
        self, models: Sequence[nn.Module], optimizers: Sequence[Any], device: torch.device
    ) -> Footprint:
        """It changes nothing, so a forward pass may call it."""
        share = _Share([w for model in models for w in model.parameters() if w.device == device])
        for optimizer in optimizers:
            self._add(share, innermost(optimizer), stash_of(optimizer), device)
        buffers = list({b: None for model in models for b in model.buffers() if b.device == device})
        weights = list(dict.fromkeys(share.weights))
        trained = [weight for weight in weights if weight.requires_grad]
        gradients, old = total_bytes(trained), total_bytes(weight.grad for weight in trained)
        aside, unscaling = (old, 2 * _IN_FP32 * _largest(trained)) if _scales() else (0, 0)
        buckets = gradients if dist.is_available() and dist.is_initialized() else 0
        # By the step, what was set aside is gone.
        step = share.sums_to_come + max(unscaling, share.temporaries) - aside
        return Footprint(
            parameters=total_bytes(weights),
            buffers=total_bytes(buffers),
            # With all else that stays beside the pass's own gradients.
            masters=total_bytes(share.masters, device) + share.sums + aside + buckets,
            moments=total_bytes(share.moments, device),
            to_come=share.to_come,
            gradients=gradients,
            update=max(unscaling, step),
            in_fp32=(_IN_FP32 * _elements(weights), 0, gradients),
            widening=0,
            accumulating=old > aside,
            tensors=[*weights, *buffers, *share.masters, *share.moments],
        )

    def _add(
        self, share: _Share, optimizer: Any, stash: Stash | None, device: torch.device
    ) -> None:
        stash = stash if stash is not None and stash.with_masters else None
        sources = {} if stash is None else {m: weight for weight, m in stash.masters.items()}
        stepped = []
        for index, group in enumerate(optimizer.param_groups):
            each = self._bytes_of_moments(optimizer, index, group)
            for tensor in (t for t in dict.fromkeys(group["params"]) if t.device == device):
                weight, held = sources.get(tensor, tensor), _state_of(optimizer, tensor)
                share.weights.append(weight)
                share.moments += held
                if weight.requires_grad:
                    stepped.append(tensor)
                    share.to_come += 0 if held else int(each * weight.numel())
                    if stash is not None and weight.dtype is torch.float16:
                        share.add_master(stash, weight)
        if (hooks := hooks_of(optimizer)) is not None:
            share.masters += tensors_in([state.extra() for state in hooks.states.values()])
        temporaries = _temporaries(optimizer, stepped, has_masters=stash is not None)
        share.temporaries = max(share.temporaries, temporaries)

    def _bytes_of_moments(self, optimizer: Any, index: int, group: dict[str, Any]) -> float:
        if (layout := getattr(optimizer, "_layout", None)) and hooks_of(optimizer) is not None:
            widest = max((weight.element_size() for weight in group["params"]), default=0)
            return max(_IN_FP32, widest) * len(layout.kept())
        key = id(optimizer), type(optimizer), index
        if key not in self._moment_bytes:
            self._moment_bytes[key] = moment_bytes(optimizer, group)
        return self._moment_bytes[key]


def _scales() -> bool:
    """Whether `scale_loss` sets the gradients aside, or lets backward add to them."""
    options = _amp_state.opt_properties
    scalers = _amp_state.loss_scalers
    return bool(options.master_weights) or any(s.dynamic or s.loss_scale() != 1 for s in scalers)


def _state_of(optimizer: Any, tensor: Tensor) -> list[Tensor]:
    """With that of the optimizers that it wraps, as Lookahead does."""
    states = [getattr(each, "state", {}) for each in (optimizer, *wrapped_by(optimizer))]
    return list(dict.fromkeys(tensors_in([state.get(tensor) for state in states])))


def _temporaries(optimizer: Any, stepped: Sequence[Tensor], has_masters: bool) -> int:
    """What its `step` holds beside the weights, the gradients and the state."""
    largest = _IN_FP32 * _largest(stepped)
    if (hooks := hooks_of(optimizer)) is not None:
        # 16-bit weights without masters get them, for good or for this one update.
        narrow = [w for w in stepped if w.dtype in HALF and not has_masters]
        lacking = [w for w in narrow if w not in hooks.states or hooks.states[w].extra() is None]
        work = getattr(optimizer, "_tensors_in_update", 0) * largest
        return _IN_FP32 * _elements(lacking) + (work or optimizer._kernels.temporaries(stepped))
    groups = optimizer.param_groups
    if type(optimizer).__module__.startswith(("torch.optim.", "halfstep.")):
        if all(group.get("fused") for group in groups):
            return 0
        if all(w.is_cpu for w in stepped) and not any(group.get("foreach") for group in groups):
            return _TORCHS_TEMPORARIES * largest
    return _OTHERS_TEMPORARIES * _IN_FP32 * _elements(stepped)


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _largest(tensors: Iterable[Tensor]) -> int:
    return max((tensor.numel() for tensor in tensors), default=0)
