"""Keep torch's CPU convolutions away from the shapes that oneDNN gets wrong, in fp32 too.

- If it pads an image that is hardly larger than the filter, or narrower than the stride, gradients
  can hold uninitialised memory, or it crashes. Such an image is padded beforehand.
- If it strides along the width to a single column of windows, with channels last, results can be
  wrong. Such a convolution runs in fp64, for which torch has a kernel of its own.

The image of a transposed convolution is its output, and its windows are its input.
"""

from functools import partial
from numbers import Integral
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.convolution import Sizes
from halfstep.precision.cast_rules import Func, Kwargs


def each_dimension(option: Any, dimensions: int) -> Sizes:
    """A number for each dimension, or else nothing."""
    numbers = tuple(option) if isinstance(option, (list, tuple)) else (option,)
    numbers *= dimensions if len(numbers) == 1 else 1
    fits = len(numbers) == dimensions and all(isinstance(each, Integral) for each in numbers)
    return tuple(int(each) for each in numbers) if fits else ()


def stand_in(func: Func, named: Kwargs, transposed: bool) -> Func | None:
    """What to call with these keywords in place of `func`, if their shapes are at risk.

    Torch gets all that is wrong as it is, and so gives its own errors.
    """
    input, weight, padding = named.get("input"), named.get("weight"), named.get("padding", 0)
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)) or input.is_nested:
        return None
    count, word = weight.ndim - 2, padding if isinstance(padding, str) else None
    stride = each_dimension(named.get("stride", 1), count)
    dilation = each_dimension(named.get("dilation", 1), count)
    extra = each_dimension(named.get("output_padding", 0), count)
    padding = each_dimension(0 if word in ("same", "valid") else padding, count)
    if not (stride and dilation and padding and extra) or input.ndim <= count or min(padding) < 0:
        return None
    if word == "same" and (transposed or max(stride) > 1):
        return None
    margins: list[int] = []  # as `F.pad` takes them
    is_small = False
    for i in range(count - 1, -1, -1):
        side, reach = input.shape[i - count], dilation[i] * (weight.shape[2 + i] - 1) + 1
        margin = [(reach - 1) // 2, reach // 2] if word == "same" else [padding[i]] * 2
        if transposed:
            side = (side - 1) * stride[i] + reach - sum(margin) + extra[i]
        if side <= 0:
            return None
        if 0 < i == count - 1 and stride[i] > 1 and side + sum(margin) < reach + stride[i]:
            return partial(_in_fp64, func)
        is_small = is_small or side < reach + margin[1] or side < stride[i]
        margins += margin
    return partial(_padded_apart, func, margins, transposed) if is_small and any(margins) else None


def _padded_apart(func: Func, margins: list[int], transposed: bool, /, **named: Any) -> Tensor:
    named["padding"] = [0] * (len(margins) // 2)
    if transposed:
        return F.pad(func(**named), [-each for each in margins])
    return func(**{**named, "input": F.pad(named["input"], margins)})


def _in_fp64(func: Func, /, **named: Any) -> Tensor:
    wide = {
        name: each.double() if isinstance(each, Tensor) and each.is_floating_point() else each
        for name, each in named.items()
    }
    return func(**wide).to(named["input"].dtype)
