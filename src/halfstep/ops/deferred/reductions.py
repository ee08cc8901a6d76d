"""Reduce each row of deferred or real logits by torch's own function, a piece at a time.

Nothing of the size of the logits is saved. Backward runs the function again on each piece, and for
deferred logits not even then: it returns a deferred gradient.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals import subclasses
from halfstep.ops.deferred import recording  # noqa: F401 (it fills the table of operations)
from halfstep.ops.deferred.expressions import (
    Cast,
    Expression,
    Given,
    Mapped,
    evaluate,
    plainly,
    products_of,
    put,
    tiles,
    working_bytes,
)
from halfstep.ops.deferred.head import Ahead, Ticket
from halfstep.ops.deferred.tensor import FUNCTIONS, Deferred, expression_of, real, rows_of
from halfstep.tensors import HALF

_NARROW = 256  # columns; a deferred gradient copies such operands, which the user may edit later


def _with_slope(
    function: Callable[..., Any], place: int, values: Sequence[Tensor], slope: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The function's first result, and the gradient of one argument. No `slope` means ones."""
    leaf = values[place].detach().requires_grad_()
    # The hooks keep this small graph from those of a region or a checkpoint.
    with torch.enable_grad(), internals.hooking_saved_tensors(Tensor.detach, _same):
        result = _results(function(*values[:place], leaf, *values[place + 1 :]))[0]
    slope = torch.ones_like(result) if slope is None else slope.reshape(result.shape)
    return result.detach(), torch.autograd.grad(result, leaf, slope)[0]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _results(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class _Job(NamedTuple):
    """The arguments of `by_rows`, and whether the heads' gradients may be made in forward."""

    function: Callable[..., Any]
    summed: bool
    fused: Callable[..., tuple[Tensor, Tensor]] | None
    early: bool


class _Reduce(torch.autograd.Function):
    """Applies a function of matrices to tensors that share all dimensions but the last."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        with plainly():
            roots = [rows_of(tensor, "a loss") for tensor in tensors]
            ahead = Ahead.plan(tensors[0].grad_fn, *roots) if job.early else None
            outputs = _by_pieces(job, roots, tensors[0].shape[:-1], ahead)
            if job.summed:
                wide = torch.promote_types(outputs[0].dtype, torch.float32)
                outputs = [outputs[0].sum(dtype=wide)]
        for root, wanted in zip(roots, ctx.needs_input_grad[1:], strict=True):
            for product in root.products if wanted else ():
                product.head.is_reduced = True
        ctx.function, ctx.summed, ctx.token = job.function, job.summed, ahead and ahead.token
        ctx.dtype, ctx.count = outputs[0].dtype, len(tensors)
        ctx.forward_bytes = working_bytes(roots)
        # Budgets and the report count what a node saves. Hooks would move it, or make it again.
        ctx.save_for_backward(*tensors, *([] if internals.saved_tensor_hooks() else _held(roots)))
        ctx.mark_non_differentiable(*(t for t in outputs if not t.is_floating_point()))
        return tuple(outputs)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, slope: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors, wanted = ctx.saved_tensors[: ctx.count], ctx.needs_input_grad[1:]
        if slope is None:
            return (None,) * len(ctx.needs_input_grad)
        with internals.disable_function_modes(), internals.disable_autocast():
            usual = isinstance(slope, Deferred) or internals.has_own_memory(slope)
            if torch.is_grad_enabled() or not usual:  # second derivatives, or a batch
                return None, *_at_once(ctx, tensors, slope)
            leading = tensors[0].shape[:-1]
            slopes = slope.expand(leading) if ctx.summed else slope
            roots = [_lasting(each) for each in (*tensors, slopes.reshape(*leading, -1))]
            grads: list[Any] = [None] * len(tensors)
            for place in filter(wanted.__getitem__, range(len(tensors))):
                tensor, function = tensors[place], partial(_gradient, ctx.function, place)
                gradient = Mapped(function, roots, tensor.shape[-1], tensor.dtype)
                make = Deferred.of if roots[place].products else evaluate
                grads[place] = make(gradient, tensor.shape)
            if ctx.token is not None and isinstance(grads[0], Deferred):
                grads[0].ticket = Ticket(ctx.token, subclasses.backward_id(), slope)
        return None, *grads


def _held(roots: list[Expression]) -> list[Tensor]:
    """The heads' copies, and the gradients made ahead, which backward will scale in place."""
    held: list[Tensor | None] = []
    for product in products_of(roots):
        held += *product.copies(), *(product.head.ahead or (None, ()))[1]
    with plainly():
        return [each.data for each in held if each is not None]


def _gradient(function: Callable[..., Any], place: int, *values: Tensor) -> Tensor:
    return _with_slope(function, place, values[:-1], values[-1])[1]


def _lasting(tensor: Tensor) -> Expression:
    if type(tensor) is Tensor and tensor.shape[-1] <= _NARROW:
        return Given(tensor.clone(memory_format=torch.contiguous_format))
    return expression_of(tensor) or Given(real(tensor, "backward"), tensor)


def _by_pieces(
    job: _Job, roots: list[Expression], leading: torch.Size, ahead: Ahead | None
) -> list[Tensor]:
    outputs: list[Tensor] = []
    first = roots[0]
    widens = isinstance(first, Cast) and first.inputs[0].dtype in HALF
    if ahead is not None and job.fused is not None and widens:
        roots = [first.inputs[0], *roots[1:]]
    with_gradient = job.fused or (lambda *values: _with_slope(job.function, 0, values, None))
    for tile in tiles(*roots):
        for rows in tile.pieces():
            values = [tile.value(root, rows) for root in roots]
            if ahead is None:
                results = _results(job.function(*values))
            else:
                result, grad = with_gradient(*values)
                ahead.pull(tile, roots[0], rows, grad)
                results = (result,)
                del grad  # or it would lie beside the next piece's
            outputs = outputs or [t.new_empty((*leading, *t.shape[1:])) for t in results]
            for output, result in zip(outputs, results, strict=True):
                put(output.view(roots[0].count, *result.shape[1:]), rows, result)
        values.clear()  # they may be views of the tile
        if ahead is not None:
            ahead.add(tile)
    if ahead is not None:
        ahead.finish()
    return outputs


def _at_once(ctx: Any, tensors: Sequence[Tensor], slope: Tensor) -> list[Tensor | None]:
    """Torch's own backward, on whole tensors."""
    wanted, again = ctx.needs_input_grad[1:], torch.is_grad_enabled()
    with torch.enable_grad():
        matrices = [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
        result = _results(ctx.function(*matrices))[0]
        result = result.sum(dtype=ctx.dtype) if ctx.summed else result
    sources = [matrix for matrix, needed in zip(matrices, wanted, strict=True) if needed]
    found = iter(
        torch.autograd.grad(result, sources, slope.reshape(result.shape), create_graph=again)
    )
    return [
        next(found).reshape(t.shape) if needed else None
        for t, needed in zip(tensors, wanted, strict=True)
    ]


def by_rows(
    function: Callable[..., Any], *tensors: Tensor, summed: bool = False, fused: Any = None
) -> Any:
    """The results of `function` with the tensors' leading dimensions, or the first one's sum.

    Only the first result may have a gradient. A sum is in at least fp32. `fused` is a faster way
    to an fp32 function's result and to the gradient of its sum, which also reads 16 bits.
    """
    tracking = torch.is_grad_enabled()
    # A clone is free, and keeps these values whatever happens to the original.
    tensors = tuple(
        t.clone() if tracking and t.requires_grad and expression_of(t) else t for t in tensors
    )
    early = (
        summed and tracking and tensors[0].requires_grad and expression_of(tensors[0]) is not None
    )
    # A checkpoint is there to keep nothing, and would make the gradients twice.
    early = early and not (internals.in_backward() or any(internals.checkpoint_replays()))
    results = _Reduce.apply(_Job(function, summed, fused, early), *tensors)
    return results[0] if len(results) == 1 else results


def serves(*functions: Any) -> Callable[[Any], Any]:
    """Make a rule serve the calls that fit its signature, after its first parameter."""

    def register(rule: Any) -> Any:
        signature = inspect.signature(rule)

        def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            try:
                given = signature.bind(func, *args, **kwargs).arguments
            except TypeError:
                return NotImplemented
            tensors = [value for value in given.values() if isinstance(value, Tensor)]
            for tensor in tensors:
                usual = isinstance(tensor, Deferred) or internals.has_own_memory(tensor)
                # Torch's autocast would choose a dtype, and the tiles run without it.
                is_cast = tensor.dtype in HALF and torch.is_autocast_enabled(tensor.device.type)
                if not usual or is_cast or tensor.device != tensors[0].device:
                    return NotImplemented
            return rule(func, *args, **kwargs)

        FUNCTIONS.update(dict.fromkeys(functions, call))
        return rule

    return register


def _spellings(names: str) -> list[Any]:
    return [getattr(space, name) for name in names.split() for space in (torch, Tensor)]


def _is_last(input: Tensor, dim: Any) -> bool:
    """Whether `dim` names the columns of a tensor that is still deferred."""
    dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
    return type(dim) is int and dim in (-1, input.ndim - 1) and expression_of(input) is not None


def _named(func: Any, results: Any) -> Any:
    if isinstance(results, Tensor):
        return results
    return getattr(torch.return_types, func.__name__)(results)


@serves(*_spellings("logsumexp amax amin max min argmax argmin any all"))
def _along(func: Any, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if _is_last(input, dim):
        last = 1 if type(dim) is int else [1]
        return _named(func, by_rows(lambda rows: func(rows, last, keepdim), input))
    # Of all elements. Ties would share a gradient in another way.
    repeats = func.__name__ in ("amax", "amin", "max", "min", "any", "all")
    tracked = input.requires_grad and torch.is_grad_enabled()
    if dim is not None or keepdim or not repeats or tracked or not _is_last(input, -1):
        return NotImplemented
    return func(by_rows(lambda rows: _results(func(rows, 1))[0], input))


@serves(*_spellings("sum mean"))
def _total(
    func: Any, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if _is_last(input, dim):
        return by_rows(lambda rows: func(rows, 1, keepdim, dtype=dtype), input)
    if dim is not None or keepdim or dtype is not None or not _is_last(input, -1):
        return NotImplemented
    if not input.is_floating_point():
        return by_rows(lambda rows: func(rows, 1), input).sum()
    wide = torch.promote_types(input.dtype, torch.float32)
    total = by_rows(lambda rows: rows.sum(1, dtype=wide), input).sum()
    return (total if func.__name__ == "sum" else total / input.numel()).to(input.dtype)


@serves(*_spellings("topk"))
def _top(
    func: Any, input: Tensor, k: int, dim: Any = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if type(dim) is not int or not _is_last(input, dim) or not k:
        return NotImplemented
    return _named(func, by_rows(lambda rows: func(rows, k, 1, largest, sorted), input))


@serves(*_spellings("gather"))
def _gather(func: Any, input: Tensor, dim: Any, index: Tensor) -> Any:
    fits = isinstance(index, Tensor) and index.ndim == input.ndim and index.numel()
    if not fits or type(dim) is not int or not _is_last(input, dim):
        return NotImplemented
    leading = index.shape[:-1]
    if any(size > limit for size, limit in zip(leading, input.shape, strict=False)):
        return NotImplemented
    if leading != input.shape[:-1]:
        input = input[tuple(map(slice, leading))]
    return by_rows(lambda rows, columns: rows.gather(1, columns), input, index)


@serves(*_spellings("take_along_dim"))
def _take_along(func: Any, input: Tensor, indices: Tensor, dim: Any = None) -> Any:
    fits = isinstance(indices, Tensor) and indices.ndim == input.ndim and indices.numel()
    if not (fits and indices.shape[:-1] == input.shape[:-1] and _is_last(input, dim)):
        return NotImplemented
    return by_rows(lambda rows, columns: func(rows, columns, 1), input, indices)


@serves(Tensor.__getitem__)
def _pick(func: Any, input: Tensor, index: Any) -> Any:
    """One column of each row, as in `log_probs[torch.arange(n), target]`."""
    if type(index) is not tuple or not 1 < len(index) == input.ndim or not _is_last(input, -1):
        return NotImplemented
    if not all(type(each) is Tensor and each.dtype is torch.long for each in index):
        return NotImplemented
    try:
        *places, columns = torch.broadcast_tensors(*index)
    except RuntimeError:
        return NotImplemented
    if not columns.numel() or not columns.ndim:
        return NotImplemented

    def pick(rows: Tensor, columns: Tensor) -> Tensor:
        return rows[torch.arange(len(rows), device=rows.device), columns[:, 0]]

    return by_rows(pick, input[tuple(places)], columns.to(input.device)[..., None])
