"""fairscale's `checkpoint_wrapper`, on `halfstep.recompute`.

`forward` runs once, so there is no pass for the two flags to tell apart. Only the user sets them.
"""

import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from halfstep.memory.regions import recompute, suspended
from halfstep.wrappers import Wrapper

__all__ = [
    "checkpoint_wrapper",
    "disable_checkpointing",
    "enable_checkpointing",
    "enable_recomputing",
    "is_checkpointing",
    "is_recomputing",
]


class _Flags(threading.local):
    """What `is_checkpointing` and `is_recomputing` return in the current thread."""

    checkpointing = recomputing = False


_flags = _Flags()


def checkpoint_wrapper(
    module: nn.Module, offload_to_cpu: object = False, maintain_forward_counter: bool = False
) -> nn.Module:
    """Recompute the module's activations in backward. In place; returns the module."""
    wrapper = vars(recompute(module, offload=bool(offload_to_cpu)))["forward"]
    if type(wrapper) is Wrapper and wrapper.shadowed is None and inspect.ismethod(wrapper.method):
        del vars(module)["forward"]
        _WeakWrapper(module).link(wrapper.layers)  # `del module` then frees its weights at once
        wrapper.link([])
    return module


class _WeakWrapper(Wrapper):
    """A wrapper that holds its module weakly, and so forms no reference cycle."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "forward")
        self.method = vars(self)["__wrapped__"] = _WeakForward(self)

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError("The module has been freed. Keep it, and not only its method.")
        return module

    @module.setter
    def module(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)


class _WeakForward:
    """The `forward` of a module's class, bound only for the time of a call."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper = wrapper

    @property
    def __wrapped__(self) -> Any:  # gives `inspect` the signature
        return type(self._wrapper.module).forward.__get__(self._wrapper.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._wrapper.module).forward(self._wrapper.module, *args, **kwargs)


def is_checkpointing() -> bool:
    return _flags.checkpointing


def is_recomputing() -> bool:
    return _flags.recomputing


def disable_checkpointing() -> AbstractContextManager[object]:
    """Wrapped modules that are called inside keep their activations."""
    return suspended()


def enable_checkpointing() -> AbstractContextManager[None]:
    return _raised("checkpointing")


def enable_recomputing() -> AbstractContextManager[None]:
    return _raised("recomputing")


@contextmanager
def _raised(flag: str) -> Iterator[None]:
    before = getattr(_flags, flag)
    setattr(_flags, flag, True)
    try:
        yield
    finally:
        setattr(_flags, flag, before)
