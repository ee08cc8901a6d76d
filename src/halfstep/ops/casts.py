"""Cast the floating operands of a call. No cast is cached.

A cached cast would go stale when a weight is edited, and would sum the gradients of its uses in 16
bits.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.tensors import CASTABLE


def cast(value: Any, dtype: torch.dtype) -> Any:
    """A tensor, or a list or tuple of them."""
    if isinstance(value, Tensor):
        current = value.dtype
        # By keyword, which spares torch trying the other overloads.
        return value.to(dtype=dtype) if current is not dtype and current in CASTABLE else value
    if type(value) in (tuple, list):
        return type(value)([cast(item, dtype) for item in value])
    return value


def cast_call(
    args: Iterable[Any], kwargs: dict[str, Any], dtype: torch.dtype
) -> tuple[list[Any], dict[str, Any]]:
    named = {key: cast(value, dtype) for key, value in kwargs.items()} if kwargs else kwargs
    return [cast(item, dtype) for item in args], named


def operands(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (tuple, list):
            yield from operands(value)


def widest(args: Iterable[Any], kwargs: dict[str, Any]) -> torch.dtype:
    """The dtype that the castable operands share, or fp32 if they differ."""
    found = {t.dtype for t in operands((*args, *kwargs.values())) if t.dtype in CASTABLE}
    return found.pop() if len(found) == 1 else torch.float32
