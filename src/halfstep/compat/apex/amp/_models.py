"""Convert a model's weights, and cast what goes into and comes out of its `forward`."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.compat.apex.amp import _arithmetic
from halfstep.containers import DICTS, with_entries
from halfstep.weights.state import ParameterState
from halfstep.wrappers import Copier, Layer, Wrapper, layers_of, wrap

_LEFT_WHOLE = (Tensor, str, bytes, bytearray, range, type, np.ndarray, np.generic, Iterator)


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, internals.BatchNorm) and module.affine


def convert_own_tensors(module: nn.Module, dtype: torch.dtype) -> None:
    for weight in internals.own_parameters(module).values():
        if nn.parameter.is_lazy(weight):
            weight.data = weight.data.to(dtype)
        elif weight.is_floating_point():
            ParameterState(weight).store_as(dtype, with_master=False)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(dtype)
            setattr(module, name, buffer)


def convert(model: nn.Module, dtype: torch.dtype, keep_batch_norm: bool) -> None:
    for module in model.modules():
        if not (keep_batch_norm and is_affine_batch_norm(module)):
            convert_own_tensors(module, dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    if _arithmetic.is_emulated():
        # On each module with fp16 weights in it: any may be called alone, or be replayed.
        for module in model.modules():
            narrow = any(w.dtype is torch.float16 and w.is_cpu for w in module.parameters())
            if narrow and not isinstance(module, torch.jit.ScriptModule):
                Casts.of(module).wide = True


def widen_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook. With `keep_vars`, the caller gets the parameters that it asked for."""
    for key, value in state.items():
        narrow = isinstance(value, Tensor) and value.dtype is torch.float16
        if narrow and key.startswith(prefix) and not isinstance(value, nn.Parameter):
            state[key] = value.float()


class Casts(Layer):
    """What amp does around a module's `forward`. Copies, pickles and replicas keep it.

    Pickles name this class, so its place and its arguments must never change.
    """

    inherited = True

    def __init__(
        self, inputs: Any = None, outputs: Any = None, wide: bool = False, off_host: bool = False
    ) -> None:
        self.inputs, self.outputs, self.wide, self.off_host = inputs, outputs, wide, off_host

    @classmethod
    def of(cls, module: nn.Module) -> "Casts":
        """The module's layer, which is added if it has none."""
        found = (x for x in layers_of(module, cls) if x.wrapper is vars(module).get("forward"))
        return next(found, None) or wrap(module, cls())

    def __reduce__(self) -> tuple[Any, ...]:
        return Casts, (self.inputs, self.outputs, self.wide, self.off_host)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is not None:
            args, kwargs = self._cast((args, kwargs), self.inputs)
        with _arithmetic.wide_arithmetic(self.wide):
            result = self.inner(*args, **kwargs)
        return result if self.outputs is None else self._cast(result, self.outputs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        """apex's walk. Unlike the core's, it follows `to` methods, keys and any iterable."""
        if isinstance(value, Tensor):
            if self.off_host and value.is_cpu:
                warnings.warn("A tensor in a call of the model is on the CPU.", stacklevel=2)
            return value.to(dtype) if value.is_floating_point() else value
        if isinstance(value, _LEFT_WHOLE):
            return value
        if hasattr(value, "to"):
            return value.to(dtype)
        if not isinstance(value, Iterable) or type(value).__name__.endswith("Cache"):
            return value
        before = list(value.items() if isinstance(value, Mapping) else value)
        after = [self._cast(item, dtype) for item in before]
        if all(new is old for new, old in zip(after, before, strict=True)):
            return value
        return _rebuilt(value, before, after)


def _rebuilt(container: Any, before: list[Any], after: list[Any]) -> Any:
    if isinstance(container, DICTS):
        if all(new[0] is old[0] for new, old in zip(after, before, strict=True)):
            return with_entries(container, dict(after))
        result = copy.copy(container)  # keeps what the constructor took, such as a default factory
        result.clear()
        result.update(after)
        return result
    if isinstance(container, tuple):
        return with_entries(container, dict(enumerate(after)))
    make: Any = type(container)
    return make(dict(after) if isinstance(container, Mapping) else after)


class Forward(Wrapper):
    """Pickles of version 1 hold one of these for a wrapper with `Casts`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, shadowed = state.pop("module"), state.pop("shadowed")
        if shadowed is not None:
            vars(module)["forward"] = shadowed
        super().__init__(module, "forward")
        wrap(module, Casts(**state))


class _Replicate(Copier):
    """They also hold one of these for the `Copier` that serves DataParallel."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["forward"].module, internals.REPLICATE_METHOD, ())
