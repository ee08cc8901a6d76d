"""Reading, adding and reducing by index, with fp32 sums and without whole fp32 copies.

Reading and adding are each other's backward, so derivatives of any order sum in fp32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.ops import operators
from halfstep.ops.places import Places, add_in_fp32
from halfstep.tensors import HALF

# Of a target, an index and values: one of torch's reductions, in place.
Reduction = Callable[[Tensor, Tensor, Tensor], Tensor]


@contextmanager
def _as_written() -> Iterator[None]:
    with internals.disable_function_modes(), internals.disable_autocast():
        yield


def _is_ordinary(grad: Tensor) -> bool:
    """Not so for a batch of gradients, or one that has a tangent."""
    return internals.has_own_memory(grad) and not internals.needs_stock_operations()


class _Read(torch.autograd.Function):
    """Gives values that have been read from `source` their backward."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, source: Tensor, places: Places, read: list[Tensor]) -> Tensor:
        ctx.save_for_backward(places.at)
        ctx.places, ctx.shape = places[1:], source.shape
        return read[0].detach()  # autograd forbids edits to a view that a function returns

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        places = Places(*ctx.saved_tensors, *ctx.places)
        with _as_written():
            values = d_out.reshape(places.values_shape())
            if _is_ordinary(d_out):
                return add(d_out.new_zeros(ctx.shape), places, values), None, None
            total = d_out.new_zeros(places.shape, dtype=torch.float32)
            places.add(total, values.float())
            return total.to(d_out.dtype).view(ctx.shape), None, None


def with_backward(values: Tensor, source: Tensor, places: Places) -> Tensor:
    """`values` were read from `source` outside autograd. They may be in any shape."""
    return _Read.apply(source, places, [values])


class _Add(torch.autograd.Function):
    """Saves only the index, where torch's `index_add` saves the values too."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, target: Tensor, values: Tensor, places: Places) -> Tensor:
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(places.at)
        ctx.places, ctx.dtype = places[1:], values.dtype
        ctx.mark_dirty(target)
        # One operation, which the tape knows by its name not to replay. It would hold every piece.
        operators.call("index_add_", add_in_fp32, target, values, *places)
        return target

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not ctx.needs_input_grad[1]:
            return d_out, None, None
        places = Places(*ctx.saved_tensors, *ctx.places)
        with _as_written():
            source = d_out
            if d_out.numel() < torch.Size(places.values_shape()).numel():
                source = d_out.to(ctx.dtype)  # else autograd casts the values, which are fewer
            if not (source.dtype in HALF and source.requires_grad and _is_ordinary(source)):
                return d_out, places.read(source), None
            return d_out, with_backward(places.read(source.detach()), source, places), None


def add(target: Tensor, places: Places, values: Tensor) -> Tensor:
    """In place. Either tensor may have 16 bits or 32."""
    return _Add.apply(target, values, places)


class _Reduce(torch.autograd.Function):
    """Saves its operands as they are. Backward repeats each slice in fp32, under autograd."""

    @staticmethod
    @internals.never_compiled
    def forward(
        ctx: Any, start: Tensor, values: Tensor, places: Places, how: Reduction, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(start, values, places.at)
        ctx.places, ctx.how = places[1:], how
        return _reduce_in_place(start.to(dtype, copy=True), places, values, how)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        start, values, at = ctx.saved_tensors
        places, again = Places(at, *ctx.places), torch.is_grad_enabled()
        with _as_written():
            d_start = d_out.to(start.dtype, copy=True)
            d_values = d_out.new_empty(values.shape, dtype=values.dtype)
            for part, cut in places.slices(places.within(start)):
                with torch.enable_grad():
                    wide = [cut(each).float() for each in (places.within(start), values)]
                    wide = [w if again and w.requires_grad else _new_leaf(w) for w in wide]
                    result = ctx.how(wide[0].clone(), part.at, wide[1])
                slope = cut(places.within(d_out)).float()
                grads = torch.autograd.grad(result, wide, slope, create_graph=again)
                cut(places.within(d_start)).copy_(grads[0])
                cut(d_values).copy_(grads[1])
                del wide, result, slope, grads  # before the next slice is made
        return d_start, d_values, None, None, None


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _reduce_in_place(target: Tensor, places: Places, values: Tensor, how: Reduction) -> Tensor:
    view = places.within(target)
    for part, cut in places.slices(view):
        cut(view).copy_(how(cut(view).float(), part.at, cut(values).float()))
    return target


def reduce(
    target: Tensor, places: Places, values: Tensor, how: Reduction, in_place: bool
) -> Tensor:
    """A mean, a product or an extreme. Out of place, the result is in fp32."""
    if not in_place:
        return _Reduce.apply(target, values, places, how, torch.float32)
    if torch.is_grad_enabled() and (target.requires_grad or values.requires_grad):
        return target.copy_(_Reduce.apply(target.clone(), values, places, how, target.dtype))
    return _reduce_in_place(target, places, values, how)
