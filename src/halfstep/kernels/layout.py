"""The order in which a tensor's elements lie in memory, which is the order the kernels work in."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_PIECE = 1 << 17  # elements that plain torch converts at once, so that temporaries stay small


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != filled:
            return False
        filled *= size
    return True


def dim_order(tensor: Tensor) -> list[int]:
    """The dimensions of `torch.empty_like(tensor)`, from the outermost in memory."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    strides = torch.empty_like(tensor, device="meta").stride()
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def flat(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A view, if the tensor is dense in that order."""
    return tensor.permute(tuple(order)).reshape(-1)


def stretches(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))
