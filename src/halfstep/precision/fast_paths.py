"""Send attention and large losses to our own operations, where those cover the call."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import _torch
from halfstep.ops.cross_entropy import CHUNK, cross_entropy
from halfstep.precision import rules
from halfstep.precision.casts import CASTABLE, HALF, cast
from halfstep.precision.rules import Args, Func, Kwargs, Native, Target

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_SHORTEST = 128  # sequence; below it, torch's lower cost for each call wins


class FastPaths:
    """Two rules. `taken` has a line for each way in which they have served a call."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._suits_cpu = _torch.cpu_suits_our_attention()

    def attention(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        named = {**dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)), **kwargs}
        if _torch.is_transforming_or_dual() or not self._takes(
            "attention", self._obstacle(named, dtype)
        ):
            return rules.attention(func, args, kwargs, dtype, native)
        assert dtype is not None
        query, key, value = (cast(named[name], dtype) for name in _ATTENTION_ARGUMENTS[:3])
        scale = query.shape[-1] ** -0.5 if named.get("scale") is None else float(named["scale"])
        ours = importlib.import_module("halfstep.ops.attention").attention
        return ours(query, key, value, named.get("attn_mask"), bool(named.get("is_causal")), scale)

    def cross_entropy(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        if (
            func is not F.cross_entropy
            or _torch.is_transforming_or_dual()
            or not self._takes("cross_entropy", _loss_obstacle(args, kwargs, dtype))
        ):
            return rules.plain(func, args, kwargs, dtype, native)
        options = {key: kwargs[key] for key in ("ignore_index", "label_smoothing")}
        return cross_entropy(args[0], args[1], kwargs["weight"], kwargs["reduction"], **options)

    def _takes(self, name: str, obstacle: str | None) -> bool:
        self.taken.add(
            f"{name}: halfstep's" if obstacle is None else f"{name}: torch's ({obstacle})"
        )
        return obstacle is None

    def _obstacle(self, named: Kwargs, dtype: Target) -> str | None:
        query, key, value = operands = [named[name] for name in _ATTENTION_ARGUMENTS[:3]]
        mask = named.get("attn_mask")
        if query.is_nested or key.is_nested:
            return "not dense tensors on the CPU"
        if query.ndim != 4 or key.ndim != 4:
            return "not 4 dimensions"
        if min(query.shape[2], key.shape[2]) < _SHORTEST or not (query.numel() and key.numel()):
            return f"fewer than {_SHORTEST} positions"
        if not all(map(_is_plain, operands if mask is None else [*operands, mask])):
            return "not dense tensors on the CPU"
        if dtype not in HALF or any(tensor.dtype not in CASTABLE for tensor in operands):
            return "not in 16 bits"
        if not self._suits_cpu:
            return "another kind of CPU"
        if named.get("dropout_p"):
            return "dropout"
        if not torch.backends.cuda.flash_sdp_enabled():
            return "another back end was chosen"
        grouped = named.get("enable_gqa") and query.shape[1] % key.shape[1] == 0
        heads = key.shape[1] if grouped else query.shape[1]
        if not key.shape == value.shape == (len(query), heads, key.shape[2], query.shape[3]):
            return "broadcast or unequal shapes"
        if mask is not None and not _is_usable_mask(mask, query, key, named.get("is_causal")):
            return "a learned or unusual mask"
        return None


def _is_plain(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu and _torch.has_own_memory(tensor)


def _is_usable_mask(mask: Tensor, query: Tensor, key: Tensor, causal: object) -> bool:
    if causal or mask.requires_grad or mask.dtype not in (torch.bool, *CASTABLE):
        return False
    full = (*query.shape[:3], key.shape[2])
    fits = all(
        size in (1, wanted) for size, wanted in zip(mask.shape[::-1], full[::-1], strict=False)
    )
    return fits and mask.ndim in (2, 4)


def _loss_obstacle(args: Args, kwargs: Kwargs, dtype: Target) -> str | None:
    logits, target = args
    others = [target] if kwargs["weight"] is None else [target, kwargs["weight"]]
    if not all(map(_is_plain, (logits, *others))):
        return "not dense tensors on the CPU"
    if logits.numel() < 8 * CHUNK:
        return "small"
    if dtype is not torch.float32 or logits.dtype not in CASTABLE:
        return "not in fp32"
    if logits.ndim != 2:
        return "not 2 dimensions"
    if target.dtype in CASTABLE:
        usual = target.shape == logits.shape
    else:
        usual = target.dtype is torch.long and target.shape == logits.shape[:1]
    legacy = kwargs["size_average"] is not None or kwargs["reduce"] is not None
    if legacy or not usual or kwargs["reduction"] not in ("mean", "sum", "none"):
        return "unusual arguments"
    return "a learned target or weight" if any(each.requires_grad for each in others) else None
