"""Table look-ups whose gradients add up in fp32.

Torch's CPU kernels sum the gradient of a repeated row in the table's dtype, and a bf16 sum of ones
stops at 256. Here each row that is used is read once and widened, and the repeats happen in fp32.
The arguments are those of `torch.nn.functional`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import _torch
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.kernels.pages import in_huge_pages

_SMALL_TABLE = 1 << 20  # elements; cheaper to widen whole than to find the rows in use


def embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    index, rows, options = _wide_rows(input, weight, options)
    return F.embedding(index, rows, **options).to(weight.dtype)


def embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Returns fp32, as every sum does."""
    index, rows, options = _wide_rows(input, weight, options)
    if options.get("per_sample_weights") is not None:
        options["per_sample_weights"] = options["per_sample_weights"].float()
    return F.embedding_bag(index, rows, **options)


class _DistinctRows(torch.autograd.Function):
    """`F.embedding` without repeats, whose gradient is mostly zeros in fresh memory."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, used: Tensor) -> Tensor:
        ctx.save_for_backward(used)
        ctx.shape = weight.shape
        return F.embedding(used, weight)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (used,) = ctx.saved_tensors
        with _torch.disable_function_modes():
            grad = in_huge_pages(d_rows.new_empty(ctx.shape)).zero_()
            return grad.index_copy_(0, used.long(), d_rows), None


def _wide_rows(
    index: Tensor, weight: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """An fp32 table, with the index and options that give the same result on it."""
    on_table = {key: options[key] for key in ("max_norm", "norm_type", "sparse") if key in options}
    plain = options.get("max_norm") is None and not options.get("sparse")
    if plain and (weight.numel() <= _SMALL_TABLE or index.is_nested or _torch.is_transforming()):
        return index, weight.float(), dict(options)
    used, index = index.unique(return_inverse=True)
    ours = plain and _torch.are_plain_on_cpu([weight], HALF_DTYPES)
    if ours and not _torch.needs_stock_operations():
        rows = _DistinctRows.apply(weight, used).float()
    else:
        rows = F.embedding(used, weight, **on_table).float()
    rest = {key: value for key, value in options.items() if key not in on_table}
    if rest.get("padding_idx") is not None:
        place = (used == rest["padding_idx"] % len(weight)).nonzero()
        rest["padding_idx"] = int(place) if len(place) else None
    return index, rows, rest
