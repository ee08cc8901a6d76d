"""Keep torch's CPU convolutions away from the shapes that they get wrong.

In any dtype:

- oneDNN gives wrong gradients, or crashes, if it pads an image that is hardly larger than the
  filter or narrower than the stride; or if it pads by much, along the width with a stride, or
  along the height for a narrow depthwise filter. Such an image is padded beforehand.
- If it strides along the width to a single column of windows, with channels last, results can be
  wrong. With AVX2 it corrupts the heap if a 1x1 filter strides over a few channels that come last.
  Such convolutions run in fp64, for which torch has a kernel of its own.
- A dimension of size 1 may have any stride. With some, one of torch's tests says that channels come
  last and another does not, and it misreads a weight, or the input of a grouped convolution. Such
  an operand is made contiguous, which leaves the output's layout as it was.

In 16 bits, so that these run in wide arithmetic on any CPU:

- With channels last, and dilation other than along the width, the weight's gradient holds
  uninitialised memory if the image's channels do not fill oneDNN's last block. The layout is not
  asked, since the compiler chooses its own.
- With channels last and a wide depthwise filter, oneDNN may never return.
- With an output padding as large as the stride, torch leaves oneDNN, and sums in 16 bits.

The image of a transposed convolution is its output, and its windows are its input.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.convolution import has_channels_last
from halfstep.precision.cast_rules import Func, Kwargs
from halfstep.precision.convolution_calls import Call

_BLOCK, _BLOCK_OF_AVX2 = 16, 8  # channels
_NARROW, _WIDE = 3, 14  # a filter's taps along the width: at most, and at least
_MUCH_PADDING = 4  # the least that was seen to fail along the height; along the width, 15


def needs_wide_arithmetic(call: Call) -> bool:
    form, channels_of_a_group = call.form, call.weight[1]
    if channels_of_a_group % _BLOCK and any(step > 1 for step in form.dilation[:-1]):
        return True
    if channels_of_a_group == 1 and call.weight[-1] >= _WIDE:
        return True
    return form.pads_a_whole_stride


def plain_copies(named: Kwargs, call: Call) -> dict[str, Tensor]:
    """Of the operands whose strides are at risk, or could be after a cast."""
    is_grouped = not call.form.transposed and 1 < call.weight[1] < call.input[1]
    copies = {}
    for name, shape, matters in (("input", call.input, is_grouped), ("weight", call.weight, True)):
        tensor = named[name]
        if matters and 1 in shape and tensor.layout is torch.strided and not tensor.is_contiguous():
            is_unbatched = tensor.ndim < len(shape)
            if is_unbatched or not has_channels_last(tensor):
                copies[name] = tensor.contiguous()
    return copies


def stand_in(func: Func, call: Call) -> Func | None:
    """What to call, with keywords alone, in place of `func`, if the shapes are at risk."""
    form = call.form
    image = (form.output_shape(call.input, call.weight) if form.transposed else call.input)[2:]
    if min(image) <= 0:
        return None
    is_strided_pointwise = max(call.weight[2:]) == 1 < max(form.stride) and not form.transposed
    if is_strided_pointwise and call.input[1] < _BLOCK_OF_AVX2:
        return partial(_in_fp64, func)
    margins: list[int] = []  # as `F.pad` takes them
    is_at_risk, last = False, len(image) - 1
    is_narrow_depthwise = call.weight[1] == 1 and call.weight[-1] <= _NARROW
    for i in range(last, -1, -1):
        side, stride, reach = image[i], form.stride[i], form.reach(i, call.weight)
        margin = form.padding[i], form.padding[i] + call.uneven[i]
        if 0 < i == last and stride > 1 and side + sum(margin) < reach + stride:
            return partial(_in_fp64, func)
        is_at_risk |= side < reach + margin[1] or side < stride
        if margin[1] >= _MUCH_PADDING:
            is_at_risk |= stride > 1 if i == last else is_narrow_depthwise
        margins += margin
    if is_at_risk and any(margins):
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
