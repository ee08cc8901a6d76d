"""Warn where a call gets 16-bit values whose rounding it magnifies, and no cast can help."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import devices, errors, internals
from halfstep.devices.late import Readings
from halfstep.precision import table
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Rule, Target
from halfstep.tensors import HALF, dtype_name

# Reading values takes time, so few calls are read. A prime meets every layer in turn.
_FIRST_CALLS, _THEN_EVERY = 16, 1009
_SAMPLE = 4096
_KEEP = "in fp32 with `halfstep.Policy(modules=...)`."


Check = Callable[[Tensor, float], bool]  # of some values, and their dtype's epsilon


def _coarse_weights(values: Tensor, eps: float) -> bool:
    return bool(values.abs().max() * eps >= 1 / 64)


def _coarse_angles(values: Tensor, eps: float) -> bool:
    return bool((values.abs() * eps >= 1 / 8).float().mean() > 0.01)


def _rounded_progression(values: Tensor, eps: float) -> bool:
    """Evenly spaced but for their rounding, as the logarithms of sinusoids' frequencies are."""
    low, high = map(float, values.aminmax())
    spans_wavelengths = math.log(500) < high - low < math.log(2e6)
    if len(values) < 8 or not spans_wavelengths or values.equal(values.round()):
        return False
    even = torch.linspace(low, high, len(values), device=values.device)
    return bool(1 / 64 < (values.sort().values - even).abs().max() / (eps * max(-low, high)) < 2)


def _saturates(function: Func) -> Check:
    def check(values: Tensor, eps: float) -> bool:
        gap = 1 - function(values).abs()
        return bool(((gap > 0) & (gap < eps)).float().mean() > 0.05)

    return check


_ANGLES = (
    _coarse_angles,
    "gets {dtype} angles so large that they are off by 0.06 radians or more. Keep the module that "
    f"computes the angles {_KEEP}",
)
_IN_PLACE = (
    "works in place on a {dtype} tensor, and many results round to 1 or nearly so, which spoils "
    "their gradients and any log(1 - p). Call it without the underscore, or keep its module "
    f"{_KEEP}"
)
_RANGE = (
    "{} is asked for {} values so close together that some become equal, as positions beyond 256 "
    f"do in bf16. Give it dtype=torch.float32, or keep its module {_KEEP}"
)
_CHECKS: dict[str, tuple[Check, str]] = {
    **dict.fromkeys(table.PERIODIC, _ANGLES),
    **dict.fromkeys(("sin_", "cos_"), _ANGLES),
    "exp": (
        _rounded_progression,
        "gets evenly spaced exponents that have been rounded to {dtype}. If it makes frequencies, "
        f"the angles of late positions are wrong. Keep its module {_KEEP}",
    ),
    "sigmoid_": (_saturates(torch.sigmoid), _IN_PLACE),
    "tanh_": (_saturates(torch.tanh), _IN_PLACE),
    "binary_cross_entropy": (
        lambda values, eps: bool((values == 1).any()),
        "gets {dtype} probabilities that have been rounded to 1, where its loss and gradient are "
        f"wrong. Use binary_cross_entropy_with_logits, or keep the module that makes them {_KEEP}",
    ),
}
WATCHED = tuple(dict.fromkeys((*_CHECKS, *sorted(table.AMPLIFYING))))


class RoundingWatch:
    """Reads the input of a few calls of each watched function, and warns once for each.

    Attributes:
        weights: The names of the parameters that lose bits by being stored in 16.
    """

    def __init__(self) -> None:
        self.weights: dict[int, str] = {}
        self._calls: Counter[str] = Counter()
        self._told: set[str] = set()
        self._unread = Readings()  # from a GPU, a sample is judged at a later call

    def around(self, name: str, rule: Rule) -> Rule:
        """The rule of the function `name`, after a look at its input."""

        def watched(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
            if args and getattr(args[0], "dtype", None) in HALF and not internals.is_transforming():
                with internals.disable_dispatch_modes():  # no tape records it
                    self._look(name, args[0])
            return rule(func, args, kwargs, dtype, native)

        return watched

    def range(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """The rule of `arange` and `linspace`. It makes the values again, on the host."""
        result = func(*args, **kwargs)
        if (
            not internals.is_transforming()
            and result.dtype in HALF
            and self._is_due(_RANGE, result)
        ):
            with internals.disable_dispatch_modes():
                options = {"dtype": torch.float64, "device": "cpu", "out": None}
                exact = func(*args, **{**kwargs, **options})
                if len(exact.to(result.dtype).unique()) < len(exact.unique()):
                    self._tell(_RANGE, _RANGE.format(func.__name__, dtype_name(result.dtype)))
        return result

    def _look(self, name: str, input: Tensor) -> None:
        base = internals.view_base(input)
        weight = self.weights.get(id(base)) if isinstance(base, nn.Parameter) else None
        is_harmed: Check
        if weight is not None and name in table.AMPLIFYING:
            subject, is_harmed, values = weight, _coarse_weights, self._sample(weight, input)
            message = (
                f"the parameter {weight!r} is stored in {dtype_name(input.dtype)} and goes into "
                f"{name}, which magnifies its rounding to about 1% or more. Use a '-mixed' "
                f"precision, or keep its module {_KEEP}"
            )
        elif name == "exp" and input.ndim != 1:  # an activation, and no table
            return
        elif name in _CHECKS and _CHECKS[name][1] not in self._told:
            (is_harmed, subject), values = _CHECKS[name], self._sample(name, input)
            message = f"{name} {subject.format(dtype=dtype_name(input.dtype))}"
        else:
            return
        if values is not None:
            eps = torch.finfo(input.dtype).eps
            self._unread.add(values, partial(self._judge, is_harmed, eps, subject, message))

    def _is_due(self, subject: str, tensor: Tensor) -> bool:
        if subject in self._told or internals.in_backward():
            return False
        if self._unread and not devices.is_capturing(tensor.device):
            self._unread.poll()
        calls = self._calls[subject] = self._calls[subject] + 1
        if calls > _FIRST_CALLS and calls % _THEN_EVERY:
            return False
        is_readable = internals.has_own_memory(tensor) and tensor.numel() > 0
        return is_readable and not (torch.jit.is_tracing() or devices.is_capturing(tensor.device))

    def _sample(self, subject: str, input: Tensor) -> Any:
        if not self._is_due(subject, input):
            return None
        count = input.numel()
        # A prime step, since a round one could meet one channel only.
        places = torch.arange(min(count, _SAMPLE), device=input.device) * 1_000_000_007 % count
        return input.detach().take(places).float()

    def _judge(
        self, is_harmed: Check, eps: float, subject: str, message: str, values: Tensor
    ) -> None:
        if subject not in self._told and is_harmed(values, eps):
            self._tell(subject, message)

    def _tell(self, subject: str, message: str) -> None:
        self._told.add(subject)
        errors.warn(f"{errors.ROUNDING}: {message}")
