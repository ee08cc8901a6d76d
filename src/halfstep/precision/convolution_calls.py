"""Read the options of a call to one of torch's convolutions, however they are spelled."""

from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from halfstep.kernels.convolution import Form, Sizes
from halfstep.precision.cast_rules import Kwargs


class Call(NamedTuple):
    """The input's shape has a batch dimension, even if the tensor has none."""

    input: Sizes
    weight: Sizes
    form: Form
    uneven: Sizes  # what "same" pads at the far end, beyond the form's padding


def call_of(named: Kwargs, transposed: bool) -> Call | None:
    """None if an option is wrong. Torch then gets the call as it is, and gives its own error."""
    input, weight, padding = named.get("input"), named.get("weight"), named.get("padding", 0)
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)) or input.is_nested:
        return None
    count = weight.ndim - 2
    stride = _each_dimension(named.get("stride", 1), count)
    dilation = _each_dimension(named.get("dilation", 1), count)
    if not (stride and dilation) or min(stride + dilation) < 1 or input.ndim - count not in (1, 2):
        return None
    uneven = (0,) * count
    if isinstance(padding, str):
        if transposed or (padding != "valid" and (padding != "same" or max(stride) > 1)):
            return None
        spans = (step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True))
        halves = [divmod(span if padding == "same" else 0, 2) for span in spans]
        padding, uneven = zip(*halves, strict=True)
    padding = _each_dimension(padding, count)
    extra = _each_dimension(named.get("output_padding", 0), count)
    if not (padding and extra) or min(padding + extra) < 0:
        return None
    form = Form(stride, padding, dilation, transposed, extra)
    return Call((1, *input.shape)[-weight.ndim :], weight.shape, form, uneven)


def _each_dimension(option: Any, dimensions: int) -> Sizes:
    """A number for each dimension, or else nothing."""
    numbers = tuple(option) if isinstance(option, (list, tuple)) else (option,)
    numbers *= dimensions if len(numbers) == 1 else 1
    # `int` comes first, since the test for `Integral` is many times slower.
    fits = len(numbers) == dimensions and all(isinstance(n, (int, Integral)) for n in numbers)
    return tuple(map(int, numbers)) if fits else ()
