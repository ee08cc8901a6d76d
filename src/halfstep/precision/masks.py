"""Additive attention masks: keep their finite values finite, and find the rows that those hide."""

from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.tensors import CASTABLE, HALF, unexpanded

_ABSORBING = 2.0**15  # from here on, fp32 rounds a sum with it by as much as bf16 rounds 1


def is_additive(mask: Any) -> bool:
    return mask is not None and mask.dtype in CASTABLE


def cast(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Every layer saves its cast, so a broadcast stays one."""
    if mask.dtype is dtype:
        return mask
    small = _unbroadcast(mask)
    if dtype in HALF:
        limit = torch.finfo(dtype).max
        small = _clamp_finite(small.float(), -limit, limit)
    return small.to(dtype) if mask.is_nested else small.to(dtype).expand(mask.shape)


def in_range(named: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """For multi-head attention that returns its weights, and so adds both masks in 16 bits."""
    least, raised = torch.finfo(dtype).min / 4, {}
    for name in ("attn_mask", "key_padding_mask"):
        if is_additive(mask := named[name]):
            raised[name] = _clamp_finite(mask, max(least, torch.finfo(mask.dtype).min), None)
    return {**named, **raised}


def may_cover_a_row(mask: Any, causal: bool = False) -> bool:
    """Whether a finite mask may hide all keys from some query, in an eager call on a CPU.

    Torch's kernel saves a row's largest score and the logarithm of its sum as one number. Such a
    mask absorbs the logarithm, and the row's gradients come out too large by the number of keys.
    """
    if not is_additive(mask) or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if internals.is_transforming():  # which hides the values
        return mask.is_cpu
    has_values = internals.are_plain_on_cpu([mask], CASTABLE) and internals.faking_mode() is None
    if not (has_values and mask.ndim and mask.numel()):
        return False
    with internals.disable_dispatch_modes():
        small = _unbroadcast(mask.detach())
        # Every causal query sees the first key. Where that is hidden, any other may be its best.
        is_any = causal and small[..., 0].min().item() <= -_ABSORBING
        largest = small if is_any else small.amax(-1)
        return largest.nan_to_num(0, 0, 0).abs_().max().item() >= _ABSORBING


def with_causal_merged(named: dict[str, Any]) -> dict[str, Any]:
    """Attention's arguments with `is_causal` in the mask: only torch's kernel takes the two."""
    if not named.get("is_causal"):
        return named
    mask, sizes = named["attn_mask"], (named["query"].shape[-2], named["key"].shape[-2])
    seen = torch.ones(sizes, dtype=torch.bool, device=mask.device).tril_()
    merged = torch.where(seen, _unbroadcast(mask), -torch.inf)
    return {**named, "attn_mask": merged, "is_causal": False}


def _unbroadcast(mask: Tensor) -> Tensor:
    if mask.requires_grad or mask.is_nested or internals.is_transforming():
        return mask
    return mask[unexpanded(mask)]


def _clamp_finite(mask: Tensor, least: float, most: float | None) -> Tensor:
    return torch.where(mask.isinf(), mask, mask.clamp(least, most))
