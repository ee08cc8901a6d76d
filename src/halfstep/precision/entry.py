"""Enter the policy whenever a module is called, from wherever."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import ParametrizationList

from halfstep import internals
from halfstep.internals import mode_stack
from halfstep.internals.tracing import deepen_stack
from halfstep.precision.flags import traces_replay_from_outside
from halfstep.precision.mode import CastMode, active_mode
from halfstep.precision.outputs import Outputs
from halfstep.precision.replays import has_backwards_mode, is_beyond_policy
from halfstep.tensors import HALF
from halfstep.wrappers import Layer, Order

_EDITED = (
    "A module that the policy keeps in fp32 has edited its 16-bit input in place, which cannot be "
    "carried back under torch.compile. Have it edit a clone, or set inplace=False."
)


class PolicyEntry(Layer):
    """Runs a method of a module under the policy, computing in `dtype`.

    A `boundary` has a dtype of its own. Any other module follows its caller, who may have
    switched casts off.
    """

    order = Order.POLICY

    def __init__(self, mode: CastMode, dtype: torch.dtype, *, root: bool, boundary: bool) -> None:
        self.mode, self.dtype, self.root, self.boundary = mode, dtype, root, boundary
        self._only_follows, self._outputs = not (root or boundary), Outputs()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The commonest call, by a module that is already under the policy, the short way.
        if self._only_follows and not (is_dynamo_compiling() or torch.is_autocast_cache_enabled()):
            depth = mode_stack.depth()
            if depth and mode_stack.mode_at(depth - 1) is self.mode:
                return self.inner(*args, **kwargs)
        active = active_mode()
        if has_backwards_mode():  # a replay, with the flags of the place where it was recorded
            outermost = is_beyond_policy()
            follows = not (outermost or self.root)
        elif traces_replay_from_outside():
            outermost, follows = True, False
        else:
            outermost = active is None
            follows = active is self.mode
        if follows and not self.boundary:
            if active is self.mode:
                return self.inner(*args, **kwargs)
            with self.mode:
                return self.inner(*args, **kwargs)
        caller = None if outermost else active
        if outermost and not torch.compiler.is_compiling():
            self._outputs.check_edits()
        if active is self.mode:
            result = self._call_in_dtype(args, kwargs, caller)
        else:
            if not torch.compiler.is_compiling():
                self.mode.flags.locate()
            with self.mode:
                result = self._call_in_dtype(args, kwargs, caller)
        return self._widened(result, args, kwargs) if outermost else result

    def _call_in_dtype(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: CastMode | None
    ) -> Any:
        def call() -> Any:
            if self.dtype in HALF:
                return self.inner(*args, **kwargs)
            return _call_in_fp32(self.inner, args, kwargs)

        if is_dynamo_compiling():
            deepen_stack()
        if torch.compiler.is_compiling():
            return self.mode.flags.traced_call(self.dtype, call)
        with self.mode.entering(caller), self.mode.flags.computing_in(self.dtype):
            return call()

    def _widened(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.wrapper.module, ParametrizationList):  # it makes a weight, not an output
            return result
        given = [item for item in (*args, *kwargs.values()) if not isinstance(item, Tensor)]
        is_call = self.wrapper.name in ("forward", internals.CALL_METHOD)
        return self._outputs.widened(result, given, None if is_call else self.wrapper.module)


class Fp32Entry(PolicyEntry):
    """For a run that casts nothing: it has only to keep another run's policy out."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        casting = active_mode() is not None or has_backwards_mode()
        if casting and not torch.is_autocast_cache_enabled():
            return super().__call__(*args, **kwargs)
        return self.inner(*args, **kwargs)


def _call_in_fp32(method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Widen the tensor arguments, so that sums between operations are in fp32 too."""
    copies: list[tuple[Tensor, Tensor, int]] = []

    def widen(value: Any) -> Any:
        if type(value) is tuple:  # lists and dicts may be caches, which must keep their identity
            return tuple(map(widen, value))
        if not isinstance(value, Tensor) or value.dtype not in HALF:
            return value
        for original, wide, _ in copies:
            if original is value:
                return wide
        with torch.inference_mode(False), torch.set_grad_enabled(tracking):
            wide = value.float()  # an inference tensor would not count its edits
        copies.append((value, wide, 0 if compiling else internals.version(wide)))
        return wide

    tracking, compiling = torch.is_grad_enabled(), torch.compiler.is_compiling()
    result = method(*widen(args), **{key: widen(value) for key, value in kwargs.items()})
    for original, wide, version in copies:
        if compiling:  # where edits are not counted
            internals.assert_later(((wide == original) | original.isnan()).all(), _EDITED)
        elif internals.version(wide) != version:
            original.copy_(wide)
    return result
