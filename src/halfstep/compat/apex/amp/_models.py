"""Convert a model's weights, and cast what goes into and comes out of its `forward`."""

import copy
import inspect
import warnings
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import _torch
from halfstep._overrides import overrides_of
from halfstep.compat.apex.amp import _arithmetic
from halfstep.weights.masters import Masters

_LEFT_WHOLE = (Tensor, str, bytes, bytearray, range, type, np.ndarray, np.generic, Iterator)


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _torch.BatchNorm) and module.affine


def convert_own_tensors(module: nn.Module, dtype: torch.dtype) -> None:
    for weight in _torch.own_parameters(module).values():
        if nn.parameter.is_lazy(weight):
            weight.data = weight.data.to(dtype)
        elif weight.is_floating_point():
            Masters().store_as(weight, dtype, with_master=False)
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
    add_wide_arithmetic(model)


def add_wide_arithmetic(model: nn.Module) -> None:
    """On each module with fp16 weights in it: any may be called alone, or be replayed."""
    if _arithmetic.is_emulated():
        for module in model.modules():
            narrow = any(w.dtype is torch.float16 and w.is_cpu for w in module.parameters())
            if narrow and not isinstance(module, torch.jit.ScriptModule):
                Forward.of(module).wide = True


def widen_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook. With `keep_vars`, the caller gets the parameters that it asked for."""
    for key, value in state.items():
        narrow = isinstance(value, Tensor) and value.dtype is torch.float16
        if narrow and key.startswith(prefix) and not isinstance(value, nn.Parameter):
            state[key] = value.float()


class Forward:
    """Stands in for a module's `forward`. Copies, pickles and replicas get one of their own."""

    def __init__(self, module: nn.Module, shadowed: Callable[..., Any] | None) -> None:
        self.module, self.shadowed = module, shadowed
        self.inputs: torch.dtype | None = None
        self.outputs: torch.dtype | None = None
        self.wide = self.off_host = False

    @classmethod
    def of(cls, module: nn.Module) -> "Forward":
        """It goes beneath the core's stand-ins, such as `recompute`'s, which must stay in sight."""
        above = list(overrides_of(module, "forward"))
        current = above[-1].shadowed if above else vars(module).get("forward")
        if isinstance(current, cls):
            return current
        defined = inspect.getattr_static(type(module), "forward")
        if current is None and not inspect.isfunction(defined):  # static, or scripted
            current = above[-1].inner if above else module.forward
        forward = cls(module, current)
        forward._attach()
        if above:
            above[-1].inner = above[-1].shadowed = forward
            vars(module)["forward"] = above[0]
        return forward

    def _attach(self) -> None:
        vars(self.module).update({"forward": self, _torch.REPLICATE_METHOD: _Replicate(self)})

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # also gives `inspect` the signature
        if self.shadowed is not None:
            return self.shadowed
        return type(self.module).forward.__get__(self.module, type(self.module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is not None:
            args, kwargs = self._cast((args, kwargs), self.inputs)
        with _arithmetic.wide_arithmetic(self.wide):
            if self.shadowed is None:  # unbound: torch.compile takes a bound one for this object
                result = type(self.module).forward(self.module, *args, **kwargs)
            else:
                result = self.shadowed(*args, **kwargs)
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
    if isinstance(container, dict | UserDict):
        result = copy.copy(container)  # keeps what the constructor took, such as a default factory
        if any(new[0] is not old[0] for new, old in zip(after, before, strict=True)):
            result.clear()
        for key, item in after:
            result[key] = item
        return result
    make: Any = getattr(container, "_make", type(container))
    return make(dict(after) if isinstance(container, Mapping) else after)


class _Replicate:
    """DataParallel copies a module's attributes as they are, so its replicas need rebinding."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    def __call__(self) -> nn.Module:
        module = self.forward.module
        replica = getattr(type(module), _torch.REPLICATE_METHOD)(module)
        if vars(replica).get("forward") is self.forward:
            forward = copy.copy(self.forward)
            forward.module = replica
            forward._attach()
        return replica
