"""A linear layer in wide arithmetic on our CPU kernel, which also makes both its gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals
from halfstep.kernels import linear as definition
from halfstep.ops import operators, wide


class _Linear(torch.autograd.Function):
    """Saves only the operands that a wanted gradient needs."""

    @staticmethod
    @internals.never_compiled
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, kernel: Any
    ) -> Tensor:
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if for_weight else None, weight if for_input else None)
        by_output, by_feature = weight.stride()
        ctx.kept = kernel, by_output < by_feature, for_bias
        return operators.call("linear", kernel.forward, input, weight, bias)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads = _gradients((d_out, *ctx.saved_tensors), *ctx.kept)
        return tuple([grads.pop(0) if wanted else None for wanted in ctx.needs_input_grad])


def _gradients(
    tensors: tuple[Any, ...], kernel: Any, by_column: bool, biased: bool
) -> list[Tensor]:
    with internals.disable_autocast():
        with internals.disable_function_modes():
            dtype = tensors[0].dtype
            if not torch.is_grad_enabled() and internals.are_plain_on_cpu(tensors, (dtype,)):
                return operators.call(
                    "linear_backward", kernel.backward, *tensors, by_column, biased
                )
        # For second derivatives and batched gradients.
        d_out, input, weight = tensors
        return definition.backward(
            d_out,
            input,
            weight,
            by_column,
            biased,
            lambda *two: wide.call(F.linear, two, {}, dtype),
        )


# Of the input, the weight, the bias or None, and the module of `Kernels.operation`.
linear: Callable[..., Tensor] = internals.untransformed_apply(_Linear)
