"""`scaled_dot_product_attention` on our CPU kernel, as one operation to autograd and the tape."""

from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.kernels import attention as definition
from halfstep.ops import operators


class _Attention(torch.autograd.Function):
    """Saves the operands and each row's softmax statistics, but no scores."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, kernel: Any, *args: Any) -> Tensor:
        out, stats = operators.call("attention", kernel.forward, *args)
        ctx.save_for_backward(*args[:4], stats)
        ctx.kernel, ctx.options, ctx.shapes = kernel, args[4:], [each.shape for each in args[:3]]
        return out

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *gradients(ctx, d_out), None, None, None


def gradients(ctx: Any, d_out: Tensor) -> Any:
    """Of the query, the key and the value, from what `_Attention.forward` leaves in `ctx`."""
    *operands, mask, stats = ctx.saved_tensors
    with internals.disable_function_modes(), internals.disable_autocast():
        # Hooks, or an assignment to `.data`, may have made something else of what was saved.
        as_saved = (
            internals.are_plain_on_cpu([d_out, *operands], [d_out.dtype])
            and internals.are_plain_on_cpu([stats], [torch.float32])
            and [each.shape for each in operands] == ctx.shapes
        )
        if as_saved and not torch.is_grad_enabled():
            given = d_out, *operands, mask, stats, *ctx.options
            return operators.call("attention_backward", ctx.kernel.backward, *given)
        return _by_autograd(d_out, [*operands, mask], ctx.options)


_apply = internals.untransformed_apply(_Attention)


def _by_autograd(d_out: Tensor, inputs: Any, options: Any) -> list[Tensor | None]:
    """For second derivatives and batched gradients, at the cost of all the scores in memory."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, in case one tensor was passed more than once.
        query, key, value = (tensor.view_as(tensor) for tensor in inputs[:3])
        out, _ = definition.forward(query, key, value, inputs[3], *options)
    wanted = [tensor for tensor in (query, key, value) if tensor.requires_grad]
    grads = iter(torch.autograd.grad(out, wanted, d_out, create_graph=again))
    return [next(grads) if tensor.requires_grad else None for tensor in (query, key, value)]


@internals.never_compiled
def attention(
    kernel: Any,
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:  # fmt: skip
    """`kernel` is the module of `Kernels.operation`."""
    return _apply(kernel, query, key, value, to_save(mask), causal, scale)


def to_save(mask: Tensor | None) -> Tensor | None:
    """Torch saves a copy of a boolean mask, so callers feel free to reuse theirs."""
    if mask is not None and mask.dtype is torch.bool and torch.is_grad_enabled():
        return mask.clone()
    return mask
