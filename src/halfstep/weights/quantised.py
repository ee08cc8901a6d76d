"""Recognise quantised weights, whose bits a cast would destroy, and what is saved with them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.internals import fsdp
from halfstep.tensors import CASTABLE, HALF, dtype_name
from halfstep.weights import slices

_BESIDE_CODES = re.compile(r"(.*)(weight\..+|SCB|weight_format)")  # keys of bitsandbytes
_TOO_SMALL = 2.0**-64  # for the largest value of a real weight


def quantised_in(models: Iterable[nn.Module]) -> set[Tensor]:
    """The parameters that hold codes, in whatever dtype, and the scales beside any codes.

    For sharded models it is a collective.
    """
    found: set[Tensor] = set()
    for module in dict.fromkeys(module for model in models for module in model.modules()):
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
    largest = _largest_in(fsdp.local(weight).detach())
    if fsdp.is_dtensor(weight):
        largest = _largest_on_any_rank(weight, largest)
    too_large = torch.finfo(weight.dtype).max ** 0.75
    return not (largest == 0 or _TOO_SMALL < largest < too_large)


def _largest_in(values: Tensor) -> float:
    """Infinite if there is a NaN, and 0 if nothing can be read."""
    if not (internals.has_own_memory(values) and values.numel()):
        return 0.0
    largest = _largest(part for (part,) in slices.walk(values, for_host=False))
    if math.isinf(largest):  # as in an attention mask
        largest = _largest(part.nan_to_num(math.nan, 0, 0) for (part,) in slices.walk(values))
    return math.inf if math.isnan(largest) else largest


def _largest_on_any_rank(weight: Any, own: float) -> float:
    """Ranks that judged their own shards could store one weight in different dtypes."""
    largest = torch.tensor(own, dtype=torch.float32, device=weight.device_mesh.device_type)
    for group in weight.device_mesh.get_all_groups():
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return largest.item()


def _largest(parts: Iterable[Tensor]) -> float:
    """NaN if any is. Unlike `abs`, this allocates nothing."""
    return torch.stack([torch.maximum(part.amax(), -part.amin()) for part in parts]).amax().item()


def _is_scale(name: str, weight: Tensor) -> bool:
    """Some layers do not freeze their scales. In fp32, those can be trained as they are."""
    return not weight.requires_grad or ("scale" in name and weight.dtype is torch.float32)


def _sharded_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if fsdp.is_dtensor(internals.own_parameters(module).get("weight")):
            yield name, module


def check_sharded(models: Iterable[nn.Module], dtypes: Mapping[Tensor, torch.dtype]) -> None:
    """Refuse the layers of bitsandbytes that cannot work on gathered weights of these dtypes."""
    for name, layer in (each for model in models for each in _sharded_layers(model)):
        if hasattr(vars(layer).get("state"), "SCB"):
            raise TypeError(
                f"{name!r} is an 8-bit layer of bitsandbytes, and fully_shard has dropped its "
                "scales. Load the model in 4 bits, or use DDP."
            )
        bias = internals.own_parameters(layer).get("bias")
        if "quant_state" in vars(layer) and bias is not None and bias.requires_grad:
            stored = dtypes.get(bias, bias.dtype)
            if stored is not layer.compute_dtype:
                raise ValueError(
                    f"The bias of {name!r} is trained in {dtype_name(stored)}. bitsandbytes would "
                    "compute with a copy in another dtype, which FSDP never updates. Freeze it, or "
                    f"load the model with bnb_4bit_compute_dtype={stored}."
                )


def scales_of_shards(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """What sharded 4-bit layers leave out of `state`, the `state_dict(keep_vars=True)`.

    bitsandbytes looks for the scales on the weight, which sharding has replaced. Every rank
    holds them whole, on the layer.
    """
    held = {id(m.weight): vars(m).get("quant_state") for _, m in _sharded_layers(model)}
    return {
        f"{key}.{part}": value
        for key, weight in state.items()
        if (scales := held.get(id(weight))) is not None
        for part, value in scales.as_dict(packed=True).items()
    }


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
        raise another_model(other)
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


def another_model(keys: Iterable[str]) -> ValueError:
    return ValueError(
        f"The saved run has another quantised model: {errors.listing(keys, 3)} differ, and "
        "bitsandbytes cannot load them. Build the model from the same weights, with the same "
        "quantisation settings."
    )


def _same(ours: Tensor, saved: Tensor) -> bool:
    """By their bytes, since codes may read as NaN."""
    if ours.nbytes != saved.nbytes:
        return False
    flat = (t.detach().as_subclass(Tensor).reshape(-1).view(torch.uint8) for t in (ours, saved))
    return all(torch.equal(first.cpu(), second.cpu()) for first, second in slices.walk(*flat))
