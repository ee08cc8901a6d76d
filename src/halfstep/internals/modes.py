"""The private calls into torch function modes and the dispatcher."""

import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.internals.assumptions import broken

_C: Any = torch._C
disable_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
disable_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
has_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def top_function_mode(kind: type) -> Any:
    """The innermost active torch function mode of this class, or None."""
    for index in range(_C._len_torch_function_stack() - 1, -1, -1):
        mode: TorchFunctionMode = _C._get_function_stack_at(index)
        if isinstance(mode, kind):
            return mode
    return None


def top_dispatch_mode(kind: type) -> Any:
    for index in range(_C._len_torch_dispatch_stack() - 1, -1, -1):
        if isinstance(mode := _C._get_dispatch_stack_at(index), kind):
            return mode
    return None


def see_through(function: Any) -> Callable[..., Any]:
    """A copy of a Python-level torch function that runs its body under the active mode.

    The original hands itself to the mode, which is then off for all that the body calls.
    `torch.overrides.redispatch_function` can replace this once the oldest torch we serve has it.
    """
    if "has_torch_function" not in function.__code__.co_names:
        raise broken(f"{function.__name__} itself asks has_torch_function")
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class QuickDispatchMode(TorchDispatchMode):
    """Without torch's own guard: its `__torch_dispatch__` must be `never_compiled`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def direct_call(operation: Any) -> Any:
    """What an operator's `__call__` passes its arguments on to."""
    return operation._op if type(operation) is torch._ops.OpOverload else operation


def unfused_attention(**named: Any) -> Any:
    """The math back end, without switching it on for the other threads as `sdpa_kernel` would."""
    return torch._scaled_dot_product_attention_math(**named)[0]


def schema(operation: Any) -> Any:
    return operation._schema
