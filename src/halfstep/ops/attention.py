"""`scaled_dot_product_attention` on our CPU kernel, as one operation to autograd and the tape.

Importing this registers the operator, so that waits until it is needed.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep import _torch
from halfstep.kernels import Kernels
from halfstep.kernels import attention as definition


def _attend(*args: Any) -> tuple[Tensor, Tensor]:
    return Kernels().attention().forward(*args)


def _attend_fake(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = definition.laid_out_like(query, query.dtype)
    return out, query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


_library = torch.library.Library("halfstep", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale)"
    " -> (Tensor, Tensor)"
)
_library.impl("attention", _attend, "CPU")
_library.impl("attention", _attend_fake, "Meta")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        out, stats = torch.ops.halfstep.attention(*args)
        ctx.save_for_backward(*args[:4], out, stats)
        ctx.options = args[4:]
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        with _torch.disable_function_modes(), _torch.disable_autocast():
            if torch.is_grad_enabled() or not _torch.has_own_memory(d_out):
                return *_by_autograd(d_out, saved[:4], ctx.options), None, None, None
            grads = Kernels().attention().backward(d_out, *saved, *ctx.options)
        return *grads, None, None, None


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
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if mask is not None and mask.dtype is torch.bool and torch.is_grad_enabled():
        mask = mask.clone()  # torch saves a copy too, so callers feel free to reuse theirs
    return _Attention.apply(query, key, value, mask, causal, scale)
