"""Have a checkpoint run its function again as it first did: under the policy, or without it.

A checkpoint on saved-tensor hooks hands what the replay saves to the nodes of the first run, by
position. The policy's operations save other tensors than torch's, so a replay that differs gives a
wrong gradient, and if the shapes happen to agree nothing says so.

A checkpoint that begins under the policy is joined: its replay enters the policy again. For other
code in a backward pass, torch's cast cache tells. It is off under the policy, and a stock
checkpoint restores it. That alone would not do: `torch.autocast` as a decorator switches it on.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep import internals
from halfstep.precision.cast_rules import Args, Kwargs
from halfstep.precision.flags import Flags
from halfstep.wrappers import Layer, Order, layers_of

# These make a new pack hook for each call.
_FRESH_HOOKS = (torch.utils.checkpoint.__name__, "halfstep.memory")
_KNOWN_HOOKS = ("torch.", "halfstep.")
_OUTER_HOOK = "halfstep.outer_pack_hook"  # the one that was on as the policy or the backward began
_INSIDE = "halfstep.replays_under_policy"
_LEFT_OUT = "halfstep_began_outside"  # on a stock checkpoint


class Replays:
    """Joins a mode to the checkpoints that begin under it."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._joined: Callable[[], object] = _nothing

    def admit(self, mode: TorchFunctionMode, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call may take its rule. If so, it will in a replay too."""
        if internals.may_be_in_checkpoint():
            if _is_from_outside():
                return False
            if not is_beyond_policy():
                self._join(mode, args, kwargs)
        return True

    def _join(self, mode: TorchFunctionMode, args: Args, kwargs: Kwargs) -> None:
        """Searching the stack is slow, so it is done once for each checkpoint or region."""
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


def join_replays(mode: TorchFunctionMode) -> None:
    """Have the stock checkpoints that began under the mode replay under it, in any backward."""
    for holder, name in internals.checkpoint_replays():
        replay = getattr(holder, name)
        is_joined = getattr(replay, "func", None) is replay_under
        if hasattr(holder, _LEFT_OUT) or (is_joined and type(replay.args[0]) is type(mode)):
            break
        setattr(holder, name, functools.partial(replay_under, mode, replay))


def leave_out_checkpoints() -> None:
    """As a mode is entered: those around it run their other code without it, in a replay too."""
    for holder, _ in internals.checkpoint_replays():
        setattr(holder, _LEFT_OUT, True)


def replay_under(mode: TorchFunctionMode, function: Callable[..., Any], *args: Any) -> Any:
    is_on = internals.top_function_mode(type(mode)) is not None
    with nullcontext() if is_on else mode, internals.scoping(_INSIDE, True):
        return function(*args)


@internals.never_compiled
def entering_policy() -> AbstractContextManager[object]:
    """Around an outermost call, before it sets the flags."""
    if internals.may_be_in_checkpoint():
        leave_out_checkpoints()
        internals.replay_with_cast_cache()  # the caller's own autocast may have it off
    elif not internals.in_backward():
        return nullcontext()
    return beginning(inside=True)


@contextmanager
def beginning(*, inside: bool) -> Iterator[None]:
    """Around the policy, or a backward. The hooks that are on now belong to no replay within."""
    with ExitStack() as stack:
        if (hooks := internals.saved_tensor_hooks()) is not None:
            stack.enter_context(internals.scoping(_OUTER_HOOK, hooks[0]))
        if inside or internals.scoped_value(_INSIDE):
            stack.enter_context(internals.scoping(_INSIDE, inside))
        yield


def is_beyond_policy() -> bool:
    """Whether this is code of a backward pass, or what that replays from outside the policy."""
    is_cached = torch.is_autocast_cache_enabled()
    return is_cached and internals.in_backward() and not internals.scoped_value(_INSIDE)


def _is_from_outside() -> bool:
    """Whether a checkpoint on hooks is at work on code that did not begin under the policy."""
    hooks = internals.saved_tensor_hooks()
    if hooks is None or internals.scoped_value(_INSIDE) or not _is_new(hooks[0]):
        return False
    if (frame := internals.replaying_checkpoint()) is None:
        return is_beyond_policy()
    function = internals.checkpointed_by(frame)  # hooks can put one around a module, unseen
    layers = layers_of(function, Layer) if isinstance(function, nn.Module) else ()
    return not any(layer.order is Order.POLICY for layer in layers)


def _is_new(pack: object) -> bool:
    return pack is not internals.scoped_value(_OUTER_HOOK)


def _nothing() -> None:
    return None
