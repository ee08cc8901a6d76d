"""`cross_entropy` over a large vocabulary, a few rows at a time.

Torch keeps the log-probabilities for backward, and there makes two more tensors of their size.
Here torch's own loss runs on one chunk after another, in fp32, and again in backward, so the only
full-size tensor that is added is the gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals
from halfstep.kernels.pages import in_huge_pages

CHUNK = 1 << 19  # elements; its temporaries stay in cache


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(torch.get_num_threads(), CHUNK // tensors[0].shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _losses(logits: Tensor, target: Tensor, weight: Tensor | None, options: Any) -> Tensor:
    target = target.float() if target.is_floating_point() else target
    return F.cross_entropy(logits.float(), target, weight, reduction="none", **options)


class _RowLosses(torch.autograd.Function):
    """The loss of each row, which saves only the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, weight: Any, options: Any) -> Tensor:
        ctx.save_for_backward(logits, target, weight)
        ctx.options = options
        return torch.cat([_losses(a, b, weight, options) for a, b in _chunks(logits, target)])

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        logits, target, weight = ctx.saved_tensors
        again = torch.is_grad_enabled()

        def gradient(rows: Tensor, targets: Tensor, slopes: Tensor) -> Tensor:
            with torch.enable_grad():
                losses = _losses(rows, targets, weight, ctx.options)
            return torch.autograd.grad(losses, rows, slopes, create_graph=again)[0]

        with internals.disable_function_modes(), internals.disable_autocast():
            if again or not internals.has_own_memory(d_losses):  # second derivatives, or a batch
                return gradient(logits, target, d_losses), None, None, None
            grad = in_huge_pages(torch.empty_like(logits))
            for part, rows, *rest in _chunks(grad, logits, target, d_losses):
                part.copy_(gradient(rows.detach().requires_grad_(), *rest))
        return grad, None, None, None


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, **options: Any
) -> Tensor:
    """Of 2-D logits, in fp32. `options` are `ignore_index` and `label_smoothing`."""
    weight = None if weight is None else weight.float()
    losses: Tensor = _RowLosses.apply(logits, target, weight, options)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if target.is_floating_point():
        return losses.mean()
    counted = target != options["ignore_index"]
    total = counted.sum() if weight is None else (weight[target * counted] * counted).sum()
    # With nothing counted the loss is NaN and its gradient zero, as in torch.
    some = counted.any()
    return losses.sum() / total.where(some, 1) + torch.where(some, 0, torch.nan)
