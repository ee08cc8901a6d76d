"""fairscale's `checkpoint_wrapper`, on the tape.

`forward` runs once, so there is no pass for the two flags to tell apart. Only the user sets them.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from halfstep.compat._imports import refusal
from halfstep.memory.regions import recompute, region_of, suspended

__all__ = [
    "checkpoint_wrapper",
    "disable_checkpointing",
    "enable_checkpointing",
    "enable_recomputing",
    "is_checkpointing",
    "is_recomputing",
]
__getattr__ = refusal(__name__)


class _Flags(threading.local):
    checkpointing = recomputing = False


_flags = _Flags()


def checkpoint_wrapper(
    module: nn.Module, offload_to_cpu: object = False, maintain_forward_counter: bool = False
) -> nn.Module:
    """Recompute the module's activations in backward. In place; returns the module."""
    region = region_of(recompute(module, offload=bool(offload_to_cpu)))
    assert region is not None
    region.hold_weakly()  # `del module` frees its weights at once
    return module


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
