"""Find and replace the tensors in nested containers, in terms that torch.compile follows."""

import copy
import dataclasses
import inspect
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals.tracing import while_tracing

DICTS = (dict, UserDict)  # the batches of tokenizers are of the second kind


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
    return _mapped(convert, value, leaves, skip)[0]


def _mapped(
    convert: Callable[[Any], Any], value: Any, leaves: Any, skip: Callable[[object, object], bool]
) -> tuple[Any, bool]:
    """With whether it has changed, since torch 2.11 cannot compile `is` on containers."""
    if isinstance(value, leaves):
        new = convert(value)
        return new, new is not value
    entries: list[tuple[Any, Any]]
    if isinstance(value, (tuple, list)):
        entries = list(enumerate(value))
    elif isinstance(value, DICTS):
        entries = list(_storage_of(value).items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        entries = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value, False
    changed = {}
    for key, item in entries:  # torch.compile cannot follow this as a comprehension
        new, differs = (item, False) if skip(key, item) else _mapped(convert, item, leaves, skip)
        if differs:
            changed[key] = new
    return (_with_entries(value, changed), True) if changed else (value, False)


def _storage_of(container: Any) -> Any:
    """A `UserDict`'s own methods may load entries lazily, or refuse writes."""
    return container.data if isinstance(container, UserDict) else container


def _with_entries(container: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        make = getattr(container, "_make", type(container))
        return make(items)
    result = _copy_of(container)
    for key, item in changed.items():
        if isinstance(result, (list, *DICTS)):
            _storage_of(result)[key] = item
        else:
            object.__setattr__(result, key, item)  # frozen dataclasses too
    follow_entries(result, container, changed)
    return result


def follow_entries(result: Any, original: Any, changed: dict[Any, Any]) -> None:
    """Many dicts offer their entries as attributes too. In a copy, those change together."""
    if isinstance(original, dict) and (attributes := _attributes_of(original)):
        if attributes is original:
            result.__dict__ = result
            return
        for key, item in changed.items():
            if key in attributes and attributes[key] is original[key]:
                object.__setattr__(result, key, item)


def _attributes_of(container: Any) -> Any:
    if type(container) in (dict, OrderedDict, defaultdict) or not internals.shows_attributes():
        return {}
    return container.__dict__ if _has_plain_dict(type(container)) else {}


@while_tracing
def _has_plain_dict(kind: type) -> bool:
    """Its instances have a `__dict__`, and no property stands in for that."""
    return bool(kind.__dictoffset__) and not isinstance(
        inspect.getattr_static(kind, "__dict__", None), property
    )


@while_tracing
def _slots_of(kind: type) -> tuple[str, ...]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return tuple(name for name, member in members if inspect.ismemberdescriptor(member))


def _copy_of(container: Any) -> Any:
    """`copy.copy`, in terms that torch.compile follows."""
    kind: Any = type(container)
    if kind in (list, dict):
        return kind(container)
    if isinstance(container, UserDict) or not torch.compiler.is_compiling():
        return copy.copy(container)
    result: Any
    if kind is defaultdict:
        result = defaultdict(container.default_factory)
    elif kind is OrderedDict:
        result = OrderedDict()
    else:
        result = _with_same_attributes(container)
    if isinstance(container, dict):
        for key, item in container.items():
            result[key] = item
    return result


def _with_same_attributes(container: Any) -> Any:
    """A copy that the compiler can make. That of a dict may lack its entries."""
    kind: Any = type(container)
    fields = dataclasses.fields(container) if dataclasses.is_dataclass(container) else ()
    is_both = fields and isinstance(container, dict)  # as the outputs of transformers are
    if isinstance(container, defaultdict) or not (internals.shows_attributes() or is_both):
        return copy.copy(container)
    result = kind.__new__(kind)
    for name in [field.name for field in fields] if is_both else _slots_of(kind):
        if hasattr(container, name):
            object.__setattr__(result, name, getattr(container, name))
    for name, value in _attributes_of(container).items():
        object.__setattr__(result, name, value)
    if isinstance(container, list):
        result.extend(container)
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
