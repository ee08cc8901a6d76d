"""What a kernel is given for each parameter, and the order of the elements in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep import devices


class Slot(NamedTuple):
    """The tensors of one parameter, all of one shape and on one device.

    Kernels work on raw memory and rely on this: a 16-bit weight has its extra, and the extra and
    the fp32 moments are laid out as `torch.empty_like(weight)` is.

    A slot with a `seed` is compact: its extra is int8, its moments are the contiguous tensors of
    `moments.layout` for the elements in that same order, and it has a step under any rule.
    """

    weight: Tensor
    extra: Tensor | None  # what completes a 16-bit weight to its master; see `formats`
    grad: Tensor
    moments: Sequence[Tensor]
    step: Tensor | None  # the fp32 count, if the rule needs one; the update advances it
    seed: int | None = None  # tells this parameter's random bits from the others'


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


def stretches(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """The bounds of the pieces in which plain torch works through it."""
    size, piece = tensor.numel(), devices.piece(tensor.device)
    return ((start, min(start + piece, size)) for start in range(0, size, piece))


def addresses(slots: Sequence[Slot]) -> tuple[list[Slot], list[tuple[int, ...]], list[Slot]]:
    """The slots that raw memory can serve, a row of a launch table for each, and the others.

    A row holds the size, the addresses of the gradient, weight, extra and step, the seed, and the
    addresses of the moments. A returned slot may hold a copy that must outlive the launch.
    """
    dense, rows, scattered = [], [], []
    for slot in slots:
        weight, extra, grad, moments, step, seed = slot
        if not (weight.is_contiguous() and grad.is_contiguous()):
            if not is_dense(weight):
                scattered.append(slot)
                continue
            if grad.stride() != weight.stride():
                grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
                slot = slot._replace(grad=grad)
        dense.append(slot)
        rest = 0 if extra is None else extra.data_ptr(), 0 if step is None else step.data_ptr()
        held = map(Tensor.data_ptr, moments)
        rows.append((weight.numel(), grad.data_ptr(), weight.data_ptr(), *rest, seed or 0, *held))
    return dense, rows, scattered
