"""Table look-ups whose gradients add up in fp32.

Torch's CPU kernels sum the gradient of a repeated row in the table's dtype, and a bf16 sum of ones
stops at 256. Here each row that is used is read once and widened, and the repeats happen in fp32.
The arguments are those of `torch.nn.functional`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals
from halfstep.kernels.pages import in_huge_pages
from halfstep.tensors import HALF

_SMALL_TABLE = 1 << 20  # elements; cheaper to widen whole than to find the rows in use
_FOR_THE_TABLE = ("padding_idx", "max_norm", "norm_type", "sparse")


def embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if _widens_whole(input, weight, options):
        return F.embedding(input, weight.float(), **options).to(weight.dtype)
    index, rows = _rows_in_use(input, weight, options)
    by_frequency = options.get("scale_grad_by_freq", False)
    return F.embedding(index, rows, scale_grad_by_freq=by_frequency).to(weight.dtype)


def embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Returns fp32, as every sum does."""
    if options.get("per_sample_weights") is not None:
        options["per_sample_weights"] = options["per_sample_weights"].float()
    if _widens_whole(input, weight, options):
        return F.embedding_bag(input, weight.float(), **options)
    index, rows = _rows_in_use(input, weight, options)
    rest = {key: value for key, value in options.items() if key not in _FOR_THE_TABLE}
    if options.get("padding_idx") is not None:
        # A first row of its own, since a trace or a graph cannot depend on where it would fall.
        index = torch.where(input == options["padding_idx"] % len(weight), 0, index + 1)
        rows, rest["padding_idx"] = F.pad(rows, (0, 0, 1, 0)), 0
    return F.embedding_bag(index, rows, **rest)


def _is_plain(options: dict[str, Any]) -> bool:
    return options.get("max_norm") is None and not options.get("sparse")


def _widens_whole(index: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    return _is_plain(options) and (
        weight.numel() <= _SMALL_TABLE or index.is_nested or internals.is_transforming()
    )


def _rows_in_use(index: Tensor, weight: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """An fp32 table of them, and the index into it."""
    used, index = index.unique(return_inverse=True)
    ours = _is_plain(options) and not internals.needs_stock_operations()
    if ours and internals.are_plain_on_cpu([weight], HALF):
        return index, _DistinctRows.apply(weight, used, options.get("padding_idx")).float()
    for_table = {key: options[key] for key in _FOR_THE_TABLE if key in options}
    return index, F.embedding(used, weight, **for_table).float()


class _DistinctRows(torch.autograd.Function):
    """`F.embedding` without repeats, whose gradient is mostly zeros in fresh memory."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, weight: Tensor, used: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(used)
        ctx.shape, ctx.padding = weight.shape, padding
        return F.embedding(used, weight, padding)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (used,) = ctx.saved_tensors
        with internals.disable_function_modes():
            grad = in_huge_pages(d_rows.new_empty(ctx.shape)).zero_()
            grad.index_copy_(0, used.long(), d_rows)
            if ctx.padding is not None:
                grad[ctx.padding] = 0
        return grad, None, None
