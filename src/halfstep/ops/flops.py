"""What `FlopCounterMode` counts for our operators.

Import this once they have all their overloads. Torch finds a formula by the operator's hash, and
each new overload changes that.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from halfstep.kernels import convolution


@register_flop_formula(torch.ops.halfstep.linear)
def _linear_flops(input: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(input) * weight[0]


@register_flop_formula(torch.ops.halfstep.linear_backward)
def _linear_backward_flops(d_out: torch.Size, input: Any, weight: Any, *_: Any, **__: Any) -> int:
    return sum(2 * math.prod(d_out) * each[-1] for each in (input, weight) if each is not None)


@register_flop_formula(torch.ops.halfstep.recurrent)
def _recurrent_flops(input: torch.Size, state: Any, weights: Any, *_: Any, **__: Any) -> int:
    return 2 * input[0] * sum(math.prod(each) for each in weights if len(each) == 2)


@register_flop_formula(torch.ops.halfstep.recurrent_backward)
def _recurrent_backward_flops(*args: Any, **_: Any) -> int:
    (rows, _features), weights, for_input, for_weights = *args[2:4], *args[8:10]
    sizes = [math.prod(each) for each in weights if len(each) == 2]
    return 2 * rows * (for_input * sum(sizes[::2]) + sum(sizes[1::2]) + for_weights * sum(sizes))


@register_flop_formula(torch.ops.halfstep.linear_add)
def _linear_add_flops(
    total: Any, low: Any, d_out: torch.Size, input: torch.Size, *_: Any, **__: Any
) -> int:
    return 2 * math.prod(d_out) * input[-1]


@register_flop_formula(torch.ops.halfstep.convolution)
def _convolution_flops(input: Any, weight: Any, bias: Any, *form: Any, out_shape: Any) -> int:
    return _flops_of_windows(input, weight, out_shape, form)


def _flops_of_windows(input: Any, weight: Any, out: Any, form: Any) -> int:
    by_pixel = input if convolution.Form(*form).transposed else out
    return 2 * math.prod(by_pixel) * math.prod(weight[1:])


@register_flop_formula(torch.ops.halfstep.convolution_backward)
def _convolution_backward_flops(d_out: Any, input: Any, weight: Any, *rest: Any, **__: Any) -> int:
    _, input_shape, weight_shape, _, *form = rest
    each = _flops_of_windows(input_shape, weight_shape, d_out, form)
    return each * ((input is not None) + (weight is not None))
