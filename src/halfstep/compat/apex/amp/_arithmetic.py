"""Give fp16 matrix work on the CPU to the core's wide arithmetic. No result changes its dtype."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from halfstep import _torch
from halfstep.compat.apex.amp._switch import disable_casts
from halfstep.ops.casts import operands
from halfstep.precision import rules, table
from halfstep.precision.mode import _native_dtypes

RULES: dict[str, rules.Rule] = {
    **dict.fromkeys((*table.MATRIX, *table.PRODUCTS, "__matmul__"), rules.matrix),
    **dict.fromkeys(table.RECURRENT, rules.recurrent),
    **dict.fromkeys(table.ATTENTION, rules.attention),
}


def is_emulated() -> bool:
    """Whether this CPU would multiply fp16 matrices many times slower than fp32 ones."""
    return torch.float16 not in _native_dtypes()


def applies(rule: rules.Rule, args: Any, kwargs: dict[str, Any]) -> bool:
    """Only to calls that are wholly fp16, so that a mixture still fails as it does in torch."""
    if rule is rules.attention:  # its mask may be wider
        args, kwargs = args[:3], {k: v for k, v in kwargs.items() if k != "attn_mask"}
    floats = [t for t in operands((*args, *kwargs.values())) if t.is_floating_point()]
    return bool(floats) and all(t.dtype is torch.float16 and t.is_cpu for t in floats)


def call_wide(rule: rules.Rule, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return rule(func, args, kwargs, torch.float16, frozenset())


@functools.cache
def _rules_by_function() -> dict[Any, rules.Rule]:
    return {inspect.unwrap(f): rule for name, rule in RULES.items() for f in table.spellings(name)}


class WideMode(TorchFunctionMode):
    """For fp16 models, which O1's patches do not serve."""

    def __init__(self) -> None:
        super().__init__()
        self._rules = _rules_by_function()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = self._rules.get(func)
        if rule is not None and applies(rule, args, kwargs):
            if _torch.may_be_in_checkpoint():
                _join_replays()
            with disable_casts():  # O1 may still be on, and would narrow what we widen
                return call_wide(rule, func, args, kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return _torch.see_through(func)(*args, **kwargs)
        return func(*args, **kwargs)


def _join_replays() -> None:
    """The stock checkpoints around this call must replay it with the same arithmetic."""
    for holder, name in _torch.checkpoint_replays():
        replay = getattr(holder, name)
        if getattr(replay, "func", None) is _replay:
            break
        setattr(holder, name, functools.partial(_replay, replay))


def _replay(function: Callable[..., Any], *args: Any) -> Any:
    with wide_arithmetic(True):
        return function(*args)


def wide_arithmetic(wanted: bool) -> AbstractContextManager[Any]:
    if wanted and _torch.top_function_mode(WideMode) is None:
        return WideMode()
    return nullcontext()
