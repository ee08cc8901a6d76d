"""Paddle's two loss-scaling operators, in place on torch, NumPy or any DLPack arrays."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from halfstep.scaling.schedule import Schedule, advance
from halfstep.tensors import HALF
from halfstep.weights.gradient_values import inverse_of, times

__all__ = ["check_finite_and_unscale", "update_loss_scaling"]

_Arrays = TypeVar("_Arrays", bound=Sequence[Any])


@torch.no_grad()
def update_loss_scaling(
    x: _Arrays,
    found_inf: Any,
    prev_loss_scaling: Any,
    num_good_steps: Any,
    num_bad_steps: Any,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
    stop_update: Any = False,
    name: str | None = None,
) -> _Arrays:
    """Zero `x` if `found_inf`, and move the scale and both counters on by one step."""
    tensors, scale_dtype = _gradients(x)
    found = _single("found_inf", found_inf, torch.bool, written=False)
    if isinstance(stop_update, bool):
        stop_update = np.bool_(stop_update)
    stop = _single("stop_update", stop_update, torch.bool, written=False)
    state = scale, good, bad = (
        _single("prev_loss_scaling", prev_loss_scaling, scale_dtype),
        _single("num_good_steps", num_good_steps, torch.int32),
        _single("num_bad_steps", num_bad_steps, torch.int32),
    )
    schedule = Schedule(
        growth_factor=float(np.float32(incr_ratio)),
        backoff_factor=float(np.float32(decr_ratio)),
        growth_interval=operator.index(incr_every_n_steps),
        backoff_interval=operator.index(decr_every_n_nan_or_inf),
        min_scale=1.0,
        max_scale=torch.inf,
    )
    advanced = advance(schedule, scale, good, bad, ~found)
    for tensor in tensors:
        if not found.is_cpu:
            tensor.masked_fill_(found.to(tensor.device), 0)
        elif found:
            tensor.zero_()
    for old, new in zip(state, advanced, strict=True):
        if not stop.is_cpu:
            old.copy_(torch.where(stop, old, new))
        elif not stop:
            old.copy_(new)
    return x


@torch.no_grad()
def check_finite_and_unscale(
    x: _Arrays, scale: Any, name: str | None = None, float_status: Any = None
) -> tuple[_Arrays, Any]:
    """Multiply `x` by the reciprocal of `scale`, and tell whether any result is not finite.

    The flag has shape `[1]`. It is a NumPy array if `x` holds those, and else a torch tensor.
    """
    tensors, scale_dtype = _gradients(x)
    inverse = inverse_of(_single("scale", scale, scale_dtype, written=False))
    found = torch.zeros(1, dtype=torch.bool, device=tensors[0].device)
    for tensor in tensors:
        tensor.copy_(times(tensor, inverse, reuse=True))
        found |= ~tensor.isfinite().all().to(found.device)
    return x, found.numpy() if isinstance(x[0], np.ndarray) else found


def _gradients(x: Sequence[Any]) -> tuple[list[Tensor], torch.dtype]:
    """Views of `x`, and the dtype of the scale that goes with them."""
    if not isinstance(x, list | tuple):
        raise TypeError(f"x must be a list of tensors, not a {type(x).__name__}. Write [x].")
    tensors = [_view(f"x[{index}]", item, written=True) for index, item in enumerate(x)]
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1 or not dtypes <= {*HALF, torch.float32, torch.float64}:
        raise ValueError(
            "x must hold at least one tensor, all fp16, all bf16, all fp32 or all fp64, but it "
            f"holds {sorted(map(str, dtypes)) or 'none'}. Make one call for each dtype."
        )
    return tensors, torch.promote_types(dtypes.pop(), torch.float32)


def _single(name: str, value: Any, dtype: torch.dtype, written: bool = True) -> Tensor:
    tensor = _view(name, value, written)
    if tensor.dtype is not dtype or tensor.numel() != 1:
        raise ValueError(
            f"{name} must be one element of {dtype}, not {tensor.dtype} of shape "
            f"{list(tensor.shape)}."
        )
    return tensor.view(())


def _view(name: str, value: Any, written: bool) -> Tensor:
    """A tensor on the same memory. Its elements may be in another order."""
    if isinstance(value, Tensor):
        tensor = value.detach()
    elif isinstance(value, np.ndarray | np.generic):
        if written and not (isinstance(value, np.ndarray) and value.flags.writeable):
            raise ValueError(f"{name} is changed in place, so it must be a writable array.")
        array = np.asarray(value) if written else np.array(value)
        if backwards := tuple(axis for axis, step in enumerate(array.strides) if step < 0):
            array = np.flip(array, backwards)  # torch has no negative strides
        tensor = torch.from_numpy(array.view("u2") if array.dtype.name == "bfloat16" else array)
    elif hasattr(value, "__dlpack__"):
        tensor = torch.from_dlpack(value.detach() if hasattr(value, "detach") else value)
    else:
        raise TypeError(
            f"{name} must be a torch tensor, a NumPy array or an array that speaks DLPack, not a "
            f"{type(value).__name__}."
        )
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor
