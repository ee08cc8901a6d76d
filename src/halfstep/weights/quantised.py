"""Recognise quantised weights, whose bits a cast would destroy, and what is saved with them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.tensors import CASTABLE, HALF
from halfstep.weights import slices

_BESIDE_CODES = re.compile(r"(.*)(weight\..+|SCB|weight_format)")  # keys of bitsandbytes
_TOO_SMALL = 2.0**-64  # for the largest value of a real weight


def quantised_in(models: Iterable[nn.Module]) -> set[Tensor]:
    """The parameters that hold codes, in whatever dtype, and the scales beside any codes."""
    found: set[Tensor] = set()
    for module in {module for model in models for module in model.modules()}:
        own = internals.own_parameters(module)
        codes = {weight for weight in own.values() if _has_code_dtype(weight) or _is_packed(weight)}
        if "weight" in own and "quant_state" in vars(module):  # sharding drops the weight's mark
            codes.add(own["weight"])
            if getattr(module, "compute_dtype", None) is torch.float32:
                # The layer would cast a trained bias back, and lose the rest of its master.
                found |= {weight for weight in own.values() if weight.dtype is torch.float32}
        if codes or any(map(_has_code_dtype, internals.persistent_buffers(module).values())):
            found |= codes | {w for name, w in own.items() if _is_scale(name, w)}
    return found


def _has_code_dtype(tensor: Tensor) -> bool:
    """Booleans are masks, and int64 is for indices and counters."""
    narrow = tensor.dtype.itemsize <= 4 and tensor.dtype not in (*CASTABLE, torch.bool)
    return narrow and tensor.ndim > 0


def _is_marked(weight: object) -> bool:
    """As the 4-bit and 8-bit parameters of bitsandbytes are."""
    return hasattr(weight, "quant_state") or hasattr(weight, "SCB")


def _is_packed(weight: Tensor) -> bool:
    """Codes that are read as floats give NaNs, or sizes that no weight has."""
    if weight.requires_grad or weight.dtype not in CASTABLE:
        return False
    if _is_marked(weight):
        return True
    values = weight.detach()
    if not (internals.has_own_memory(values) and values.numel()):
        return False
    largest = _largest(part for (part,) in slices.walk(values, for_host=False))
    if math.isinf(largest):  # as in an attention mask
        largest = _largest(part.nan_to_num(math.nan, 0, 0) for (part,) in slices.walk(values))
    too_large = torch.finfo(weight.dtype).max ** 0.75
    return not (largest == 0 or _TOO_SMALL < largest < too_large)


def _largest(parts: Iterable[Tensor]) -> float:
    """NaN if any is. Unlike `abs`, this allocates nothing."""
    return torch.stack([torch.maximum(part.amax(), -part.amin()) for part in parts]).amax().item()


def _is_scale(name: str, weight: Tensor) -> bool:
    """Some layers do not freeze their scales. In fp32, those can be trained as they are."""
    return not weight.requires_grad or ("scale" in name and weight.dtype is torch.float32)


def unloadable(state: Mapping[str, Any]) -> set[str]:
    """The keys of a `state_dict(keep_vars=True)` that cannot be loaded, and those of their codes.

    bitsandbytes saves scales that are neither parameters nor buffers, and cannot load them.
    """
    keys: set[str] = set()
    for found in filter(None, map(_BESIDE_CODES.fullmatch, state)):
        if _is_marked(state.get(codes := f"{found[1]}weight")):
            keys |= {found[0], codes}
    return keys


def check_loadable(ours: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Refuse saved codes that are neither ours already, nor can become ours bit for bit."""
    if other := sorted(k for k in unloadable(ours) & saved.keys() if not _same(ours[k], saved[k])):
        raise ValueError(
            f"The saved run has another quantised model: {errors.listing(other, 3)} differ, and "
            "bitsandbytes cannot load them. Build the model from the same weights, with the same "
            "quantisation settings."
        )
    for key, value in saved.items():
        weight = ours[key]
        frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
        if (
            frozen
            and weight.dtype in HALF
            and weight.dtype is not value.dtype
            and _is_packed(value)
        ):
            raise ValueError(
                f"The saved {key!r} holds packed codes, which a cast to this model's dtype would "
                "destroy. Load the quantised weights into the model before halfstep.prepare."
            )


def _same(ours: Tensor, saved: Tensor) -> bool:
    """By their bytes, since codes may read as NaN."""
    if ours.nbytes != saved.nbytes:
        return False
    flat = (t.detach().as_subclass(Tensor).reshape(-1).view(torch.uint8) for t in (ours, saved))
    return all(torch.equal(first.cpu(), second.cpu()) for first, second in slices.walk(*flat))
