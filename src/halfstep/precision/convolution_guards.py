"""Keep torch's CPU convolutions away from the shapes that oneDNN gets wrong, in fp32 too.

- If it pads an image that is hardly larger than the filter, or narrower than the stride, gradients
  can hold uninitialised memory, or it crashes. Such an image is padded beforehand.
- If it strides along the width to a single column of windows, with channels last, results can be
  wrong. Such a convolution runs in fp64, for which torch has a kernel of its own.

The image of a transposed convolution is its output, and its windows are its input.
"""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from halfstep.precision.cast_rules import Func
from halfstep.precision.convolution_calls import Call


def stand_in(func: Func, call: Call) -> Func | None:
    """What to call, with keywords alone, in place of `func`, if the shapes are at risk."""
    form = call.form
    image = (form.output_shape(call.input, call.weight) if form.transposed else call.input)[2:]
    if min(image) <= 0:
        return None
    margins: list[int] = []  # as `F.pad` takes them
    is_small, last = False, len(image) - 1
    for i in range(last, -1, -1):
        side, stride, reach = image[i], form.stride[i], form.reach(i, call.weight)
        margin = form.padding[i], form.padding[i] + call.uneven[i]
        if 0 < i == last and stride > 1 and side + sum(margin) < reach + stride:
            return partial(_in_fp64, func)
        is_small = is_small or side < reach + margin[1] or side < stride
        margins += margin
    if is_small and any(margins):
        return partial(_padded_apart, func, margins, form.transposed)
    return None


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
