"""Activation functions of 16-bit tensors, by lookup: the definition of the CPU kernel.

Such a tensor has only 65,536 possible values. Reading each one's result from a table, made once in
fp64, is more accurate than computing it in fp32, and on a CPU several times as fast.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals

_ATEN = torch.ops.aten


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
        inputs = torch.arange(1 << 16, device="cpu").to(torch.int16).view(dtype).double()
        return value(inputs).to(dtype), backward(torch.ones_like(inputs), inputs).float()


def _looked_up(table: Tensor, input: Tensor) -> Tensor:
    return table[input.view(torch.int16).int() & 0xFFFF]


def forward(input: Tensor, name: str) -> Tensor:
    """The input is dense, and the result has its strides."""
    return torch.empty_like(input).copy_(_looked_up(tables(name, input.dtype)[0], input))


def backward(d_out: Tensor, input: Tensor, name: str) -> Tensor:
    """The input's gradient, with the input's strides."""
    return torch.empty_like(input).copy_(_looked_up(tables(name, input.dtype)[1], input) * d_out)
