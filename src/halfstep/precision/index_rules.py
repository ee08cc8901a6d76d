"""The cast rules of operations by index, where repeated entries are summed in fp32.

A large call is described as `Places`, and then needs no whole fp32 copy. The others widen their
operands for torch's own operation: those that are small, traced, unusual, or wrong, which torch
then says in its own words.
"""

import math
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from halfstep import internals
from halfstep.ops import indexing, lookups
from halfstep.ops.casts import cast_call
from halfstep.ops.places import Places, is_large, is_sparse
from halfstep.precision.cast_rules import (
    Args,
    Func,
    Kwargs,
    Native,
    Target,
    learns_in_half,
    plain,
    rounded_write,
    write,
)
from halfstep.tensors import CASTABLE, HALF
from halfstep.weights import missed_reads

_INDICES = (torch.long, torch.int)
_WIDE_ROW = 16  # elements, whose saving pays for merging several indices into one
_PARAMETERS = {
    "index_select": ("input", "dim", "index"),
    "gather": ("input", "dim", "index", "sparse_grad"),
    "take": ("input", "index"),
    "take_along_dim": ("input", "indices", "dim"),
    "repeat_interleave": ("input", "repeats", "dim", "output_size"),
    "__getitem__": ("input", "indices"),
    "index_add": ("input", "dim", "index", "source"),
    "index_reduce": ("input", "dim", "index", "source", "reduce", "include_self"),
    "index_put": ("input", "indices", "values", "accumulate"),
    "scatter_add": ("input", "dim", "index", "src"),
    "scatter_reduce": ("input", "dim", "index", "src", "reduce", "include_self"),
}


def gather(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    source: Any = args[0] if args else kwargs.get("input")
    if not learns_in_half(source) or kwargs.get("sparse_grad"):  # its repeats stay apart
        return func(*args, **kwargs)
    if not _may_repeat(func, args, kwargs):
        return missed_reads.exempt(func(*args, **kwargs))
    name = func.__name__
    index: Any = args[1] if name == "__getitem__" else None
    if type(index) is Tensor and index.dtype is torch.long and lookups.adds_rows(index, source):
        return lookups.embedding(torch.where(index < 0, index + len(source), index), source)
    named = None if _reads_little(name, args) else _by_name(name, args, kwargs)
    if named is not None:
        if args:  # reading needs no fp32, and has torch check the call
            values = func(source.detach(), *args[1:], **kwargs)
        else:
            values = func(**{**kwargs, "input": source.detach()})
        if values.numel() and (found := _read(name, named, values)):
            return indexing.with_backward(values, *found)
        del values
    return plain(func, args, kwargs, torch.float32, native).to(source.dtype)


def _may_repeat(func: Func, args: Args, kwargs: Kwargs) -> bool:
    if func is torch.repeat_interleave or func is Tensor.repeat_interleave:
        # Equal counts are an expansion, whose gradient torch sums in fp32.
        return not isinstance(args[1] if len(args) > 1 else kwargs.get("repeats"), int)
    if func is not Tensor.__getitem__:
        return True
    for index in args[1] if isinstance(args[1], tuple) else (args[1],):
        if isinstance(index, (list, tuple)):
            return True
        if getattr(index, "ndim", 0) > 0 and "bool" not in str(index.dtype):
            return True
    return False


def _reads_little(name: str, args: Args) -> bool:
    """By a quick bound on the sizes of the source and the result."""
    if torch.compiler.is_compiling():
        return True
    if len(args) < 2 or name == "repeat_interleave" or args[0].is_nested:
        return False
    source, size, reads = args[0], args[0].numel(), 0
    for item in args[1] if type(args[1]) is tuple else args[1:]:
        if isinstance(item, (Tensor, list)) or getattr(item, "ndim", 0) > 0:
            count = len(item) if isinstance(item, list) else math.prod(item.shape)
            reads = count * max(reads, 1)
    width = 1 if name in ("gather", "take") else size // max(1, min(source.shape, default=1))
    return reads > 0 and not is_large(source, max(size, reads * width))


def accumulate(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """In place."""
    name = func.__name__[:-1]
    if name == "index_put" and not (args[3] if len(args) > 3 else kwargs.get("accumulate")):
        return write(func, args, kwargs, dtype, native)
    if (result := _in_pieces(name, args, kwargs, in_place=True)) is not None:
        return result
    return rounded_write(func, args, kwargs, dtype, native)


def may_accumulate(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """For `put` and `scatter`, in place or not, which sum only if an option says so."""
    name = func.__name__
    positional = name.startswith("put") and len(args) > 3 and args[3]
    sums = positional or kwargs.get("accumulate") or kwargs.get("reduce")
    if name.endswith("_"):
        return (rounded_write if sums else write)(func, args, kwargs, dtype, native)
    if not (sums and args and args[0].dtype in HALF) or "out" in kwargs:
        return plain(func, args, kwargs, dtype, native)
    widened, kwargs = cast_call(args, kwargs, torch.float32)
    return func(*widened, **kwargs).to(args[0].dtype)


def scatter(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """The same out of place, where the result is in fp32, as that of every sum is."""
    result = _in_pieces(func.__name__, args, kwargs, False) if dtype is torch.float32 else None
    return plain(func, args, kwargs, dtype, native) if result is None else result


def _by_name(name: str, args: Args, kwargs: Kwargs) -> Kwargs | None:
    """The arguments, unless something traces or one of them is unusual."""
    parameters = _PARAMETERS[name]
    if internals.needs_stock_operations() or len(args) > len(parameters):
        return None
    named = dict(zip(parameters, args, strict=False))
    for key, value in kwargs.items():
        if key in named or key not in parameters:
            return None
        named[key] = value
    for value in named.values():
        if isinstance(value, Tensor) and not internals.has_own_memory(value):
            return None
    return named if isinstance(named.get("input"), Tensor) and named["input"].ndim else None


def _along(tensor: Tensor, dim: Any, index: Any, ndim: int) -> Places | None:
    """For an index of `ndim` dimensions into one of the tensor's."""
    if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
        return None
    if not (_is_index(index) and index.ndim == ndim and index.device == tensor.device):
        return None
    places = Places(index, dim % tensor.ndim, tensor.shape)
    sizes = enumerate(zip(places.values_shape(), tensor.shape, strict=True))
    return places if all(a <= b or each == places.dim for each, (a, b) in sizes) else None


def _is_index(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in _INDICES and internals.has_own_memory(value)


def _read(name: str, named: Kwargs, values: Tensor) -> tuple[Tensor, Places] | None:
    """The source or a view of it, and the places in that from which torch has read `values`."""
    source, dim, index = named["input"], named.get("dim"), named.get("index", named.get("indices"))
    if name == "__getitem__":
        return _subscript(source, index if type(index) is tuple else (index,))
    if name == "repeat_interleave" and isinstance(counts := named["repeats"], Tensor):
        rows, size = (each.numel() if dim is None else each.shape[dim] for each in (source, values))
        index = torch.repeat_interleave(counts.expand(rows), output_size=size)
    if not _is_index(index):
        return None
    if dim is None:
        return source, Places(index.flatten(), 0, (source.numel(),), name.startswith("take"))
    if name == "take_along_dim":  # it wraps, and broadcasts; a source that does is left to torch
        index = index.remainder(source.size(dim)).expand(values.shape)
    places = _along(source, dim, index, source.ndim if name in ("gather", "take_along_dim") else 1)
    return None if places is None else (source, places)


def _subscript(source: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, Places] | None:
    """Torch first takes the view that numbers and slices give, and then applies the tensors."""
    spanned = source.ndim - sum(item is not None and item is not ... for item in items)
    basic, indices, dim = [], {}, 0
    for item in items:
        if type(item) is list and all(type(each) is int for each in item):
            item = torch.tensor(item)
        elif type(item) is np.ndarray:
            item = torch.from_numpy(item.copy())
        if _is_index(item) and item.ndim:
            indices[dim], item = item.to(source.device), slice(None)
        elif not (item is None or item is ... or type(item) in (int, slice)):
            return None
        basic.append(item)
        dim += spanned if item is ... else type(item) is not int
    if not indices or sum(item is ... for item in basic) > 1:
        return None
    view = source if len(indices) == len(items) else source[tuple(basic)]
    dims, first = list(indices), min(indices)
    if dims[-1] - first >= len(dims):  # indices that stand apart put their dimensions first
        view, first = view.movedim(dims, list(range(len(dims)))), 0
    places = _merged(view, first, list(indices.values()))
    return None if places is None else (view, places)


def _merged(tensor: Tensor, first: int, indices: list[Tensor]) -> Places | None:
    """For indices into neighbouring dimensions, which become one."""
    sizes = tensor.shape[first : first + len(indices)]
    shape = (*tensor.shape[:first], math.prod(sizes), *tensor.shape[first + len(indices) :])
    if len(indices) == 1:
        return Places(indices[0].flatten(), first, shape, signed=True)
    rows, width = _broadcast(indices).numel(), tensor.numel() // shape[first]
    if width < _WIDE_ROW and not is_sparse(rows, width, tensor.numel()):
        return None
    merged = None
    for index, size in zip(indices, sizes, strict=True):
        # Wraps negative entries, and refuses those out of range without waiting for a device.
        checked = torch.arange(size, device=tensor.device)[index]
        merged = checked if merged is None else checked.add(merged, alpha=size)
    assert merged is not None
    return Places(merged.flatten(), first, shape, signed=True)


def _broadcast(tensors: list[Tensor]) -> torch.Size:
    return torch.broadcast_tensors(*tensors)[0].shape


def _in_pieces(name: str, args: Args, kwargs: Kwargs, in_place: bool) -> Tensor | None:
    """The result of a large call with a 16-bit operand; None for any other."""
    if _writes_little(args, kwargs) or (named := _by_name(name, args, kwargs)) is None:
        return None
    target, values = named["input"], named.get("source", named.get("src", named.get("values")))
    if not (isinstance(values, Tensor) and values.dtype in CASTABLE and target.dtype in CASTABLE):
        return None
    if not (target.numel() and values.numel()) or values.device != target.device:
        return None
    if in_place and not _may_edit(target, values):
        return None
    found = _put(named) if name == "index_put" else _written(name, named, values)
    if found is None:
        return None
    places, values = found
    kind, include = named.get("reduce"), named.get("include_self", True)
    if not name.endswith("reduce") or (name, kind, include) == ("scatter_reduce", "sum", True):
        total = target if in_place else target.to(torch.float32, copy=True)
        return indexing.add(total, places, values)
    method, dim = getattr(Tensor, f"{name}_"), places.dim

    def how(start: Tensor, index: Tensor, terms: Tensor) -> Tensor:
        return method(start, dim, index, terms, kind, include_self=include)

    return indexing.reduce(target, places, values, how, in_place)


def _writes_little(args: Args, kwargs: Kwargs) -> bool:
    """Or widens nothing. A quick test, before the call is looked into."""
    if torch.compiler.is_compiling():
        return True
    size, is_half = 0, False
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            tensor, size, is_half = each, max(size, each.numel()), is_half or each.dtype in HALF
    return not (is_half and is_large(tensor, size))


def _may_edit(target: Tensor, values: Tensor) -> bool:
    """A function of ours would be refused only after it had written."""
    base = internals.view_base(target)
    if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
        return False
    return 0 not in target.stride() and internals.storage_id(target) != internals.storage_id(values)


def _written(name: str, named: Kwargs, values: Tensor) -> tuple[Places, Tensor] | None:
    """The places, and the values that go there."""
    target, by_element = named["input"], name.startswith("scatter")
    places = _along(target, named.get("dim"), named.get("index"), target.ndim if by_element else 1)
    return (places, values) if places and values.shape == places.values_shape() else None


def _put(named: Kwargs) -> tuple[Places, Tensor] | None:
    target, indices, values = named["input"], named.get("indices"), named["values"]
    if named.get("accumulate") is not True or not isinstance(indices, (tuple, list)):
        return None
    if not 0 < len(indices) <= target.ndim or (len(indices) > 1 and not target.is_contiguous()):
        return None
    if not all(_is_index(each) and each.device == target.device for each in indices):
        return None
    try:
        values = values.expand(*_broadcast(list(indices)), *target.shape[len(indices) :])
    except RuntimeError:
        return None
    places = _merged(target, 0, list(indices)) if values.numel() else None
    return None if places is None else (places, values.reshape(places.values_shape()))
