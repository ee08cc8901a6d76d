"""Give an `autograd.Function` its saved tensors with their Python side, though hooks packed them.

Autograd wraps what an unpack hook returns in a new tensor, which has no attributes and no `.grad`.
It makes that tensor by `detach`, so a subclass can choose it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.internals.assumptions import assumption, trial_leaf

_C: Any = torch._C

# A weight itself, or the attributes of another tensor, which may then be freed.
Original = nn.Parameter | dict[str, Any]


def original_of(tensor: Tensor) -> Original | None:
    """For a pack hook. None for most, and for a subclass whose `detach` is its own."""
    kind = type(tensor)
    if kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return tensor if isinstance(tensor, nn.Parameter) else tensor.__dict__ or None


def running_function() -> type | None:
    """The `autograd.Function` whose backward is running, if it is one that is."""
    return getattr(_C._current_autograd_node(), "_forward_cls", None)


def resembling(data: Tensor, original: Original) -> Tensor:
    """For an unpack hook to return. The function gets `data`, sharing the original's attributes."""
    _check_likeness()
    with _C.DisableTorchFunction():
        carrier: Any = Tensor._make_subclass(_Carrier, data)
    carrier.data_and_original = data, original
    return carrier


class _Carrier(Tensor):
    """Lives only from an unpack hook to the `detach` that follows it."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.detach.default:  # another hook works on what ours gave it
            args, kwargs = tree_map_only(cls, lambda t: t.data_and_original[0], (args, kwargs))
            return func(*args, **(kwargs or {}))
        data, original = args[0].data_and_original
        is_weight, kind = isinstance(original, Tensor), original.__class__
        with _C.DisableTorchFunction():
            alias: Any = Tensor._make_subclass(_twin(kind) if is_weight else Tensor, data)
        alias.__dict__ = vars(original) if is_weight else original
        if is_weight:
            alias._original = original
        return alias


@functools.cache
def _twin(kind: type[nn.Parameter]) -> Any:
    """A subclass whose `.grad` and `.data` are those of another."""
    shared = {name: _forwarded(name) for name in ("grad", "data")}
    return type(kind.__name__, (kind,), {"__slots__": ("_original",), **shared})


def _forwarded(name: str) -> property:
    return property(
        lambda self: getattr(self._original, name),
        lambda self, value: setattr(self._original, name, value),
    )


@assumption("autograd hands out what the `detach` of an unpacked tensor returns")
def _check_likeness() -> bool:
    leaf, attributes = trial_leaf(), {"mark": True}
    with torch.autograd.graph.saved_tensors_hooks(
        Tensor.detach, lambda data: resembling(data, attributes)
    ):
        node: Any = leaf.sin().grad_fn
    return vars(node._saved_self) is attributes
