"""Activation functions of 16-bit tensors, by lookup: the definition of the CPU kernel.

Such a tensor has only 65,536 possible values. Reading each one's result from a table, made once in
fp64, is more accurate than computing it in fp32, and on a CPU several times as fast.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals

_ATEN = torch.ops.aten
_PART = 4096  # of a table; whole fp64 temporaries would raise a small step's peak


class Function(NamedTuple):
    """Torch's own forms of an activation function."""

    value: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # of the result's gradient, and the input


FUNCTIONS = {
    "gelu": Function(F.gelu, _ATEN.gelu_backward),
    "gelu_tanh": Function(*(partial(f, approximate="tanh") for f in (F.gelu, _ATEN.gelu_backward))),
    "silu": Function(F.silu, _ATEN.silu_backward),
    "mish": Function(F.mish, _ATEN.mish_backward),
}


@cache
def tables(name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A function's values in `dtype` and its slopes in fp32, by the unsigned bits of its input."""
    value, backward = FUNCTIONS[name]
    with internals.disable_dispatch_modes(), internals.disable_function_modes():
        # They serve the whole process, and so lie outside torch's count, as kernels' scratch does.
        values, slopes = (torch.from_numpy(np.empty(1 << 16, kind)) for kind in ("i2", "f4"))
        every = torch.from_numpy(np.arange(1 << 16).astype("i2")).view(dtype)
        for part in (slice(i, i + _PART) for i in range(0, 1 << 16, _PART)):
            inputs = every[part].double()
            values.view(dtype)[part] = value(inputs).to(dtype)
            slopes[part] = backward(torch.ones_like(inputs), inputs).float()
        return values.view(dtype), slopes


def _looked_up(table: Tensor, input: Tensor) -> Tensor:
    return table[input.view(torch.int16).int() & 0xFFFF]


def forward(input: Tensor, name: str) -> Tensor:
    """The input is dense, and the result has its strides."""
    return torch.empty_like(input).copy_(_looked_up(tables(name, input.dtype)[0], input))


def backward(d_out: Tensor, input: Tensor, name: str) -> Tensor:
    """The input's gradient, with the input's strides."""
    return torch.empty_like(input).copy_(_looked_up(tables(name, input.dtype)[1], input) * d_out)
