"""Call a kernel so that the tape and other dispatch modes see one operation."""

from collections.abc import Callable
from typing import Any

import torch

from halfstep import internals


def call(name: str, kernel: Callable[..., Any], *args: Any) -> Any:
    """Through the dispatcher only if something watches: the trip costs as much as a small call."""
    if internals.has_dispatch_modes():
        return getattr(torch.ops.halfstep, name).default(*args)
    return kernel(*args)
