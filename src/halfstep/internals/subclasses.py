"""The private calls behind a tensor subclass that has no memory of its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_aten = torch.ops.aten

# The operators that `to`, `reshape` and the softmaxes become.
TO_COPY, UNSAFE_VIEW, NEGATED_VIEW = _aten._to_copy, _aten._unsafe_view, _aten._neg_view
SOFTMAX, SOFTMAX_BACKWARD = _aten._softmax, _aten._softmax_backward_data
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = _aten._log_softmax, _aten._log_softmax_backward_data

disable_subclass_functions: Callable[[], AbstractContextManager[None]] = (
    _C.DisableTorchFunctionSubclass
)
subclass_functions_are_on: Callable[[], bool] = _C._is_torch_function_enabled
backward_id: Callable[[], int] = _C._current_graph_task_id
# What a loss makes of `size_average` and `reduce`, with torch's warning.
legacy_reduction: Callable[[Any, Any], str] = torch.nn._reduction.legacy_get_string


def hollow(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance with the geometry and dtype of `like`. Native code may not read it."""
    tensor = kind._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def take_geometry(tensor: Tensor, real: Tensor) -> None:
    """Give a hollow tensor the storage, sizes and strides of a real one, unseen by autograd."""
    with _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())  # type: ignore[call-overload]


def decomposed(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result through the operations that it is made of, or NotImplemented.

    Autograd takes such operations apart, so they reach a subclass whole only in inference mode.
    """
    if _C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE):
        return operation._op_dk(_COMPOSITE, *args, **kwargs)
    return NotImplemented


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation writes to."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operation._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
