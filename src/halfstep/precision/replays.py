"""Have a checkpoint run its function again as it first did: under the policy, or without it.

A checkpoint on saved-tensor hooks hands what the replay saves to the nodes of the first run, by
position. The policy's operations save other tensors than torch's, so a replay that differs gives a
wrong gradient, and if the shapes happen to agree nothing says so.

A checkpoint that a mode has met is joined: its replay is faithful, which means that it starts with
the mode that it first had, or with none. All other code of a backward pass is under that pass's
mode, and only torch's cast cache tells where it came from. The cache is off under the policy, and a
stock checkpoint restores it.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep import internals
from halfstep.internals import mode_stack
from halfstep.internals.nodes import home_of
from halfstep.precision.cast_rules import Args, Kwargs
from halfstep.precision.flags import Flags
from halfstep.wrappers import Layer, Order, layers_of

# These make a new pack hook for each call.
_FRESH_HOOKS = (torch.utils.checkpoint.__name__, "halfstep.memory")
_KNOWN_HOOKS = ("torch.", "halfstep.")
_OUTER_HOOK = "halfstep.outer_pack_hook"  # the one that was on as the policy or the backward began
_UNPACKING = "halfstep.hooks_at_unpacking"
_FAITHFUL = "halfstep.replay_is_faithful"


class Replays:
    """Joins a mode to the checkpoints that begin under it.

    Attributes:
        unpacking: The joined unpack hooks that are running, on any thread.
    """

    def __init__(self, flags: Flags) -> None:
        self.flags, self.unpacking = flags, list[object]()
        self._joined: Callable[[], object] = _nothing

    def admit(self, mode: TorchFunctionMode, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call may take its rule. If so, it will in a replay too."""
        if internals.may_be_in_checkpoint():
            if _is_from_outside():
                return False
            if not is_beyond_policy() and (unpack := self._join(mode)) is not None:
                unpack.note(self.flags.kind_of(args, kwargs))
        return True

    def hand_over(self, mode: TorchFunctionMode) -> AbstractContextManager[object]:
        """Around a module, or another run, that changes the mode or its flags."""
        if not internals.may_be_in_checkpoint() or (unpack := self._join(mode)) is None:
            return nullcontext()
        unpack.note(self.flags.kinds[self.flags.accelerated])
        return beginning(is_faithful=bool(internals.scoped_value(_FAITHFUL)))

    def _join(self, mode: TorchFunctionMode) -> "_Unpack | None":
        """Searching the stack is slow, so it is done once for each checkpoint or region."""
        # A reentrant checkpoint has no hooks of its own, and switches grad mode off.
        hooks = internals.saved_tensor_hooks() if torch.is_grad_enabled() else None
        if hooks is None or self._joined() is not hooks[0]:
            join_replays(mode)
            if hooks is not None and home_of(hooks[0]).startswith(_FRESH_HOOKS):
                self._joined = weakref.ref(hooks[0])
            elif hooks is not None and is_foreign(hooks[0]) and _is_new(hooks[0]):
                if not isinstance(unpack := hooks[1], _Unpack):
                    internals.replace_unpack_hook(unpack := _Unpack(mode, self, unpack))
                return unpack
        return None


class _Unpack:
    """Somebody else's unpack hook, which may run a function again and restore nothing."""

    def __init__(self, mode: TorchFunctionMode, replays: Replays, hook: Callable[[Any], Tensor]):
        self._mode, self._hook = mode, hook
        self._flags, self._running = replays.flags, replays.unpacking
        self._dtype: torch.dtype | None = None  # in which that function began; None: casts off
        self._depth = math.inf

    def note(self, kind: str) -> None:
        """At a call. The one within the fewest autocast blocks has the flags of the beginning."""
        torch.autocast_increment_nesting()
        if (depth := torch.autocast_decrement_nesting()) < self._depth:
            self._depth, self._dtype = depth, self._flags.target("compute", kind)

    @internals.never_compiled
    def __call__(self, packed: Any) -> Tensor:
        flags = self._flags.computing_in(self._dtype or torch.float32)
        self._running.append(self)
        try:
            with flags, internals.scoping(_UNPACKING, [internals.saved_tensor_hooks()]):
                return replay_under(type(self._mode), self._mode, self._hook, packed)
        finally:
            self._running.remove(self)


def only_unpacks() -> bool:
    """Whether this is an unpack hook's own arithmetic. A replay would have put on new hooks."""
    before = internals.scoped_value(_UNPACKING)
    return before is not None and before == [internals.saved_tensor_hooks()]


def is_foreign(pack: object) -> bool:
    """Whether it may be the hook of a checkpoint that `join_replays` does not find."""
    return not home_of(pack).startswith(_KNOWN_HOOKS)


def join_replays(mode: TorchFunctionMode, *, is_on: bool = True) -> None:
    """Have the stock checkpoints around this call replay with the mode, or with none of its class.

    One that has been joined stays as it is, since it began before this call.
    """
    for holder, name in internals.checkpoint_replays():
        replay = getattr(holder, name)
        if getattr(replay, "func", None) is replay_under and replay.args[0] is type(mode):
            break
        joined = functools.partial(replay_under, type(mode), mode if is_on else None, replay)
        setattr(holder, name, joined)


def replay_under(kind: type, mode: Any, function: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        stack.enter_context(internals.scoping(_FAITHFUL, True))
        if internals.top_function_mode(kind) is not mode:
            stack.enter_context(mode or _without(kind))
        return function(*args)


@contextmanager
def _without(kind: type) -> Iterator[None]:
    def replace_all(modes: list[Any]) -> None:
        for _ in range(mode_stack.depth()):
            mode_stack.pop()
        for mode in modes:
            mode_stack.push(mode)

    before = list(map(mode_stack.mode_at, range(mode_stack.depth())))
    try:
        replace_all([mode for mode in before if not isinstance(mode, kind)])
        yield
    finally:
        replace_all(before)


def entering_policy(mode: TorchFunctionMode) -> AbstractContextManager[object]:
    """Around an outermost call."""
    if internals.may_be_in_checkpoint():
        join_replays(mode, is_on=False)
    elif not internals.in_backward():
        return nullcontext()
    return beginning(is_faithful=True)


@contextmanager
def beginning(*, is_faithful: bool) -> Iterator[None]:
    """Around the policy, or a backward. The hooks that are on now belong to no replay within."""
    with ExitStack() as stack:
        if (hooks := internals.saved_tensor_hooks()) is not None:
            stack.enter_context(internals.scoping(_OUTER_HOOK, hooks[0]))
        if is_faithful or internals.scoped_value(_FAITHFUL):
            stack.enter_context(internals.scoping(_FAITHFUL, is_faithful))
        yield


def has_backwards_mode() -> bool:
    """Whether any mode that is on has come with a backward pass, and so says nothing."""
    return internals.in_backward() and not internals.scoped_value(_FAITHFUL)


def is_beyond_policy() -> bool:
    """Whether this is code of a backward pass, or what that replays from outside the policy."""
    if not has_backwards_mode():
        return False
    pack, _ = internals.saved_tensor_hooks() or (None, None)
    return torch.is_autocast_cache_enabled() or bool(pack and is_foreign(pack) and _is_new(pack))


def _is_from_outside() -> bool:
    """Whether a checkpoint on hooks is at work on code that did not begin under the policy."""
    hooks = internals.saved_tensor_hooks()
    if hooks is None or not has_backwards_mode() or not _is_new(hooks[0]):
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
