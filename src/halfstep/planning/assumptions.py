"""What a plan takes for granted where a shape depends on values that it does not have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

EVEN = (
    "Where the model chooses by computed scores, as a router of experts does, every choice is "
    "taken equally often. A router that favours a few experts can need more memory."
)
ALL_SET = "A mask that depends on computed values selects every element, which is the most it can."
DISTINCT = "Values that are not known all differ from one another, which needs the most memory."
DRAWN = "The model takes its way by random numbers, and this plan is for one draw of them."
UNROLLED = (
    "Recurrent layers run a step at a time, in fp32. Where cuDNN serves them, its buffers take the "
    "place of those tensors, and their size may differ."
)

_CHOOSERS = ("topk", "argmax", "argmin", "max.dim", "min.dim", "sort", "sort.stable", "multinomial")


def is_choice(name: str) -> bool:
    """Whether the operation gives indices along one dimension of its first operand."""
    return name in _CHOOSERS


def even_choices(name: str, args: Sequence[Any], like: Tensor) -> Tensor:
    """Such indices, laid out as `like`: each row goes on from where the last one stopped."""
    scores, place = args[0], 2 if name == "topk" else 1
    given = args[place] if len(args) > place and name != "multinomial" else -1
    if name.startswith("arg") and (len(args) == 1 or given is None):
        return torch.zeros(like.shape, dtype=torch.long, device="cpu")
    dim = given % max(scores.ndim, 1)
    count = scores.shape[dim] if scores.ndim else 1
    indices = torch.empty_strided(like.shape, like.stride(), dtype=torch.long, device="cpu")
    rows = indices.movedim(dim, -1) if like.ndim == scores.ndim > 0 else indices
    rows.copy_(torch.arange(rows.numel(), device="cpu").view(rows.shape))
    if name.startswith("sort") and rows.ndim:  # so that any first few columns are even too
        rows += torch.arange(rows[..., 0].numel(), device="cpu").view(*rows.shape[:-1], 1)
    return indices.remainder_(max(count, 1))


def largest_result(name: str, args: Sequence[Any]) -> tuple[Any, str] | None:
    """On the meta device, and its assumption. None if the values set no bound to its shape."""

    def blank(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    first = args[0]
    if name == "nonzero":
        return blank(first.numel(), first.ndim), ALL_SET
    if name == "masked_select":
        count = torch.broadcast_shapes(first.shape, args[1].shape).numel()
        return blank(count, dtype=first.dtype), ALL_SET
    if name in ("_unique2", "unique_consecutive"):
        values, counts = blank(first.numel(), dtype=first.dtype), blank(first.numel())
        return (values, torch.empty_like(first, dtype=torch.long, device="meta"), counts), DISTINCT
    return None
