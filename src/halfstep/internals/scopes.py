"""Values that torch carries along to the threads on which it runs backward."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from halfstep.internals.assumptions import assumption, trial_leaf

_C: Any = torch._C
_BACKWARD_OWNER = "halfstep.backward_owner"


def scoped_value(key: str) -> object:
    return _C._get_obj_in_tls(key)[0] if _C._is_key_in_tls(key) else None


@contextmanager
def scoping(key: str, value: object) -> Iterator[None]:
    """Like a context variable, but it reaches the threads on which devices run backward."""
    _check_scopes()
    outer = scoped_value(key)
    _stash(key, value)
    try:
        yield
    finally:
        if outer is None and hasattr(_C, "_remove_obj_from_tls"):
            _C._remove_obj_from_tls(key)
        else:
            _stash(key, outer)


@assumption("backward sets up the objects that were stashed in the thread that started it")
def _check_scopes() -> bool:
    key, leaf, seen = "halfstep.probe", trial_leaf(), []
    loss = leaf.sum()
    # The next node sees the value again only if the engine restores it, as on a device's thread.
    loss.register_hook(lambda _: _stash(key, "lost"))
    leaf.register_hook(lambda _: seen.append(scoped_value(key)))
    with scoping(key, "carried"):
        loss.backward()
    return seen == ["carried"] and scoped_value(key) is None


def _stash(key: str, value: object) -> None:
    """Torch 2.11 releases a reference here that it never took, which would free a live object."""
    box = [value]  # new, so that no other thread moves its count
    references = sys.getrefcount(box)
    _C._stash_obj_in_tls(key, box)
    if sys.getrefcount(box) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


backward_owner = functools.partial(scoped_value, _BACKWARD_OWNER)
owning_backward = functools.partial(scoping, _BACKWARD_OWNER)
