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
    return (with_entries(value, changed), True) if changed else (value, False)


def _storage_of(container: Any) -> Any:
    """A `UserDict`'s own methods may load entries lazily, or refuse writes."""
    return container.data if isinstance(container, UserDict) else container


def with_entries(container: Any, changed: dict[Any, Any]) -> Any:
    """A copy with other values for these keys, indices or fields."""
    kind: Any = type(container)
    if kind is dict:
        return {**container, **changed}
    if isinstance(container, tuple) or kind is list:
        items = [changed.get(index, item) for index, item in enumerate(container)]
        if kind in (tuple, list):
            return kind(items)
        result = _with_attributes(getattr(container, "_make", kind)(items), container)
    elif internals.shows_attributes() and _is_plain(kind):
        result = _built_directly(container, changed)
        _set_attributes(result, _skipped_attributes(container, changed))
    else:
        result = _copy_of(container)
        for key, item in changed.items() if isinstance(container, (list, *DICTS)) else ():
            _storage_of(result)[key] = item
        if isinstance(container, dict):  # its `__setitem__` may have scaled them, or added them up
            for key, item in container.items():
                if isinstance(item, Tensor) and dict.get(container, key) is item:
                    _store(result, key, changed.get(key, item))
    if isinstance(container, (tuple, list, dict)):
        _follow_entries(result, container, changed)
    elif not isinstance(container, UserDict):
        for name, item in changed.items():
            object.__setattr__(result, name, item)  # frozen dataclasses too
    return result


def _built_directly(container: Any, changed: dict[Any, Any]) -> Any:
    """`copy.copy` would fill it through its own methods, which may add up, rename or reorder."""
    kind: Any = type(container)
    if isinstance(container, list):
        result: Any = _with_attributes(list.__new__(kind), container)
        result.extend([changed.get(index, item) for index, item in enumerate(container)])
        return result
    if not isinstance(container, dict):
        return _with_attributes(object.__new__(kind), container)
    if kind is defaultdict:
        result = defaultdict(container.default_factory)  # type: ignore[attr-defined]
    else:
        blank = OrderedDict() if kind is OrderedDict else dict.__new__(kind)
        result = _with_attributes(blank, container)
    for key, item in container.items():
        _store(result, key, changed.get(key, item))
    return result


def _store(mapping: Any, key: Any, item: Any) -> None:
    base = OrderedDict if isinstance(mapping, OrderedDict) else dict
    base.__setitem__(mapping, key, item)


def _copy_of(container: Any) -> Any:
    """`copy.copy`, in terms that the compiler follows. Before torch 2.13 it sees no attributes."""
    kind: Any = type(container)
    if not (torch.compiler.is_compiling() and isinstance(container, dict)):
        return copy.copy(container)
    result: Any
    if kind is defaultdict:
        result = defaultdict(container.default_factory)  # type: ignore[attr-defined]
    elif kind is OrderedDict:
        result = OrderedDict()
    elif internals.shows_attributes() and not isinstance(container, defaultdict):
        result = _with_attributes(kind.__new__(kind), container)
    elif dataclasses.is_dataclass(container):  # an output of transformers
        result = kind.__new__(kind)
        for field in dataclasses.fields(container):
            if hasattr(container, field.name):
                object.__setattr__(result, field.name, getattr(container, field.name))
    else:
        return copy.copy(container)
    for key, item in container.items():
        result[key] = item
    return result


def _follow_entries(result: Any, original: Any, changed: dict[Any, Any]) -> None:
    """Many containers offer their entries as attributes too."""
    attributes = _attributes_of(original)
    if not attributes:
        return
    if attributes is original:
        result.__dict__ = result
        return

    def follow(tensor: Tensor) -> Any:
        for key, item in changed.items():
            if tensor is original[key]:
                return item
        return tensor

    news = {}
    for name, value in attributes.items():
        if isinstance(original, dict) and name in original:
            if name in changed and value is original[name]:
                news[name] = changed[name]
        elif isinstance(value, Tensor) or type(value) in (list, tuple, dict):
            news[name] = map_nested(
                follow, value, skip=lambda _, each: not isinstance(each, Tensor)
            )
    _set_attributes(result, news)


def _with_attributes(result: Any, original: Any) -> Any:
    for name in () if isinstance(original, tuple) else _slots_of(type(original)):
        if hasattr(original, name):
            object.__setattr__(result, name, getattr(original, name))
    _set_attributes(result, _attributes_of(original))
    return result


def _set_attributes(result: Any, attributes: dict[Any, Any]) -> None:
    for name, value in attributes.items():
        if torch.compiler.is_compiling():
            object.__setattr__(result, name, value)
        else:  # a name may be a number, or that of a property
            result.__dict__[name] = value


def _skipped_attributes(container: Any, changed: dict[Any, Any]) -> dict[str, Any]:
    """The compiler constructs an `OrderedDict` without the `__setitem__` that would set these.

    It may have run all the same, and may scale or add up. So it runs again only on a spare copy.
    """
    kind: Any = type(container)
    is_traced = torch.compiler.is_compiling() and isinstance(container, OrderedDict)
    if not is_traced or kind is OrderedDict or dataclasses.is_dataclass(container):
        return {}  # a dataclass sets its own fields
    spare, known = _with_attributes(kind.__new__(kind), container), _attributes_of(container)
    for name, value in known.items():
        if isinstance(value, Tensor):
            object.__setattr__(spare, name, value.clone())
        elif type(value) in (list, dict, set):
            object.__setattr__(spare, name, value.copy())
    for key, item in container.items():
        spare[key] = changed.get(key, item)
    return {name: value for name, value in _attributes_of(spare).items() if name not in known}


def _attributes_of(container: Any) -> Any:
    is_hidden = type(container) is OrderedDict and torch.compiler.is_compiling()
    if is_hidden or not internals.shows_attributes() or not _has_plain_dict(type(container)):
        return {}
    return container.__dict__


@while_tracing
def _is_plain(kind: type) -> bool:
    """Its entries and attributes are all there is to it, and it has no way of copying itself."""
    for base in kind.__mro__:
        own = vars(base)
        if base in (object, list, dict, OrderedDict, defaultdict):
            continue
        if "__copy__" in own or "items" in own or isinstance(own.get("__dict__"), property):
            return False
        if inspect.isbuiltin(own.get("__new__")):  # written in C
            return False
    return True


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


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_nested(note, value)
    return found
