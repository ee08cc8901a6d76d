"""A convolution on our CPU kernel, as one operation to autograd and the tape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.kernels import convolution as definition
from halfstep.ops import operators, wide


class _Convolution(torch.autograd.Function):
    """Saves only the operands that a wanted gradient needs."""

    @staticmethod
    @internals.never_compiled
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[Any, ...]
    ) -> Tensor:
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        saved = input if for_weight else None
        ctx.save_for_backward(saved, weight if for_input else None)
        ctx.kernel, form, ctx.is_at_risk = how
        shapes = tuple(input.shape), tuple(weight.shape)
        ctx.rest = for_bias, *shapes, definition.layouts(input, weight), *form
        out = operators.call("convolution", ctx.kernel.forward, input, weight, bias, *form)
        ctx.scratch_bytes = definition.bytes_of_slices(weight.shape, saved, out, form)
        ctx.is_lean = True
        return out

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors = d_out, *ctx.saved_tensors
        with internals.disable_autocast(), internals.disable_function_modes():
            given = *tensors, *ctx.rest
            if not torch.is_grad_enabled() and internals.are_plain_on_cpu(tensors, (d_out.dtype,)):
                grads = operators.call("convolution_backward", ctx.kernel.backward, *given)
            else:  # for second derivatives and batched gradients
                if ctx.is_at_risk:
                    given = *(t if t is None else t.double() for t in tensors), *ctx.rest
                grads = wide.call(definition.gradients, given, {}, d_out.dtype)
        return tuple(grads.pop(0) if wanted else None for wanted in ctx.needs_input_grad)


# Of the input, the weight, the bias or None, and a triple: the module of `Kernels.operation`, the
# `Form`, and whether torch may get this shape wrong in any dtype but fp64.
convolution: Callable[..., Tensor] = internals.untransformed_apply(_Convolution)
