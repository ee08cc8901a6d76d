"""A linear layer in wide arithmetic, in plain torch: the definition of the CPU kernel."""

import itertools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import formats

_PIECE = 2048  # rows and columns of the output; bounds the fp32 copies


def forward(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """All have one 16-bit dtype. The sums are in fp32, and each is rounded once."""
    rows = input.reshape(-1, input.shape[-1])
    out = input.new_empty((*input.shape[:-1], len(weight)))
    pieces = ([slice(i, i + _PIECE) for i in range(0, len(t), _PIECE)] for t in (rows, weight))
    for down, across in itertools.product(*pieces):
        part = None if bias is None else bias[across].float()
        wide = F.linear(rows[down].float(), weight[across].float(), part)
        out.view(len(rows), -1)[down, across] = wide
    return out


def backward(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, by_column: bool, biased: bool,
    linear: Callable[[Tensor, Tensor], Tensor] = forward,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the input, the weight and the bias, if `weight`, `input` and `biased` ask.

    `by_column`: the weight is stored transposed, and its gradient must be too.
    """
    grads = [] if weight is None else [linear(d_out, weight.t())]
    slopes = d_out.reshape(-1, d_out.shape[-1]).t()
    if input is not None:
        features = input.reshape(-1, input.shape[-1]).t()
        grads.append(linear(features, slopes).t() if by_column else linear(slopes, features))
    if biased:
        grads.append(linear(slopes.new_ones(slopes.shape[1]), slopes))
    return grads


def add(
    total: Tensor, low: Tensor | None, d_out: Tensor, input: Tensor, paired: bool = False
) -> None:
    """Add the weight's gradient to a sum, without rounding it first.

    The sum is in fp32, or it is in bf16 and `low` holds its next 8 bits, as in `formats`.
    `paired` lets the kernel multiply in native bf16, which changes only the order of the terms.
    """
    slopes, features = d_out.reshape(-1, len(total)), input.reshape(-1, total.shape[1])
    for down in (slice(i, i + _PIECE) for i in range(0, len(total), _PIECE)):
        wide = total[down] if low is None else formats.read_master(total[down], low[down])
        for deep in (slice(i, i + _PIECE) for i in range(0, len(slopes), _PIECE)):
            wide.addmm_(slopes[deep, down].float().t(), features[deep].float())
        if low is not None:
            formats.write_master(total[down], low[down], wide)


def add_term(high: Tensor, low: Tensor, term: Tensor) -> None:
    """Add a part of a gradient that is already made to such a 24-bit sum."""
    formats.write_master(high, low, formats.read_master(high, low) + term)
