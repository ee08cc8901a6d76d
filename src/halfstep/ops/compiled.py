"""The wide product and attention, as the operators of compiled graphs.

Importing this tells torch of them, so it waits until a policy is made.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from halfstep import internals
from halfstep.kernels import Kernels
from halfstep.kernels.attention import blank_gradients, blank_results
from halfstep.ops import attention as eager_attention
from halfstep.ops import linear as eager_linear
from halfstep.ops.compiling import define, is_traced


def _kernel(name: str) -> Any:
    return Kernels().operation(name)


def _linear_blank(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty((*input.shape[:-1], weight.shape[0]))


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.numel() and weight.numel():
        return _kernel("linear").forward(input, weight, bias)
    return F.linear(input, weight, bias)  # a size that depends on data may be zero


def _multiply_back(*args: Any) -> list[Tensor]:
    if all(each is None or each.numel() for each in args[:3]):
        return _kernel("linear").backward(*args)
    grads = [grad.zero_() for grad in _linear_grad_blanks(*args)]
    if args[4]:
        grads[-1] += args[0].float().sum_to_size(grads[-1].shape)
    return grads


def _linear_grad_blanks(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, by_column: bool, biased: bool
) -> list[Tensor]:
    *batch, columns = d_out.shape
    grads = [] if weight is None else [d_out.new_empty((*batch, weight.shape[1]))]
    if input is not None:
        depth = input.shape[-1]
        strides = (1, columns) if by_column else (depth, 1)
        grads.append(d_out.new_empty_strided((columns, depth), strides))
    return [*grads, d_out.new_empty(columns)] if biased else grads


_linear_backward = define(
    "linear_backward",
    "(Tensor d_out, Tensor? input, Tensor? weight, bool by_column, bool biased) -> Tensor[]",
    _multiply_back,
    _linear_grad_blanks,
)


def _save_for_linear(ctx: Any, inputs: Any, output: Tensor) -> None:
    input, weight, _ = inputs
    ctx.save_for_backward(
        input if weight.requires_grad else None, weight if input.requires_grad else None
    )
    by_output = weight.stride(0)
    ctx.by_column = type(by_output) is int and by_output == 1  # no symbol is 1


@internals.never_compiled
def _linear_gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    tensors, wanted = (d_out, *ctx.saved_tensors), ctx.needs_input_grad
    if is_traced(d_out):
        grads = list(_linear_backward(*tensors, ctx.by_column, wanted[2]))
    else:
        with internals.disable_autocast(), internals.disable_function_modes():
            grads = eager_linear.gradients(tensors, _kernel("linear"), ctx.by_column, wanted[2])
    return tuple(grads.pop(0) if each else None for each in wanted)


linear = define(
    "linear",
    "(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    _multiply,
    _linear_blank,
    (_save_for_linear, _linear_gradients),
)


def _scale(query: Tensor, given: float | None) -> float:
    """Worked out at run time, since the width may be a symbol."""
    return query.shape[-1] ** -0.5 if given is None else given


def _attend(*args: Any) -> tuple[Tensor, ...]:
    if not (args[0].numel() and args[1].numel()):
        return tuple(blank.zero_() for blank in blank_results(*args))
    return _kernel("attention").forward(*args[:-1], _scale(args[0], args[-1]))


def _attend_back(*args: Any) -> list[Tensor]:
    if not (args[1].numel() and args[2].numel()):
        return [blank.zero_() for blank in blank_gradients(*args)]
    grads = _kernel("attention").backward(*args[:-1], _scale(args[1], args[-1]))
    return [grad.transpose(1, 2).contiguous().transpose(1, 2) for grad in grads]


_attention_backward = define(
    "attention_backward",
    "(Tensor d_out, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor stats,"
    " bool causal, float? scale) -> Tensor[]",
    _attend_back,
    blank_gradients,
)


def _save_for_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.causal, ctx.scale = inputs[4:]
    ctx.shapes = [each.shape for each in inputs[:3]]


@internals.never_compiled
def _attention_gradients(ctx: Any, d_out: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    if is_traced(d_out):
        grads = _attention_backward(d_out, *ctx.saved_tensors, ctx.causal, ctx.scale)
    else:
        ctx.kernel, ctx.options = _kernel("attention"), (ctx.causal, _scale(d_out, ctx.scale))
        grads = eager_attention.gradients(ctx, d_out)
    return *grads, None, None, None


_attention = define(
    "attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale)"
    " -> (Tensor, Tensor)",
    _attend,
    blank_results,
    (_save_for_attention, _attention_gradients),
)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool,
    scale: float | None,
) -> Tensor:  # fmt: skip
    """As `ops.attention.attention`."""
    return _attention(query, key, value, eager_attention.to_save(mask), causal, scale)[0]
