"""Walk the containers in which models pass tensors around."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_nested(
    convert: Callable[[Any], Any],
    value: Any,
    leaves: type | tuple[type, ...] = Tensor,
    skip: Callable[[object, object], bool] = lambda key, item: False,
) -> Any:
    """Apply `convert` to the leaves of tuples, lists, dicts and dataclasses.

    A container is copied, as its own class, only if something in it changed. Other objects, and
    entries for which `skip(key, item)` holds, pass as they are.
    """
    if isinstance(value, leaves):
        return convert(value)
    entries: list[tuple[Any, Any]]
    if isinstance(value, dict):
        entries = list(value.items())
    elif isinstance(value, (tuple, list)):
        entries = list(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        entries = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value
    changed = {}
    for key, item in entries:  # torch.compile cannot follow this as a comprehension
        new = item if skip(key, item) else map_nested(convert, item, leaves, skip)
        if new is not item:
            changed[key] = new
    return _with_entries(value, changed) if changed else value


def _with_entries(container: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        make = getattr(container, "_make", type(container))
        return make(items)
    is_builtin = type(container) in (list, dict)  # torch.compile cannot follow their `copy`
    result = type(container)(container) if is_builtin else copy.copy(container)
    for key, item in changed.items():
        if isinstance(result, (dict, list)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # frozen dataclasses too
    return result


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_nested(note, value)
    return found
