"""Send the smooth activation functions of large tensors to our own operation."""

from typing import Any

import torch

from halfstep import internals
from halfstep.ops.activations import activation
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import HALF

_FORMS = {
    ("gelu",): "gelu",
    ("gelu", ("approximate", "none")): "gelu",
    ("gelu", ("approximate", "tanh")): "gelu_tanh",
    ("silu", ("inplace", False)): "silu",
    ("mish", ("inplace", False)): "mish",
}
_LEAST = 1 << 17  # elements; fewer do not repay the Python


def is_left_to_torch(args: Args, kwargs: Kwargs) -> bool:
    """The quick test, for a shortcut."""
    input = args[0] if len(args) == 1 else None
    is_half = type(input) is torch.Tensor and input.is_cpu and input.dtype in HALF
    return not (is_half and input.numel() >= _LEAST)  # type: ignore[union-attr]


class ActivationRules:
    """The cast rule of `table.ACTIVATIONS`, which follow their inputs."""

    def __init__(self, fast_paths: FastPaths) -> None:
        self._fast_paths = fast_paths

    def rule(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        if dtype is not None:  # the policy names this operation
            return cast_rules.plain(func, args, kwargs, dtype, native)
        if internals.needs_stock_operations() or is_left_to_torch(args, kwargs):
            return func(*args, **kwargs)
        name = _FORMS.get((func.__name__, *kwargs.items()))
        input, paths = args[0], self._fast_paths
        if not paths.takes("activation", self._obstacle(input, name)):
            return func(*args, **kwargs)
        return activation(input, name, paths.kernels.operation("activations"))

    def _obstacle(self, input: torch.Tensor, name: str | None) -> str | None:
        if name is None:
            return "in place, or with options"
        is_dense = internals.are_plain_on_cpu([input], HALF) and (
            input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
        )
        if not is_dense:
            return "not contiguous"
        return None if self._fast_paths.suits_cpu else "another kind of CPU"
