"""Send large losses to our own operation, where that covers them."""

from typing import Any

import torch
import torch.nn.functional as F

from halfstep import internals
from halfstep.ops import deferred
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE

LEAST_LOGITS = 1 << 21


class LossRules:
    """The cast rule of `cross_entropy`."""

    def __init__(self, fast_paths: FastPaths) -> None:
        self._takes = fast_paths.takes

    def cross_entropy(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        if (
            func is not F.cross_entropy
            or internals.needs_stock_operations()
            or deferred.expression_of(args[0])  # it serves itself, also outside the policy
            or not self._takes("cross_entropy", _loss_obstacle(args, kwargs, dtype))
        ):
            return cast_rules.plain(func, args, kwargs, dtype, native)
        options = {key: kwargs[key] for key in ("ignore_index", "label_smoothing")}
        return deferred.cross_entropy(
            args[0], args[1], kwargs["weight"], kwargs["reduction"], torch.float32, **options
        )


def _loss_obstacle(args: Args, kwargs: Kwargs, dtype: Target) -> str | None:
    logits, target = args
    others = [target] if kwargs["weight"] is None else [target, kwargs["weight"]]
    if logits.numel() < LEAST_LOGITS:
        return "small"
    for each in (logits, *others):
        is_dense = isinstance(each, deferred.Deferred) or internals.has_own_memory(each)
        if not is_dense or each.device != logits.device:
            return "not dense tensors on one device"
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
