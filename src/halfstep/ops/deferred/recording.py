"""Turn the ATen operations that keep rows apart into expressions, in forward and in backward.

These rules run below autograd, which has already put its own nodes into the graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals import subclasses
from halfstep.ops.deferred.expressions import (
    Cast,
    Expression,
    Given,
    Mapped,
    Placed,
    evaluate,
    plainly,
    selected,
    tiles,
    unchanged,
)
from halfstep.ops.deferred.tensor import (
    OPERATIONS,
    Deferred,
    aten,
    expression_of,
    is_in_order,
    made_real,
    real,
)

_DEEPEST = 64  # operations; every use repeats them all
Rule = Callable[[Any, Any, dict[str, Any]], Any]


def _serves(*operations: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPERATIONS.update(dict.fromkeys(operations, rule))
        return rule

    return register


def _rows(tensor: Any, order: Sequence[int] | None = None) -> Expression | None:
    """Its expression, if another may be built on it."""
    expression = expression_of(tensor, order)
    return expression if expression and expression.depth < _DEEPEST else None


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _result(expression: Expression, shape: Sequence[int], args: Any) -> Tensor:
    """A small result that has no gradient is made now, so that it does not keep a weight alive."""
    held = sum(product.weight.nbytes for product in expression.products)
    is_small = 4 * math.prod(shape) * expression.dtype.itemsize < held
    if is_small and not (internals.in_backward() or any(map(_is_tracked, args))):
        return evaluate(expression, shape)
    return Deferred.of(expression, shape)


def _numbers(shape: Sequence[int]) -> np.ndarray:
    """Of the rows of a contiguous tensor."""
    return np.arange(math.prod(shape[:-1])).reshape(shape[:-1])


def _operand(tensor: Tensor, shape: torch.Size) -> Expression | None:
    """A copy of a real tensor that is broadcast to `shape`. None if it is that large itself."""
    tensor = tensor.detach()[(None,) * (len(shape) - tensor.ndim)]
    tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if tensor.shape == shape:
        return None
    rows = np.broadcast_to(_numbers(tensor.shape), shape[:-1])
    return selected(Given(tensor.clone(memory_format=torch.contiguous_format)), rows.ravel())


@_serves(torch.Tag.pointwise, aten.masked_fill.Scalar, aten.masked_fill_.Scalar)
def _pointwise(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    places = [i for i, value in enumerate(args) if isinstance(value, Tensor) and value.ndim]
    lazy = [i for i in places if _rows(args[i])]
    others = [t for i, t in enumerate(args) if isinstance(t, Tensor) and i not in lazy]
    if not lazy or any(isinstance(value, Tensor) for value in kwargs.values()):
        return NotImplemented
    shape, device = args[lazy[0]].shape, args[lazy[0]].device
    if (
        torch.Tag.nondeterministic_seeded in func.tags
        or any(args[i].shape != shape for i in lazy)
        or not all(isinstance(t, Deferred) or internals.has_own_memory(t) for t in others)
        or not all(
            _fits(args[i], shape) and is_in_order(args[i]) and args[i].device == device
            for i in places
        )
    ):
        return NotImplemented
    in_place, name = bool(subclasses.written_by(func, args, kwargs)), func.overloadpacket.__name__
    if in_place and not (lazy[0] == 0 and expression_of(args[0]) is args[0].store.expression):
        return NotImplemented
    given = [
        real(v, name) if isinstance(v, Tensor) and i not in lazy else v for i, v in enumerate(args)
    ]
    order = lazy + [i for i in places if i not in lazy]
    inputs = [_rows(args[i]) if i in lazy else _operand(given[i], shape) for i in order]
    if in_place and not all(inputs):
        return NotImplemented
    fixed = [
        None if i in places else value.detach().clone() if isinstance(value, Tensor) else value
        for i, value in enumerate(given)
    ]

    def arguments(values: Sequence[Tensor]) -> list[Any]:
        by_place = dict(zip(order, values, strict=True))
        return [by_place.get(i, value) for i, value in enumerate(fixed)]

    def function(*values: Tensor) -> Tensor:
        first, *rest = arguments(values)
        return func(first.clone() if in_place else first, *rest, **kwargs)

    sources = [each or Given(given[i].expand(shape)) for i, each in zip(order, inputs, strict=True)]
    sample = _try(function, sources)
    if not isinstance(sample, Tensor) or sample.is_complex():  # whose views can change values
        return NotImplemented
    mapped = Mapped(function, sources, shape[-1], sample.dtype)
    if not all(inputs):  # to wait would take a copy of that operand, which is as large
        return made_real(mapped, shape, name)
    tracked = [i for i in lazy if _is_tracked(args[i])]
    name, count = name.rstrip("_"), len(args) + len(kwargs)
    slopes = {order.index(i): _slope(name, i, count, arguments) for i in tracked}
    is_unseen = in_place and 0 not in tracked  # a gradient may still pass through an alias
    mapped.slopes = slopes if all(slopes.values()) and not is_unseen else None
    if not in_place:
        return _result(mapped, shape, args)
    args[0].store.expression, args[0].store.edited = mapped, True
    return args[0]


def _fits(tensor: Tensor, shape: torch.Size) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def _try(function: Callable[..., Any], inputs: Sequence[Expression]) -> Any:
    """Its result for no rows, which has the dtype. None leaves an error to the real tensors."""
    try:
        with plainly(), internals.disable_dispatch_modes():
            return function(
                *(torch.empty(0, e.width, dtype=e.dtype, device=e.device) for e in inputs)
            )
    except (RuntimeError, TypeError):
        return None


def _slope(name: str, place: int, count: int, arguments: Callable[..., list[Any]]) -> Any:
    """For the operations between a head and its loss: scales, soft caps, biases and adapters."""
    if name == "masked_fill" and place == 0:
        return lambda grad, result, values: grad.masked_fill(arguments(values)[1], 0)
    if count > 2:  # arguments, so there is an `alpha` or a rounding mode
        return None
    if name == "mul":
        return lambda grad, result, values: grad * arguments(values)[1 - place]
    if name == "div" and place == 0:
        return lambda grad, result, values: grad / arguments(values)[1]
    if name == "tanh":
        return lambda grad, result, values: aten.tanh_backward(grad, result)
    if name == "add" or (name == "sub" and place == 0):
        return unchanged
    return (lambda grad, result, values: -grad) if name in ("neg", "sub") else None


@_serves(aten.clone.default, subclasses.TO_COPY.default)
def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, form = args[0], kwargs.get("memory_format") or torch.preserve_format
    order = None
    if form is torch.preserve_format and not is_in_order(tensor) and all(tensor.stride()):
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    source = _rows(tensor, order)
    keeps_order = form is torch.preserve_format and (order or is_in_order(tensor))
    if (
        source is None
        or not (keeps_order or form is torch.contiguous_format)
        or kwargs.get("device") not in (None, tensor.device)
        or kwargs.get("layout") not in (None, torch.strided)
        or kwargs.get("pin_memory")
    ):
        return NotImplemented
    dtype = kwargs.get("dtype") or source.dtype
    if dtype.is_complex:
        return NotImplemented
    if dtype is not source.dtype:
        source = Cast(source, dtype)
        source.slopes = {0: unchanged} if _is_tracked(tensor) else {}
    return (
        Deferred.of(source, tensor.shape, order) if order else _result(source, tensor.shape, args)
    )


@_serves(subclasses.LOG_SOFTMAX.default, subclasses.SOFTMAX.default)
@_serves(subclasses.LOG_SOFTMAX_BACKWARD.default, subclasses.SOFTMAX_BACKWARD.default)
def _softmax(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    *tensors, dim, option = args
    inputs: list[Any] = list(map(_rows, tensors))
    if not all(inputs) or dim not in (-1, tensors[0].ndim - 1):
        return NotImplemented

    def function(*values: Tensor) -> Tensor:
        return func(*values, 1, option)

    if (sample := _try(function, inputs)) is None:
        return NotImplemented
    mapped = Mapped(function, inputs, inputs[0].width, sample.dtype)
    if func is subclasses.LOG_SOFTMAX.default and _is_tracked(tensors[0]):
        back = subclasses.LOG_SOFTMAX_BACKWARD
        mapped.slopes = {0: lambda grad, result, values: back(grad, result, 1, values[0].dtype)}
    return _result(mapped, tensors[0].shape, args)


def _indexed(shape: Sequence[int], indices: Sequence[Any]) -> Tensor | None:
    """The rows that the indices pick. On a device this waits for them, as any mask does."""
    if not all(index is None or internals.has_own_memory(index) for index in indices):
        return None
    on_host = [index if index is None else index.cpu() for index in indices]
    try:
        rows = aten.index(torch.from_numpy(_numbers(shape)), on_host)
    except (IndexError, RuntimeError):  # they reach into the columns, or are wrong
        return None
    return rows if rows.numel() else None


@_serves(aten.index.Tensor)
def _index(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source = _rows(args[0])
    if source is None or (rows := _indexed(args[0].shape, args[1])) is None:
        return NotImplemented
    return _result(selected(source, rows.numpy().ravel()), (*rows.shape, source.width), args)


# The rest serve backward, where a selection of rows becomes a sum of parts.


def _placed(shape: Sequence[int], parts: Sequence[tuple[Expression, np.ndarray]]) -> Any:
    ordered = []
    for part, places in parts:
        order = np.argsort(places := places.ravel(), kind="stable")
        if not np.diff(places[order]).all():  # a row that was selected twice
            return NotImplemented
        ordered.append((selected(part, order), places[order]))
    return Deferred.of(Placed(math.prod(shape[:-1]), parts[0][0], ordered), shape)


@_serves(aten.slice_backward.default, aten.select_backward.default)
def _unselect(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grad, shape, dim, *how = args
    if (source := _rows(grad)) is None:
        return NotImplemented
    dim, is_slice = dim % len(shape), func is aten.slice_backward.default
    if dim < len(shape) - 1:
        index = (*[slice(None)] * dim, slice(*how) if is_slice else how[0], ...)
        return _placed(shape, [(source, _numbers(shape)[index])])
    if not is_slice:
        return NotImplemented

    def pad(values: Tensor) -> Tensor:
        return func(values, [len(values), shape[-1]], 1, *how)

    return Deferred.of(Mapped(pad, [source], shape[-1], source.dtype), shape)


@_serves(aten.new_zeros.default)
def _zeros(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source, shape = _rows(args[0]), args[1]
    if source is None or not internals.in_backward() or list(shape[-1:]) != [source.width]:
        return NotImplemented
    alike = kwargs.get("dtype") in (None, source.dtype) and kwargs.get("device") in (
        None,
        source.device,
    )
    if not alike or 0 in shape:
        return NotImplemented
    return Deferred.of(Placed(math.prod(shape[:-1]), source, []), shape)


@_serves(aten.index_put.default)
def _unindex(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    zeros, source = _rows(args[0]), _rows(args[2])
    if not isinstance(zeros, Placed) or zeros.parts or source is None:
        return NotImplemented
    rows = _indexed(args[0].shape, args[1])
    if rows is None or args[2].shape != (*rows.shape, zeros.width) or source.dtype != zeros.dtype:
        return NotImplemented
    return _placed(args[0].shape, [(source, rows.numpy())])


@_serves(aten.cat.default, aten.stack.default)
def _join(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only for autograd's own nodes, whose shapes are right, and whose unused parts are zeros."""
    node = internals.running_node()
    if node is None or not node.name().startswith(("Unbind", "Split")) or torch.is_grad_enabled():
        return NotImplemented
    tensors, dim = args[0], args[1] if len(args) > 1 else 0
    if func is aten.stack.default:
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    shape = list(tensors[0].shape)
    if (dim := dim % len(shape)) == len(shape) - 1:
        return NotImplemented
    ends = np.cumsum([tensor.shape[dim] for tensor in tensors])
    shape[dim] = int(ends[-1])
    places = np.split(_numbers(shape), ends[:-1], dim)
    parts = [
        (_rows(tensor) or Given(real(tensor, "cat")), rows)
        for tensor, rows in zip(tensors, places, strict=True)
        if rows.size
    ]
    return _placed(shape, parts)


@_serves(aten.add.Tensor)
def _add(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A loop over sequences sends back one part for each, and a chain of sums would be slow."""
    first, second = map(_rows, args)
    if isinstance(first, Placed) and isinstance(second, Placed) and not kwargs:  # noqa: SIM102
        if args[0].shape == args[1].shape and first.dtype is second.dtype:
            total = Placed(first.count, first, [*first.parts, *second.parts])
            return Deferred.of(total, args[0].shape)
    return _pointwise(func, args, kwargs)


@_serves(aten.sum.default, aten.sum.dim_IntList)
def _sum(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The gradient of an operand that was broadcast, such as a bias or a temperature."""
    tensor, source = args[0], _rows(args[0])
    if source is None or kwargs or not source.dtype.is_floating_point:
        return NotImplemented
    everything = range(tensor.ndim)
    dims = args[1] if len(args) > 1 and args[1] else everything
    if len({dim % tensor.ndim for dim in dims if -tensor.ndim <= dim < tensor.ndim}) < len(dims):
        return NotImplemented
    dims = [dim % tensor.ndim for dim in dims]
    kept = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    by_row, wide = tensor.ndim - 1 in dims, torch.promote_types(source.dtype, torch.float32)
    if not by_row and math.prod(kept[:-1]) > 1:
        return NotImplemented
    with plainly():
        pieces = (tile.value(source, rows) for tile in tiles(source) for rows in tile.pieces())
        if by_row:
            total = torch.cat([piece.sum(1, dtype=wide) for piece in pieces])
            total = total.view(*tensor.shape[:-1], 1).sum(dims)
        else:
            total = sum(piece.sum(0, dtype=wide) for piece in pieces)  # type: ignore[assignment]
    keepdim = len(args) > 2 and args[2]
    shape = [size for dim, size in enumerate(kept) if keepdim or dim not in dims]
    return total.view(shape).to(source.dtype, copy=True)
