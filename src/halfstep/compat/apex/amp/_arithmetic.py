"""Give fp16 matrix work on the CPU to the core's wide arithmetic. No result changes its dtype."""

import functools
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from halfstep import internals
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.kernels.products import native_dtypes
from halfstep.ops import wide
from halfstep.ops.casts import cast, operands
from halfstep.precision import cast_rules, replays, table

RULES: dict[str, cast_rules.Rule] = {
    **dict.fromkeys((*table.MATRIX, *table.PRODUCTS, "__matmul__"), cast_rules.matrix),
    **dict.fromkeys(table.SERIAL, cast_rules.serial),
    **dict.fromkeys(table.RECURRENT, cast_rules.recurrent),
    **dict.fromkeys(table.ATTENTION, cast_rules.attention),
}


def is_emulated() -> bool:
    """Whether this CPU would multiply fp16 matrices many times slower than fp32 ones."""
    return torch.float16 not in native_dtypes()


def applies(rule: cast_rules.Rule, args: Any, kwargs: dict[str, Any]) -> bool:
    """Only to calls that are wholly fp16, so that a mixture still fails as it does in torch."""
    if rule is cast_rules.attention:  # its mask may be wider
        args, kwargs = args[:3], {k: v for k, v in kwargs.items() if k != "attn_mask"}
    floats = [t for t in operands((*args, *kwargs.values())) if t.is_floating_point()]
    return bool(floats) and all(t.dtype is torch.float16 and t.is_cpu for t in floats)


@functools.cache
def _rules_by_function() -> dict[Any, cast_rules.Rule]:
    # A GPU sums the gradients of these mostly in fp32, and a CPU would stall at 2,048 terms.
    rules = RULES | dict.fromkeys(table.LOOKUP, _look_up) | {"layer_norm": _widened}
    return {inspect.unwrap(f): rule for name, rule in rules.items() for f in table.spellings(name)}


def _look_up(func: Any, args: Any, kwargs: dict[str, Any], dtype: Any, native: Any) -> Any:
    if torch.compiler.is_compiling():  # it passes options by position, which the rule does not take
        return func(*args, **kwargs)
    return cast(cast_rules.lookup(func, args, kwargs, dtype, native), dtype)


def _widened(func: Any, args: Any, kwargs: dict[str, Any], dtype: Any, native: Any) -> Any:
    return wide.call(func, args, kwargs, dtype)


class WideMode(TorchFunctionMode):
    """Applies `RULES` in the `forward` of an fp16 model, which O1's patches do not serve."""

    def __init__(self) -> None:
        super().__init__()
        internals.check_checkpoints_show()
        self._rules = _rules_by_function()
        self._outer_pack = None
        if internals.may_be_in_checkpoint():
            replays.join_replays(self, is_on=False)  # the code around the model has no mode
            self._outer_pack, _ = internals.saved_tensor_hooks() or (None, None)

    @internals.never_compiled  # as the core's mode is, and for its reason
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = self._rules.get(func)
        if rule is not None and applies(rule, args, kwargs):
            if internals.may_be_in_checkpoint():
                self._join_replays()
            with disable_casts():  # O1 may still be on, and would narrow what we widen
                return rule(func, args, kwargs, torch.float16, frozenset())
        if func is F.multi_head_attention_forward:
            with self:
                return internals.see_through(func)(*args, **kwargs)
        return func(*args, **kwargs)

    def _join_replays(self) -> None:
        """Those of the checkpoints that have begun under the mode."""
        replays.join_replays(self)
        pack, unpack = internals.saved_tensor_hooks() or (None, None)
        is_joined = getattr(unpack, "func", None) is replays.replay_under
        if unpack and pack is not self._outer_pack and replays.is_foreign(pack) and not is_joined:
            joined = functools.partial(replays.replay_under, WideMode, self, unpack)
            internals.replace_unpack_hook(joined)


def wide_arithmetic(wanted: bool) -> AbstractContextManager[Any]:
    if wanted and internals.top_function_mode(WideMode) is None:
        return WideMode()
    return nullcontext()
