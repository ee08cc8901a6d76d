"""A convolution in wide arithmetic, in plain torch: the definition of the CPU kernel.

It has one or two dimensions and one group. All tensors have one 16-bit dtype. The sums are in fp32,
and each is rounded once. A `form` is the fields of `Form`, which an operator must take one by one.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SLICES, _PIXELS_OF_A_SLICE, _ELEMENTS_OF_SLICES = 32, 1024, 1 << 19  # most, fewest and most

Sizes = tuple[int, ...]
Layout = tuple[Sizes, Sizes]  # a shape and strides


class Form(NamedTuple):
    """The options of `torch.convolution`, with a number for each dimension."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes

    @property
    def pads_a_whole_stride(self) -> bool:
        """Whether the output padding is as large as the stride, which dilation allows."""
        return any(map(operator.ge, self.output_padding, self.stride))

    def reach(self, dimension: int, weight: Sequence[int]) -> int:
        """How many pixels a window spans."""
        return self.dilation[dimension] * (weight[2 + dimension] - 1) + 1

    def output_shape(self, input: Sequence[int], weight: Sequence[int]) -> Sizes:
        """Where the filter does not fit, a size is not positive."""
        sizes = []
        for i, size in enumerate(input[2:]):
            reach = self.reach(i, weight) - 2 * self.padding[i]
            if self.transposed:
                sizes.append((size - 1) * self.stride[i] + reach + self.output_padding[i])
            else:
                sizes.append((size - reach) // self.stride[i] + 1)
        return input[0], weight[int(self.transposed)], *sizes


def layouts(input: Tensor, weight: Tensor) -> tuple[bool, bool]:
    """Whether channels come last in the output and the input's gradient, and in the weight's."""
    counts = input.ndim == 4 or input.is_contiguous()  # torch copies any other sequence first
    by_weight = has_channels_last(weight)
    return by_weight or (counts and has_channels_last(input)), by_weight


def has_channels_last(tensor: Tensor) -> bool:
    """As torch judges it, also of a slice, and where sizes of 1 leave it open."""
    shape, strides, least = tensor.shape, tensor.stride(), 0
    for dim in (1, *range(len(shape) - 1, 1, -1)):
        if strides[dim] < least:
            return False
        least = strides[dim] * shape[dim]
    return 0 < strides[1] != least <= strides[0]


def dense(shape: Sequence[int], channels_last: bool) -> Layout:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    after = (order[order.index(dim) + 1 :] for dim in range(len(shape)))
    return tuple(shape), tuple(math.prod(shape[dim] for dim in dims) for dims in after)


def slices(size: int, pixels: int) -> int:
    """A small weight's gradient has few parts for threads to share, so its sums are cut up too."""
    most = min(_SLICES, pixels // _PIXELS_OF_A_SLICE, _ELEMENTS_OF_SLICES // size)
    return 1 << max(most, 1).bit_length() - 1


def bytes_of_slices(weight: Sequence[int], input: Tensor | None, out: Tensor, form: Form) -> int:
    """What the CPU kernel holds in fp32 for the gradient of such a weight, if `input` asks."""
    if input is None:
        return 0
    size, by_pixel = math.prod(weight), input if form.transposed else out
    count = slices(size, by_pixel.numel() // by_pixel.shape[1])
    return 4 * size * count * (count > 1)


def blank_output(input: Tensor, weight: Tensor, bias: Tensor | None, *form: Any) -> Tensor:
    shape = Form(*form).output_shape(input.shape, weight.shape)
    return input.new_empty_strided(*dense(shape, layouts(input, weight)[0]))


def blank_gradients(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, biased: bool,
    input_shape: Sizes, weight_shape: Sizes, channels_last: Sequence[bool], *form: Any,
) -> list[Tensor]:  # fmt: skip
    out_shape = Form(*form).output_shape(input_shape, weight_shape)
    for tensor, shape in ((d_out, out_shape), (input, input_shape), (weight, weight_shape)):
        if tensor is not None and tensor.shape != tuple(shape):
            raise RuntimeError(
                f"A convolution has a tensor of shape {list(tensor.shape)} where it needs "
                f"{list(shape)}. Do not assign to `.data` between forward and backward."
            )
    wanted = [] if weight is None else [dense(input_shape, channels_last[0])]
    wanted += [] if input is None else [dense(weight_shape, channels_last[1])]
    wanted += [(d_out.shape[1:2], (1,))] * biased
    return [d_out.new_empty_strided(*layout) for layout in wanted]


def _in_fp32(func: Callable[..., Any], args: Any) -> Any:
    return func(*[each.float() if isinstance(each, Tensor) else each for each in args])


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *form: Any) -> Tensor:
    wide = _in_fp32(torch.convolution, (input, weight, bias, *form, 1))
    return blank_output(input, weight, bias, *form).copy_(wide)


def backward(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, biased: bool,
    input_shape: Sizes, weight_shape: Sizes, channels_last: Sequence[bool], *form: Any,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the input, the weight and the bias, if `weight`, `input` and `biased` ask.

    `channels_last` is what `layouts` said of the operands.
    """
    given: Any = d_out, input, weight, biased, input_shape, weight_shape, channels_last, *form
    blanks = blank_gradients(*given)
    return [*map(Tensor.copy_, blanks, _in_fp32(gradients, given))]


def gradients(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, biased: bool,
    input_shape: Sizes, weight_shape: Sizes, channels_last: Sequence[bool], *form: Any,
) -> list[Tensor]:  # fmt: skip
    """As `backward` for fp32 tensors, in any layout, by operations that autograd can follow."""
    wanted = [weight is not None, input is not None, biased]
    zero = torch.zeros((), dtype=d_out.dtype, device=d_out.device)
    input = zero.expand(input_shape) if input is None else input
    weight = zero.expand(weight_shape) if weight is None else weight
    grads = torch.ops.aten.convolution_backward(
        d_out, input, weight, d_out.shape[1:2], *form, 1, wanted
    )
    return [grad for grad, is_wanted in zip(grads, wanted, strict=True) if is_wanted]
