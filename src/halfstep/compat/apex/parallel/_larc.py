"""LARC: the layer-wise rate of LARS (You et al., 2017), optionally capped at the global rate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def adapt_gradient(
    weight: Tensor, grad: Tensor, lr: float, decay: float, trust: float, clip: bool, eps: float
) -> None:
    """Fold the decay and the tensor's own rate into `grad`, unless either norm is zero."""
    dtype = torch.promote_types(grad.dtype, torch.float32)
    wide_weight, wide_grad = weight.to(dtype), grad.to(dtype)
    size, slope = torch.linalg.vector_norm(wide_weight), torch.linalg.vector_norm(wide_grad)
    rate = trust * size / (slope + decay * size + eps)
    if clip:
        rate = (rate / lr).clamp(max=1)
    adapted = wide_grad.add(wide_weight, alpha=decay).mul_(rate)
    grad.copy_(torch.where((size != 0) & (slope != 0), adapted, wide_grad))


@contextmanager
def without_decay(groups: Sequence[dict[str, Any]]) -> Iterator[None]:
    """For a step whose weight decay has already been applied."""
    decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        yield
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
