"""Have a checkpoint run its function again as it first did: under the policy, or without it.

A checkpoint on saved-tensor hooks hands what the replay saves to the nodes of the first run, by
position. The policy's operations save other tensors than torch's, so a replay that differs gives a
wrong gradient, and if the shapes happen to agree nothing says so. Torch's cast cache tells the two
kinds of code apart: it is off under the policy, and a stock checkpoint restores it.
"""

import functools
import weakref
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep import internals
from halfstep.precision.cast_rules import Args, Kwargs
from halfstep.precision.flags import Flags

# These make a new pack hook for each call.
_FRESH_HOOKS = (torch.utils.checkpoint.__name__, "halfstep.memory")
_KNOWN_HOOKS = ("torch.", "halfstep.")
_OUTER_HOOK = "halfstep.outer_pack_hook"  # the one that was on as the policy or the backward began


class Replays:
    """Joins a mode to the checkpoints that begin under it."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._joined: Callable[[], object] = _nothing

    def join(self, mode: TorchFunctionMode, args: Args, kwargs: Kwargs) -> None:
        """At a call that takes its rule. The slow search of the stack is made once for each."""
        # A reentrant checkpoint has no hooks of its own, and switches grad mode off.
        hooks = internals.saved_tensor_hooks() if torch.is_grad_enabled() else None
        if hooks is None:
            return join_replays(mode)
        pack, unpack = hooks
        if self._joined() is pack:
            return
        join_replays(mode)
        if _home_of(pack).startswith(_FRESH_HOOKS):
            self._joined = weakref.ref(pack)
        elif is_foreign(pack) and _is_new(pack):
            if not isinstance(unpack, _Unpack):
                internals.replace_unpack_hook(unpack := _Unpack(mode, self._flags, unpack))
            dtype = self._flags.target("compute", self._flags.kind_of(args, kwargs))
            unpack.dtype = unpack.dtype or dtype


class _Unpack:
    """Somebody else's unpack hook, which may run a function again and restore nothing.

    Attributes:
        dtype: What that function first computed in. None: it never had casts on.
    """

    def __init__(self, mode: TorchFunctionMode, flags: Flags, hook: Callable[[Any], Tensor]):
        self._mode, self._flags, self._hook = mode, flags, hook
        self.dtype: torch.dtype | None = None

    @internals.never_compiled
    def __call__(self, packed: Any) -> Tensor:
        with self._flags.computing_in(self.dtype or torch.float32):
            return replay_under(self._mode, self._hook, packed)


def is_foreign(pack: object) -> bool:
    """Whether it may be the hook of a checkpoint that `join_replays` does not find."""
    return not _home_of(pack).startswith(_KNOWN_HOOKS)


def _home_of(hook: object) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def join_replays(mode: TorchFunctionMode, but: Container[object] = ()) -> None:
    """Have the stock checkpoints around this call replay under the mode, in any backward."""
    for holder, name in internals.checkpoint_replays():
        if holder in but:
            break
        replay = getattr(holder, name)
        if getattr(replay, "func", None) is replay_under and type(replay.args[0]) is type(mode):
            break
        setattr(holder, name, functools.partial(replay_under, mode, replay))


def replay_under(mode: TorchFunctionMode, function: Callable[..., Any], *args: Any) -> Any:
    with mode if internals.top_function_mode(type(mode)) is None else nullcontext():
        return function(*args)


@internals.never_compiled
def entering_policy() -> AbstractContextManager[object]:
    """Around an outermost call, before it sets the flags."""
    if internals.may_be_in_checkpoint() and not torch.is_autocast_cache_enabled():
        internals.replay_with_cast_cache()  # the caller's autocast has it off
    return past_outer_hooks()


def past_outer_hooks() -> AbstractContextManager[object]:
    """Around the policy, or a backward: the hooks that are on now belong to no replay within."""
    hooks = internals.saved_tensor_hooks()
    return nullcontext() if hooks is None else internals.scoping(_OUTER_HOOK, hooks[0])


def is_from_outside() -> bool:
    """Whether a checkpoint on hooks is at work on code that did not begin under the policy."""
    if (hooks := internals.saved_tensor_hooks()) is None:
        return False
    frame = internals.replaying_checkpoint()
    if torch.is_autocast_cache_enabled():  # another's replay can begin one in backward, too
        return bool(frame or internals.in_backward()) and _is_new(hooks[0])
    if frame is None:
        return False
    # The caller's own autocast has the cache off, unless the mode has joined this checkpoint.
    # It cannot join one that hooks have put around a module.
    function = internals.checkpointed_by(frame)
    return not (getattr(function, "func", None) is replay_under or isinstance(function, nn.Module))


def _is_new(pack: object) -> bool:
    return pack is not internals.scoped_value(_OUTER_HOOK)


def _nothing() -> None:
    return None
