"""The cast rules of operations by index, where repeated entries are summed in fp32."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops import lookups
from halfstep.ops.casts import cast_call
from halfstep.precision.cast_rules import (
    Args,
    Func,
    Kwargs,
    Native,
    Target,
    learns_in_half,
    plain,
    write,
)
from halfstep.tensors import HALF


def accumulate(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    target = args[0]
    if target.dtype not in HALF:
        return write(func, args, kwargs, dtype, native)
    args, kwargs = cast_call(args, kwargs, torch.float32)  # edited, so backward must keep the copy
    return target.copy_(func(*args, **kwargs))


def gather(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    source: Any = args[0] if args else kwargs.get("input")
    if not (learns_in_half(source) and _may_repeat(func, args)):
        return func(*args, **kwargs)
    index = args[1] if func is Tensor.__getitem__ else None
    if isinstance(index, Tensor) and source.ndim == 2 and index.dtype is torch.long:
        # A table look-up, which need not widen the whole table.
        return lookups.embedding(torch.where(index < 0, index + len(source), index), source)
    return plain(func, args, kwargs, torch.float32, native).to(source.dtype)


def _may_repeat(func: Func, args: Args) -> bool:
    if func is not Tensor.__getitem__:
        return True
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    return any(
        isinstance(index, (list, tuple))
        or (getattr(index, "ndim", 0) > 0 and "bool" not in str(index.dtype))
        for index in indices
    )
