"""Recognise the common calls for which torch, with its own autocast, does what the table says.

Such a call skips its cast rule. On a GPU a step of small kernels waits for Python, and a rule costs
more than a launch. A shortcut changes no result, so any call may take the rule instead.
"""

from collections.abc import Callable, Sized
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep import devices
from halfstep.ops.sums import LARGE_ON_DEVICE
from halfstep.precision import cast_rules, probabilities, table
from halfstep.precision.activation_rules import is_left_to_torch
from halfstep.precision.cast_rules import Args, Kwargs
from halfstep.precision.head_rules import LEAST_CLASSES
from halfstep.tensors import CASTABLE, HALF

Shortcut = Callable[[Args, Kwargs], bool]

_PLAIN = (Tensor, nn.Parameter)
_BASIC = frozenset((int, slice, type(None), type(...)))
# Of the table's fp32 row, those that no autocast casts down, and those that CUDA's casts up.
_LEFT_IN_FP32 = ("pow", "square", "rsqrt", "exp", "log", "sum", "mean", "softmax", "log_softmax")
_WIDENED = ("layer_norm", "group_norm")


def _is_in_fp32(args: Args, kwargs: Kwargs) -> bool:
    if not args or type(args[0]) is not Tensor or args[0].dtype is not torch.float32:
        return False
    if len(args) > 1 and isinstance(args[1], Tensor):
        return False
    return not kwargs or ("out" not in kwargs and "exponent" not in kwargs)


def _is_a_slice(args: Args, kwargs: Kwargs) -> bool:
    index = args[1]
    return type(args[0]) is Tensor and (
        _BASIC.issuperset(map(type, index)) if type(index) is tuple else type(index) in _BASIC
    )


def _joins_equals(args: Args, kwargs: Kwargs) -> bool:
    if not args or type(args[0]) not in (tuple, list) or not args[0] or "out" in kwargs:
        return False
    first = args[0][0]
    for each in args[0]:
        if type(each) is not Tensor or each.dtype is not first.dtype:
            return False
    return not first.is_cpu or first.dtype not in HALF  # its autocast refuses the other 16 bits


class Shortcuts:
    """The tests, by function, for one policy.

    Args:
        kind: The accelerator, or else the CPU.
        saturated: The results of saturating functions, which a product must not keep.
    """

    def __init__(self, kind: str, saturated: Sized) -> None:
        self._kind, self._saturated = kind, saturated
        self.by_name: dict[str, Shortcut] = {
            **dict.fromkeys(_LEFT_IN_FP32, _is_in_fp32),
            **dict.fromkeys(("cat", "stack"), _joins_equals),
            **dict.fromkeys(table.ACTIVATIONS, is_left_to_torch),
            **dict.fromkeys(table.RANGES, lambda _, kwargs: kwargs.get("dtype") not in HALF),
            "__getitem__": _is_a_slice,
        }
        if devices.has_known_autocast(kind):
            self.by_name |= dict.fromkeys(_WIDENED, self._widens)
            self.by_name |= dict.fromkeys(("conv1d", "conv2d"), self._convolves)
            self.by_name |= dict.fromkeys(("matmul", "bmm"), self._multiplies)
            self.by_name |= dict.fromkeys(table.ATTENTION, self._attends)
            self.by_name[F.linear.__name__] = self._projects

    def _is_cast(self, first: Any, second: Any) -> bool:
        """Whether these are ordinary tensors that the accelerator's autocast is about to cast."""
        return (
            type(first) is Tensor
            and type(second) in _PLAIN
            and first.dtype in CASTABLE
            and second.dtype in CASTABLE
            and first.layout is second.layout is torch.strided
            and first.get_device() >= 0
            and not first.is_nested
            and torch.is_autocast_enabled(self._kind)
            and not torch.is_autocast_cache_enabled()
            and not (self._saturated and torch.float32 in (first.dtype, second.dtype))
        )

    def _convolves(self, args: Args, kwargs: Kwargs) -> bool:
        return len(args) > 1 and self._is_cast(args[0], args[1])

    def _projects(self, args: Args, kwargs: Kwargs) -> bool:
        if kwargs or len(args) < 2 or not self._is_cast(args[0], args[1]):
            return False
        shape = args[1].shape
        # A head, or a weight that adds straight into its gradient, gains more from its rule.
        return len(shape) == 2 and shape[0] < LEAST_CLASSES and shape.numel() <= LARGE_ON_DEVICE

    def _multiplies(self, args: Args, kwargs: Kwargs) -> bool:
        """Of two batches, as in attention. An outer product may have to stay in fp32."""
        if kwargs or len(args) != 2 or not self._is_cast(*args):
            return False
        left, right = args[0].shape, args[1].shape
        batched = len(left) > 2 and len(right) > 2 and left[-1] > 1 and right[-1] > 1
        return batched and probabilities.saved_in_fp32(args[0]) is None

    def _attends(self, args: Args, kwargs: Kwargs) -> bool:
        if len(args) < 3 or not self._is_cast(args[0], args[1]):
            return False
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        return (mask is None or mask.dtype is torch.bool) and not self._saturated

    def _widens(self, args: Args, kwargs: Kwargs) -> bool:
        return (
            bool(args) and self._is_cast(args[0], args[0]) and not cast_rules.is_large_half(args[0])
        )
