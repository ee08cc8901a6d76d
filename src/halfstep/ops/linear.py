"""A linear layer whose backward can add the weight's gradient straight into its sum.

In wide arithmetic our CPU kernel computes it. In native arithmetic torch's own products do, but for
the one that goes into a sum, which `sums.Adder` chooses.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep import internals
from halfstep.kernels import linear as definition
from halfstep.ops import operators, sums, wide


def save_operands(ctx: Any, input: Tensor | None, weight: Tensor | None) -> None:
    """Torch's layer saves a view of its weight, which outlasts an assignment to `weight.data`.

    Quantisation-aware layers rely on that. Saved-tensor hooks hold such a view by themselves.
    """
    is_exposed = type(weight) is nn.Parameter and internals.saved_tensor_hooks() is None
    ctx.save_for_backward(input, weight, weight[...] if is_exposed else None)  # type: ignore[index]


def saved_operands(ctx: Any) -> tuple[Any, Any]:
    """The input, and the weight as forward saw it."""
    input, weight, view = ctx.saved_tensors
    if view is None:
        return input, weight
    with internals.disable_function_modes():
        if internals.storage_id(view) == internals.storage_id(weight):
            return input, weight
        old = view.detach()
        if torch.is_grad_enabled():  # a second derivative needs the way back to the parameter
            old = old + (weight - weight.detach()).to(old.dtype)
        return input, old


class _Linear(torch.autograd.Function):
    """Saves only the operands that a wanted gradient needs."""

    @staticmethod
    @internals.never_compiled
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[Any, ...]
    ) -> Tensor:
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        save_operands(ctx, input if for_weight else None, weight if for_input else None)
        by_output, by_feature = weight.stride()
        kernel, ctx.adder, ctx.source = how
        ctx.kept = kernel, by_output < by_feature, for_bias
        if kernel is None:
            ctx.scratch_bytes = ctx.adder.scratch(weight)
            # Autograd forbids edits to a view that a function returns.
            return F.linear(input, weight, bias).detach()
        return operators.call("linear", kernel.forward, input, weight, bias)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, weight = saved_operands(ctx)
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        into = None
        with internals.disable_autocast(), internals.disable_function_modes():
            if for_weight and ctx.source is not None and internals.has_own_memory(d_out):
                into = sums.find(ctx, 1, ctx.source)
                if (total := into.in_24_bits() or into.in_fp32()) is not None:
                    sums.add_product(total, d_out, input, ctx.adder)
                    input = None
            grads = gradients((d_out, input, weight), *ctx.kept)
            d_input = grads.pop(0) if for_input else None
            d_weight = None if input is None else grads.pop(0)
            if into is not None and d_weight is not None:
                d_weight = into.hand_over(d_weight)
        return d_input, d_weight, grads.pop() if for_bias else None, None


def gradients(tensors: tuple[Any, ...], kernel: Any, by_column: bool, biased: bool) -> list[Tensor]:
    """As `kernels.linear.backward`, of its three tensors, whatever kind those are."""
    d_out, input, weight = tensors
    if kernel is None:
        grads = definition.backward(d_out, input, weight, by_column, False, F.linear)
        return [*grads, d_out.reshape(-1, d_out.shape[-1]).sum(0)] if biased else grads
    if input is None and weight is None and not biased:
        return []
    if not torch.is_grad_enabled() and internals.are_plain_on_cpu(tensors, (d_out.dtype,)):
        return operators.call("linear_backward", kernel.backward, *tensors, by_column, biased)
    # For second derivatives and batched gradients.
    return definition.backward(
        d_out,
        input,
        weight,
        by_column,
        biased,
        lambda *two: wide.call(F.linear, two, {}, d_out.dtype),
    )


# Of the input, the weight, the bias or None, and a triple: the module of `Kernels.operation`, or
# None for native arithmetic, a `sums.Adder`, and the weight's `sums.source_of`.
linear: Callable[..., Tensor] = internals.untransformed_apply(_Linear)
