"""`scaled_dot_product_attention` on our CPU kernel, as one operation to autograd and the tape."""

from typing import Any

import torch
from torch import Tensor

from halfstep import _torch
from halfstep.kernels import attention as definition
from halfstep.ops import operators


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, *args: Any) -> Tensor:
        out, stats = operators.call("attention", kernel.forward, *args)
        ctx.save_for_backward(*args[:4], out, stats)
        ctx.kernel, ctx.options = kernel, args[4:]
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        with _torch.disable_function_modes(), _torch.disable_autocast():
            if torch.is_grad_enabled() or not _torch.has_own_memory(d_out):
                return None, *_by_autograd(d_out, saved[:4], ctx.options), None, None, None
            grads = ctx.kernel.backward(d_out, *saved, *ctx.options)
        return None, *grads, None, None, None


_apply = _torch.untransformed_apply(_Attention)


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


def attention(
    kernel: Any,
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:  # fmt: skip
    """`kernel` is the module of `Kernels.operation`."""
    if mask is not None and mask.dtype is torch.bool and torch.is_grad_enabled():
        mask = mask.clone()  # torch saves a copy too, so callers feel free to reuse theirs
    return _apply(kernel, query, key, value, mask, causal, scale)
