"""The cast rule of sums and norms, whose fp32 copy of a large input would dwarf their result."""

from typing import Any

import torch
from torch import Tensor

from halfstep import devices, internals
from halfstep.ops import wide
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target, is_large_half, plain

# Of the table's fp32 row, each with the position of its `dim`.
NAMES = {
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean", "var", "std", "logsumexp"), 1),
    **dict.fromkeys(("norm", "vector_norm"), 2),
}
_WIDENING_AS_THEY_READ = ("sum", "mean")  # on an accelerator, given `dtype=`
_SLICES = 4


def reduction(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if not (dtype is torch.float32 and args and is_large_half(args[0])) or _is_unusual(
        args, kwargs
    ):
        return plain(func, args, kwargs, dtype, native)
    input, name = args[0], func.__name__.removeprefix("linalg_").removeprefix("special_")
    if name in _WIDENING_AS_THEY_READ and not input.is_cpu:
        return func(*args, **{**kwargs, "dtype": dtype})
    reduced = _dims(input, args[NAMES[name]] if len(args) > NAMES[name] else kwargs.get("dim"))
    free = [dim for dim, size in enumerate(input.shape) if dim not in reduced and size > 1]
    if not free or input.numel() < devices.piece(input.device):
        return plain(func, args, kwargs, dtype, native)
    dim = max(free, key=lambda each: min(input.shape[each], _SLICES))  # the outermost that will do
    results = [wide.in_fp32(func, (part, *args[1:]), kwargs) for part in input.chunk(_SLICES, dim)]
    if results[0].ndim < input.ndim:
        dim -= sum(each < dim for each in reduced)
    return torch.cat(results, dim)


def _is_unusual(args: Args, kwargs: Kwargs) -> bool:
    if internals.needs_stock_operations() or not internals.has_own_memory(args[0]):
        return True
    return kwargs.get("dtype") is not None or kwargs.get("out") is not None


def _dims(input: Tensor, given: Any) -> set[int]:
    """All of them, unless some are plainly named."""
    dims = given if isinstance(given, (tuple, list)) else [given]
    if dims and all(type(dim) is int and -input.ndim <= dim < input.ndim for dim in dims):
        return {dim % input.ndim for dim in dims}
    return set(range(input.ndim))
