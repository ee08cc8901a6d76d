"""Keep fake tensors from outliving their plan, where real code would compute on their garbage.

A model may store what it computes in a cache that we cannot foresee.
"""

import functools
import gc
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from halfstep.memory import storages
from halfstep.planning.fakes import Ledger

_CACHE = type(functools.cache(print))
_DEPTH = 4  # of containers within one another


class Escaped(Tensor):
    """What a fake tensor becomes if something still holds it after the plan."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(
            "This tensor was made during halfstep.plan(), and has no values. The model or the "
            "closure has kept it, perhaps in a global cache. Clear that after the plan."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "tensor(<made during halfstep.plan(), without values>)"


def restore_containers_later(modules: Iterable[nn.Module], stack: ExitStack) -> None:
    """The dicts, lists and sets among their attributes get their contents back."""
    usual = vars(nn.Module()).keys()
    found = [v for module in modules for k, v in vars(module).items() if k not in usual]
    seen = set()
    for _ in range(_DEPTH):
        inner: list[Any] = []
        for each in found:
            if isinstance(each, dict | list | set | deque | tuple) and id(each) not in seen:
                seen.add(id(each))
                items = list(each.items() if isinstance(each, dict) else each)
                stack.callback(_refill, each, items)
                inner += each.values() if isinstance(each, dict) else items
        found = inner


def _refill(container: Any, items: list[Any]) -> None:
    is_dict = isinstance(container, dict)
    now, then = ([*container.values()], [v for _, v in items]) if is_dict else (container, items)
    if list(map(id, now)) != list(map(id, then)):  # so that a frozen one is never written
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(items)


def disarm(ledger: Ledger) -> None:
    """Clear each `functools` cache that holds a fake tensor, and have all others raise on use."""
    kinds = {Tensor, nn.Parameter, _CACHE}
    found = [each for each in gc.get_objects() if type(each) in kinds]
    caches = [each for each in found if type(each) is _CACHE]
    for tensor in (each for each in found if type(each) is not _CACHE):
        record = ledger.find(tensor) if storages.has_storage(tensor) else None
        if record is not None and record.is_fake:
            is_right = record.known and tensor.is_cpu and not (record.assumptions or record.is_twin)
            tensor.__class__ = tensor.__class__ if is_right else Escaped
    for cache in caches:
        if cache.cache_info().currsize and _holds(gc.get_referents(cache), _DEPTH):
            cache.cache_clear()


def _holds(value: Any, depth: int) -> bool:
    if depth and type(value) in (dict, list, tuple):
        items = value.values() if type(value) is dict else value
        return any(_holds(each, depth - 1) for each in items)
    return type(value) is Escaped
