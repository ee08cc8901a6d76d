"""Table look-ups whose gradients add up in fp32.

Torch's CPU kernels, and one of CUDA's, sum the gradient of a repeated row in the table's dtype, and
a bf16 sum of ones stops at 256. Here each row's repeats are summed in fp32 before they are added.
The arguments are those of `torch.nn.functional`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import devices, internals
from halfstep.kernels import formats
from halfstep.kernels.pages import in_huge_pages
from halfstep.ops import indexing, sums
from halfstep.ops.places import Places, is_large
from halfstep.tensors import CASTABLE

_SMALL_ON_DEVICE = 1 << 20  # elements; cheaper to widen whole than to find the rows in use
_FOR_THE_TABLE = ("padding_idx", "max_norm", "norm_type", "sparse")


def embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    by_frequency = options.get("scale_grad_by_freq", False)
    widens = _widens_whole(input, weight, options)
    ours = _is_plain(options) and not by_frequency and _suit_rows(input, weight)
    # Widening a small table widens its look-ups too, which may be many.
    if ours and (not widens or is_large(weight, input.numel() * weight.shape[1])):
        return _Rows.apply(weight, input, options.get("padding_idx"))
    if widens:
        return F.embedding(input, weight.float(), **options).to(weight.dtype)
    index, rows = _rows_in_use(input, weight, options)
    return F.embedding(index, rows, scale_grad_by_freq=by_frequency).to(weight.dtype)


def embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Returns fp32, as every sum does."""
    if options.get("per_sample_weights") is not None:
        options["per_sample_weights"] = options["per_sample_weights"].float()
    # On a device the rows in use keep their repeats, and may outgrow the table.
    crowded = not input.is_cpu and _is_plain(options) and input.numel() >= len(weight)
    # The CPU's kernel counts repeats in a way that depends on the rows' order, padding included.
    ordered = options.get("scale_grad_by_freq") and options.get("padding_idx") is not None
    if ordered and options.get("max_norm") is not None:  # the table itself must be renormed
        with torch.no_grad():
            _rows_in_use(input, weight, options)
        options["max_norm"] = None
    if crowded or (ordered and _is_plain(options)) or _widens_whole(input, weight, options):
        return F.embedding_bag(input, weight.float(), **options)
    index, rows = _rows_in_use(input, weight, options)
    rest = {key: value for key, value in options.items() if key not in _FOR_THE_TABLE}
    if options.get("padding_idx") is not None:
        # A first row of its own, since a trace or a graph cannot depend on where it would fall.
        index = torch.where(input == options["padding_idx"] % len(weight), 0, index + 1)
        rows, rest["padding_idx"] = F.pad(rows, (0, 0, 1, 0)), 0
    return F.embedding_bag(index, rows, **rest)


def adds_rows(input: Tensor, weight: Tensor, **options: Any) -> bool:
    """Whether `embedding` spares a dense gradient that is worth more than its own cost."""
    if not weight.requires_grad or internals.needs_stock_operations():
        return False
    large = weight.numel() >= sums.LEAST if weight.is_cpu else weight.numel() > sums.tile(weight)
    return large and _is_plain(options) and _suit_rows(input, weight) and weight.is_leaf


def _is_plain(options: dict[str, Any]) -> bool:
    return options.get("max_norm") is None and not options.get("sparse")


def _widens_whole(index: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    small = weight.numel() < sums.LEAST if weight.is_cpu else weight.numel() <= _SMALL_ON_DEVICE
    return _is_plain(options) and (small or index.is_nested or internals.is_transforming())


def _suit_rows(index: Tensor, weight: Tensor) -> bool:
    if internals.needs_stock_operations() or weight.dtype not in CASTABLE or weight.ndim != 2:
        return False
    plain = internals.has_own_memory(index) and internals.has_own_memory(weight)
    return plain and index.device == weight.device


def _distinct(index: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in use, and an index into those that names only one copy of each."""
    if index.is_cpu:
        return index.unique(return_inverse=True)
    used = index.flatten().sort().values  # with repeats: to count them would wait for the device
    return used, torch.searchsorted(used, index.contiguous())


def _rows_in_use(index: Tensor, weight: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The index into an fp32 table of them, and that table."""
    used, index = _distinct(index)
    if _is_plain(options) and _suit_rows(used, weight):
        return index, _Rows.apply(weight, used, options.get("padding_idx")).float()
    for_table = {key: options[key] for key in _FOR_THE_TABLE if key in options}
    return index, F.embedding(used, weight, **for_table).float()


class _Rows(torch.autograd.Function):
    """`F.embedding`, whose backward touches only the rows in use if it may add into `.grad`."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, weight: Tensor, index: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.padding, ctx.source = weight.shape, padding, sums.source_of(weight)
        # Autograd forbids edits to a view that a function returns.
        return F.embedding(index, weight, padding).detach()

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (index,), shape, padding = ctx.saved_tensors, ctx.shape, ctx.padding
        with internals.disable_autocast(), internals.disable_function_modes():
            rows = Places(index.flatten().long(), 0, shape, signed=True)
            d_rows = d_out.reshape(-1, shape[1])
            if internals.needs_stock_operations() or not internals.has_own_memory(d_out):
                skipped = -1 if padding is None else padding % shape[0]
                dense = torch.ops.aten.embedding_dense_backward  # for a batch of gradients
                return dense(d_rows.float(), rows.at, shape[0], skipped, False), None, None
            into = sums.find(ctx, 0, ctx.source)
            if (split := into.in_24_bits()) is not None:
                _add_in_24_bits(split, rows.at, d_rows, padding)
                return None, None, None
            total, grad = into.in_any_dtype(), None
            if total is None:
                blank = d_out.new_empty(shape)
                total = grad = (in_huge_pages(blank) if blank.is_cpu else blank).zero_()
            untouched = None if padding is None else total[padding].clone()
            indexing.add(total, rows, d_rows)
            if untouched is not None:
                total[padding] = untouched
        return grad, None, None


def _add_in_24_bits(total: sums.Split, index: Tensor, d_rows: Tensor, padding: int | None) -> None:
    count = max(1, devices.piece(index.device) // d_rows.shape[1])
    for some, values in zip(index.split(count), d_rows.split(count), strict=True):
        if padding is not None:
            values = values.masked_fill((some == padding % len(total.high))[:, None], 0)
        used, places = some.unique(return_inverse=True)
        high, low = total.high[used], total.low[used]
        wide = formats.read_master(high, low).index_add_(0, places, values.float())
        formats.write_master(high, low, wide)
        total.high[used], total.low[used] = high, low
