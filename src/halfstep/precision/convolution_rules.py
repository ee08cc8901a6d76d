"""Send convolutions on the CPU to our kernel where that covers them, and else safely to torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals
from halfstep.kernels import convolution as definition
from halfstep.ops.casts import cast
from halfstep.ops.convolution import convolution
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.convolution_calls import Call, call_of
from halfstep.precision.convolution_guards import needs_wide_arithmetic, plain_copies, stand_in
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE, HALF

_FIRST = ("input", "weight", "bias", "stride", "padding")
_PLAIN = (*_FIRST, "dilation", "groups")
_TRANSPOSED = (*_FIRST, "output_padding", "groups", "dilation")
_GENERAL = (*_FIRST, "dilation", "transposed", "output_padding", "groups")
# Each function's dimensions, unless it takes any number, its parameters, and whether it transposes.
_FUNCTIONS: dict[Func, tuple[int | None, tuple[str, ...], bool]] = {
    F.conv1d: (1, _PLAIN, False),
    F.conv2d: (2, _PLAIN, False),
    F.conv3d: (3, _PLAIN, False),
    F.conv_transpose1d: (1, _TRANSPOSED, True),
    F.conv_transpose2d: (2, _TRANSPOSED, True),
    F.conv_transpose3d: (3, _TRANSPOSED, True),
    torch.convolution: (None, _GENERAL, False),
}
CONVOLUTIONS = tuple(function.__name__ for function in _FUNCTIONS)
_UNUSUAL = "unusual shapes or options"


class ConvolutionRules:
    """The cast rule of the functions in `CONVOLUTIONS`."""

    def __init__(self, fast_paths: FastPaths) -> None:
        self._fast_paths = fast_paths

    def convolve(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        if not getattr(args[0] if args else kwargs.get("input"), "is_cpu", False):
            return cast_rules.matrix(func, args, kwargs, dtype, native)
        dimensions, parameters, transposed = _FUNCTIONS[func]
        named = {**dict(zip(parameters, args, strict=False)), **kwargs}
        call = call_of(named, named.get("transposed", transposed))
        if call is not None and (copies := plain_copies(named, call)):
            named.update(copies)
            args = tuple(named[name] for name in parameters[: len(args)])
            kwargs = {name: named[name] for name in kwargs}
        if call is not None and (needs_wide_arithmetic(call) or _is_slow_in_bf16(call)):
            native = frozenset()
        safe = None if call is None else stand_in(func, call)
        is_wide = dtype in HALF and dtype not in native
        if is_wide and dimensions is not None and not internals.needs_stock_operations():
            operands = [named.get(name) for name in _FIRST[:3]]
            obstacle = self._obstacle(call, operands, dimensions, named.get("groups", 1))
            if obstacle is None and safe is not None and self._kernel() is definition:
                obstacle = _UNUSUAL  # the definition would hand the shape to torch as it is
            if self._fast_paths.takes("wide convolution", obstacle):
                assert call is not None and dtype is not None
                input, weight, bias = cast(operands, dtype)
                how = self._kernel(), call.form, safe is not None
                if input.ndim < weight.ndim:
                    return convolution(input.unsqueeze(0), weight, bias, how).squeeze(0)
                return convolution(input, weight, bias, how)
        if safe is not None:
            return cast_rules.matrix(safe, (), named, dtype, native)
        return cast_rules.matrix(func, args, kwargs, dtype, native)

    def _kernel(self) -> Any:
        return self._fast_paths.kernels.operation("convolution")

    def _obstacle(
        self, call: Call | None, operands: list[Any], dimensions: int, groups: Any
    ) -> str | None:
        if not internals.are_plain_on_cpu(operands, CASTABLE):
            return "not dense tensors on the CPU, in 16 or 32 bits"
        if not self._fast_paths.suits_cpu:
            return "another kind of CPU"
        if dimensions == 3:
            return "3 dimensions"
        if groups != 1:
            return "groups"
        is_usual = call is not None and _fits_together(call, operands[2], dimensions)
        return None if is_usual else _UNUSUAL


def _is_slow_in_bf16(call: Call) -> bool:
    """oneDNN has no weight gradient for these depthwise filters, and unfolds whole images."""
    is_depthwise = call.weight[1] == 1 < call.input[1] and not call.form.transposed
    return is_depthwise and (max(call.form.stride) > 1 or call.weight[-1] > 3)


def _fits_together(call: Call, bias: Tensor | None, dimensions: int) -> bool:
    input, weight, form, uneven = call
    out = form.output_shape(input, weight)
    return (
        len(weight) == dimensions + 2
        and not any(uneven)
        and min(*input, *weight, *out) > 0
        and input[1] == weight[0 if form.transposed else 1]
        and (bias is None or bias.shape == out[1:2])
        and not form.pads_a_whole_stride
    )
