"""Torch's operations on lists of tensors, which take a GPU one launch for many of them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """As `target.copy_(source)` for each pair."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
