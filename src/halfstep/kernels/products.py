"""Products of bf16 matrices for an update: summed in fp32 and rounded once, as `torch.addmm` is.

A device that has bf16 runs that very function. Any other would emulate it, many times slower than
it runs fp32, and gets one of the others here or the CPU kernel.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.tensors import HALF

DEPTH = 256  # terms that are summed by themselves, and then added to the total
_TILE = 2048  # rows and columns of the result; bounds the fp32 copies


class Product(NamedTuple):
    """One way to compute `alpha * left @ right + beta * addend`. No size may be zero."""

    function: Callable[[Tensor, Tensor, Tensor | None, float, float, bool], Tensor]
    copies: int = 0  # in fp32, of a tile each

    def __call__(
        self, left: Tensor, right: Tensor, addend: Tensor | None = None,
        *, alpha: float = 1.0, beta: float = 1.0, symmetric: bool = False,
    ) -> Tensor:  # fmt: skip
        """A new contiguous matrix. `alpha` needs an addend. `symmetric` promises that it is."""
        return self.function(left, right, addend, alpha, beta, symmetric)

    def temporaries(self, size: int) -> int:
        """Its bytes beside the result, if no matrix has more elements than that."""
        return 4 * self.copies * min(size, _TILE**2)


def native_dtypes() -> frozenset[torch.dtype]:
    """The CPU's. Chosen from its features and never from a timing, so that runs repeat."""
    forced = errors.forced("HALFSTEP_ARITHMETIC", ("native", "wide"))
    if forced is not None:
        return frozenset(HALF if forced == "native" else ())
    return frozenset(filter(internals.cpu_multiplies_in, HALF))


def _native(
    left: Tensor, right: Tensor, addend: Tensor | None, alpha: float, beta: float, symmetric: bool
) -> Tensor:
    if addend is None:
        return torch.mm(left, right)
    return torch.addmm(addend, left, right, alpha=alpha, beta=beta)


def _wide(
    multiply: Callable[[Tensor, Tensor], Tensor],
    left: Tensor, right: Tensor, addend: Tensor | None, alpha: float, beta: float, symmetric: bool,
) -> Tensor:  # fmt: skip
    out = left.new_empty(len(left), right.shape[1])
    tiles = ([slice(i, i + _TILE) for i in range(0, size, _TILE)] for size in out.shape)
    for down, across in itertools.product(*tiles):
        if symmetric and across.start < down.start:
            out[down, across] = out[across, down].T
            continue
        total = torch.zeros_like(out[down, across], dtype=torch.float32)
        for deep in (slice(i, i + DEPTH) for i in range(0, len(right), DEPTH)):
            total += multiply(left[down, deep].float(), right[deep, across].float())
        if addend is not None:
            total.mul_(alpha).add_(addend[down, across].float().mul_(beta))
        out[down, across] = total
    return out


def _term_by_term(left: Tensor, right: Tensor) -> Tensor:
    """The product of two bf16 numbers is exact in fp32, so the order alone decides the bits."""
    total = left.new_zeros(len(left), right.shape[1])
    for column, row in zip(left.T[:, :, None], right.contiguous(), strict=True):
        total.addcmul_(column, row)
    return total


NATIVE = Product(_native)
WIDE = Product(partial(_wide, torch.mm), copies=4)
product = Product(partial(_wide, _term_by_term), copies=5)  # the definition of the CPU kernel
