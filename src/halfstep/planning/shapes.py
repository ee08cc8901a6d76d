"""The sizes and strides of an operation's results, from torch's kernels for the meta device."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.containers import map_nested
from halfstep.memory.program import flatten
from halfstep.memory.scratch import lstm_of
from halfstep.memory.storages import Layout, layout_of


class Shaped(NamedTuple):
    """A tensor among the results."""

    layout: Layout
    size: int  # of its storage
    operand: int | None  # the one whose storage it has, if it is not new


def with_tensors(convert: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """`map_nested` for an operation's arguments and results, where speed counts."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([with_tensors(convert, item, kind) for item in value])
    if type(value) is dict:
        return {key: with_tensors(convert, item, kind) for key, item in value.items()}
    return value


class Shapes:
    """Works each kind of call out once. Many of torch's meta kernels are slow Python."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The results, with a `Shaped` for each tensor."""
        key = id(func), _key(args), *kwargs, _key(kwargs.values())
        if key not in self._known:
            self._known[key] = _work_out(func, args, kwargs)
        return self._known[key]


def _key(values: Any) -> Hashable:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            parts += value.dtype, value.shape, value.stride()
        elif isinstance(value, (list, tuple)):
            parts.append(_key(value))
        elif not isinstance(value, torch.Generator):
            parts += type(value), value  # 1, 1.0 and True give different dtypes
    return tuple(parts)


def _work_out(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands: list[Tensor] = []

    def on_meta(tensor: Tensor) -> Tensor:
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        operands.append(like)
        return like

    def describe(tensor: Tensor) -> Shaped:
        storage = tensor.untyped_storage()
        shared = (i for i, each in enumerate(operands) if each.untyped_storage() is storage)
        return Shaped(layout_of(tensor), storage.nbytes(), next(shared, None))

    args, kwargs = with_tensors(on_meta, (args, kwargs))
    if "device" in kwargs or not operands:
        kwargs["device"] = torch.device("meta")
    kwargs.pop("pin_memory", None)
    try:
        result = _CORRECTED.get(func.name(), _as_it_is)(func, *args, **kwargs)
    except RuntimeError as error:
        if func.namespace == "aten":  # the real kernel would refuse these shapes too
            raise
        raise NotImplementedError(
            "its shapes cannot be worked out: it needs a `torch.library.register_fake`"
        ) from error
    if any(
        isinstance(each, Tensor) and each.layout is not torch.strided for each in flatten(result)
    ):
        raise NotImplementedError("its result is not a dense tensor")
    return map_nested(describe, result)


def _as_it_is(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _grouped_product(func: Any, left: Tensor, right: Tensor, offs: Any = None, *_: Any) -> Tensor:
    """The meta kernel takes only bf16."""
    if left.ndim == right.ndim == 2:
        return left.new_empty(len(offs), len(left), right.shape[1])
    leading = left.shape[:-1] if right.ndim == 3 else left.shape[1:2]
    return left.new_empty(*leading, right.shape[-1])


def _histogram(func: Any, values: Tensor, bins: int = 100, *_: Any) -> Tensor:
    """The meta kernel takes only what the CPU's does."""
    return values.new_empty(bins)


def _recurrent_layer(func: Any, *args: Any) -> Any:
    """The meta kernel leaves out what oneDNN keeps for backward."""
    *results, workspace = func(*args)
    return *results, workspace.new_empty(lstm_of(args).workspace)


def _recurrent_layer_backward(func: Any, *args: Any) -> Any:
    """The gradients of the input, the four weights and the two states, all in fp32."""
    return tuple(each.new_empty(each.shape, dtype=torch.float32) for each in args[:7])


_CORRECTED: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_product,
    "aten::histc": _histogram,
    "aten::mkldnn_rnn_layer": _recurrent_layer,
    "aten::mkldnn_rnn_layer_backward": _recurrent_layer_backward,
}
