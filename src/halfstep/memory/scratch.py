"""The memory that torch's CPU kernels take for themselves, and that no tensor shows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def recurrent_workspace(input: Tensor, output: Tensor) -> int:
    return output.numel() * (8 * output.element_size() + 32)


def of_operation(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> int:
    return 0
