"""Losses over a vocabulary. Torch's own function gives the loss of each row, and we add them up."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.internals.subclasses import legacy_reduction
from halfstep.ops import operators
from halfstep.ops.deferred.reductions import by_rows, serves
from halfstep.ops.deferred.tensor import expression_of

_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, dtype: torch.dtype,
    loss: Callable[..., Tensor] = F.cross_entropy, **options: Any,
) -> Tensor:  # fmt: skip
    """In `dtype`, of deferred or real logits with their classes last. `loss` may be `nll_loss`."""
    soft, ignore_index = target.is_floating_point(), options["ignore_index"]
    weight = None if weight is None else weight.to(dtype, copy=True)  # backward reads it again
    count: Any = target.shape[:-1].numel() if reduction == "mean" else 1
    blank: Any = 0
    if reduction == "mean" and not soft:
        counted = target != ignore_index
        count = counted.sum() if weight is None else _weights(weight, target, counted).sum()
        # With nothing counted the loss is NaN and its gradient zero, as in torch.
        some = counted.any()
        count, blank = count.where(some, 1), torch.where(some, 0, torch.nan)
        if expression_of(logits) and dtype is torch.float32:
            # Gradients that are made ahead are then rounded just as backward would round them.
            ones = torch.ones(logits.shape[-1], dtype=dtype, device=target.device)
            weight, count = (ones if weight is None else weight) / count, 1

    def losses(rows: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(dtype) if soft else targets[:, 0]
        return loss(rows.to(dtype), targets, weight, reduction="none", **options)

    is_plain = loss is F.cross_entropy and not (soft or options.get("label_smoothing"))
    fused = _fused(logits, weight, ignore_index) if is_plain else None
    targets = target if soft else target[..., None]
    total = by_rows(losses, logits, targets, summed=reduction != "none", fused=fused)
    return (total / count + blank if reduction == "mean" else total).to(dtype)


def _weights(weight: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """Of each target. One that is out of range is left for the loss to refuse."""
    return weight.flatten()[target.clamp(0, weight.numel() - 1)] * counted


def _fused(logits: Tensor, weight: Tensor | None, ignore_index: int) -> Any:
    """The plain loss on our kernel, if the head's device has it."""
    expression = expression_of(logits)
    if expression is None or not expression.products or logits.dtype is not torch.float32:
        return None
    kernel = expression.products[0].head.arithmetic.loss_kernel
    if kernel is None or (weight is not None and weight.shape != logits.shape[-1:]):
        return None
    return lambda rows, targets: operators.call(
        "cross_entropy", kernel.forward, rows, targets[:, 0], weight, ignore_index
    )


@serves(F.cross_entropy, F.nll_loss)
def _classification(
    func: Any, input: Tensor, target: Tensor, weight: Tensor | None = None,
    size_average: Any = None, ignore_index: int = -100, reduce: Any = None, reduction: str = "mean",
    **smoothing: float,
) -> Any:  # fmt: skip
    if input.ndim < 2 or not input.is_floating_point() or not isinstance(target, Tensor):
        return NotImplemented
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    if target.is_floating_point():
        usual = func is F.cross_entropy and (target.shape, target.dtype) == (
            input.shape,
            input.dtype,
        )
        target = target.movedim(1, -1) if usual and input.ndim > 2 else target
    else:
        usual = target.dtype is torch.long and target.shape == (len(input), *input.shape[2:])
    if weight is not None:
        usual = usual and weight.dtype is input.dtype and not weight.requires_grad
    input = input.movedim(1, -1) if input.ndim > 2 else input
    if not (usual and reduction in _REDUCTIONS and (expression_of(input) or expression_of(target))):
        return NotImplemented
    options = {"ignore_index": ignore_index, **smoothing}
    return cross_entropy(input, target, weight, reduction, input.dtype, func, **options)


@serves(F.kl_div, F.mse_loss)
def _distance(
    func: Any, input: Tensor, target: Tensor, size_average: Any = None, reduce: Any = None,
    reduction: str = "mean", **options: Any,
) -> Any:  # fmt: skip
    """Between two heads, as in distillation. Either may be real."""
    usual = size_average is None and reduce is None and options.get("weight") is None
    alike = input.shape == target.shape and input.dtype is target.dtype
    if not (usual and alike and input.is_floating_point()):
        return NotImplemented
    # Torch warns of the mean of `kl_div`, so that one is left to it.
    divisors = {"sum": 1, "batchmean": len(input) if input.ndim else 1}
    divisors = divisors if func is F.kl_div else {"sum": 1, "mean": input.numel()}
    if reduction not in divisors or not (expression_of(input) or expression_of(target)):
        return NotImplemented
    wide = torch.promote_types(input.dtype, torch.float32)

    def distances(*rows: Tensor) -> Tensor:
        return func(*rows, reduction="none", **options).sum(1, dtype=wide)

    return (by_rows(distances, input, target, summed=True) / divisors[reduction]).to(input.dtype)
