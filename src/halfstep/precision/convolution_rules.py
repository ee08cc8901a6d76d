"""Send convolutions on the CPU to our kernel where that covers them, and else safely to torch."""

from typing import Any

import torch
import torch.nn.functional as F

from halfstep import internals
from halfstep.kernels.convolution import Form
from halfstep.ops.casts import cast
from halfstep.ops.convolution import convolution
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.convolution_guards import each_dimension, stand_in
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE, HALF

_FIRST = ("input", "weight", "bias", "stride", "padding")
_PLAIN = (*_FIRST, "dilation", "groups")
_TRANSPOSED = (*_FIRST, "output_padding", "groups", "dilation")
# The dimensions of each function, and its parameters.
_FUNCTIONS: dict[Func, tuple[int, tuple[str, ...]]] = {
    F.conv1d: (1, _PLAIN),
    F.conv2d: (2, _PLAIN),
    F.conv3d: (3, _PLAIN),
    F.conv_transpose1d: (1, _TRANSPOSED),
    F.conv_transpose2d: (2, _TRANSPOSED),
    F.conv_transpose3d: (3, _TRANSPOSED),
}
_GENERAL = (*_FIRST, "dilation", "transposed", "output_padding", "groups")
CONVOLUTIONS = tuple(function.__name__ for function in (*_FUNCTIONS, torch.convolution))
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
        dimensions, parameters = _FUNCTIONS.get(func, (0, _GENERAL))
        named = {**dict(zip(parameters, args, strict=False)), **kwargs}
        transposed = named.get("transposed", parameters is _TRANSPOSED)

        def by_torch() -> Any:
            if (safe := stand_in(func, named, transposed)) is None:
                return cast_rules.matrix(func, args, kwargs, dtype, native)
            return cast_rules.matrix(safe, (), named, dtype, native)

        is_wide = dtype in HALF and dtype not in native
        if not (is_wide and dimensions) or internals.needs_stock_operations():
            return by_torch()
        operands = [named.get(name) for name in _FIRST[:3]]
        form = self._obstacle(operands, named, dimensions) or _form(named, dimensions, transposed)
        if not self._fast_paths.takes("wide convolution", form if isinstance(form, str) else None):
            return by_torch()
        assert dtype is not None
        input, weight, bias = cast(operands, dtype)
        how = self._fast_paths.kernels.operation("convolution"), form
        if input.ndim < weight.ndim:
            return convolution(input.unsqueeze(0), weight, bias, how).squeeze(0)
        return convolution(input, weight, bias, how)

    def _obstacle(self, operands: list[Any], named: Kwargs, dimensions: int) -> str | None:
        if not internals.are_plain_on_cpu(operands, CASTABLE):
            return "not dense tensors on the CPU, in 16 or 32 bits"
        if not self._fast_paths.suits_cpu:
            return "another kind of CPU"
        if dimensions == 3:
            return "3 dimensions"
        return "groups" if named.get("groups", 1) != 1 else None


def _form(named: Kwargs, dimensions: int, transposed: bool) -> Form | str:
    """Or else the obstacle. Torch gets all that is wrong, and so gives its own errors."""
    input, weight, bias = map(named.get, _FIRST[:3])
    assert input is not None and weight is not None
    if weight.ndim != dimensions + 2 or input.ndim - dimensions not in (1, 2):
        return _UNUSUAL
    shape, taps = (1, *input.shape)[-weight.ndim :], weight.shape[2:]
    stride, dilation = (
        each_dimension(named.get(name, 1), dimensions) for name in ("stride", "dilation")
    )
    padding = named.get("padding", 0)
    if isinstance(padding, str):
        reaches = [step * (count - 1) for step, count in zip(dilation, taps, strict=False)]
        is_even = set(stride) == {1} and not any(reach % 2 for reach in reaches)
        padding = {"valid": 0, "same": [n // 2 for n in reaches] if is_even else None}.get(padding)
    padding, extra = (
        each_dimension(padding, dimensions),
        each_dimension(named.get("output_padding", 0), dimensions),
    )
    if not (stride and dilation and padding and extra):
        return _UNUSUAL
    if min(*stride, *dilation) < 1 or min(*padding, *extra) < 0:
        return _UNUSUAL
    form = Form(stride, padding, dilation, transposed, extra)
    out = form.output_shape(shape, weight.shape)
    fits = (
        min(*shape, *taps, *out) > 0
        and shape[1] == weight.shape[0 if transposed else 1]
        and (bias is None or bias.shape == out[1:2])
        and all(more < step for more, step in zip(extra, stride, strict=True))
    )
    return form if fits else _UNUSUAL
