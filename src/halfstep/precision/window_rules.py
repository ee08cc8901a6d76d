"""The cast rule of pools, patches and padding, where one entry can lie in many windows.

Torch adds up those windows' terms in the input's dtype, so such a call runs in fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.casts import cast
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target, learns_in_half, plain
from halfstep.tensors import HALF
from halfstep.weights.missed_reads import FEW_OVERLAPS

_SLIDING = ("avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d")


def windows(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if not args:
        args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
    sums = args[0].dtype in HALF if func is F.fold else learns_in_half(args[0])  # or in backward
    if not (sums and _overlaps_much(func, args, kwargs)):
        return func(*args, **kwargs)
    return cast(plain(func, args, kwargs, torch.float32, native), args[0].dtype)


def _overlaps_much(func: Func, args: Args, kwargs: Kwargs) -> bool:
    def sizes(position: int, keyword: str) -> list[Any]:
        given: Any = args[position] if len(args) > position else kwargs.get(keyword)
        if isinstance(given, (list, tuple)) or getattr(given, "ndim", 0) > 0:
            return list(given)
        return [] if given is None else [given]

    name = f"{func.__name__}"  # the compiler traces no method of the name itself
    if func is F.pad:
        return kwargs.get("mode") == "replicate"
    if func is F.fold:
        spread = max(sizes(3, "dilation") or [1])
        return spread > 1 or max(sizes(2, "kernel_size")) > FEW_OVERLAPS * min(
            sizes(5, "stride") or [1]
        )
    if name.startswith("adaptive"):  # only windows that enlarge their input overlap
        lengths = _lengths(name, args[0])
        wanted = sizes(1, "output_size") * len(lengths)
        return any(
            new and new > FEW_OVERLAPS * old for new, old in zip(wanted, lengths, strict=False)
        )
    if name in _SLIDING:
        if name.startswith("avg") and not args[0].is_cpu:  # other kernels sum in fp32
            return False
        kernel = sizes(1, "kernel_size")
        step, padding = min(sizes(2, "stride") or kernel), max(sizes(3, "padding") or [0])
        if max(kernel) <= FEW_OVERLAPS * step:
            return False
        if torch.compiler.is_compiling():  # a test of lengths could take another graph
            return True
        return max(_lengths(name, args[0])) + 2 * padding - min(kernel) >= FEW_OVERLAPS * step
    return func is not Tensor.unfold  # a view, which must stay one


def _lengths(pool: str, input: Tensor) -> torch.Size:
    """Of the dimensions over which it pools. Its name says how many, as in "max_pool2d"."""
    return input.shape[-int(pool.split("pool")[1][0]) :]
