"""Whether a scheduler's formula can be asked twice about one step, read from its code.

It is asked twice about the step after a skipped one. A doubt costs only a wait for the device.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from torch import nn

_STORES = frozenset(("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_SUBSCR"))
_CHANGING = frozenset(
    (
        *("next", "__next__", "send", "setattr", "update", "setdefault"),
        *("pop", "popleft", "popitem", "append", "extend", "insert", "remove", "add", "rotate"),
        *("uniform", "normal", "choice", "integers", "bernoulli", "multinomial", "sample"),
    )
)
_PLAIN = (int, float, str, type(None))


def may_keep_state(formula: Any) -> bool:
    """Whether it, or anything that it can reach by name, writes somewhere or draws a number."""
    if not isinstance(formula, FunctionType | MethodType | partial):
        return True
    waiting: list[tuple[Any, frozenset[str]]] = [(formula, frozenset())]
    seen: set[tuple[object, frozenset[str]]] = set()
    for value, names in waiting:  # with the names of the code that uses it
        is_bound = isinstance(value, MethodType)  # a new object each time
        key = (id(value.__func__), id(value.__self__)) if is_bound else id(value), names
        if isinstance(value, _PLAIN) or key in seen:
            continue
        seen.add(key)
        if isinstance(value, partial):
            waiting.append((value.func, names))
            given = (*value.args, *value.keywords.values())
            waiting += ((each, _names_in(value.func)) for each in given)
        elif isinstance(value, MethodType):
            waiting += (value.__func__, names), (value.__self__, _names_in(value))
        elif isinstance(value, FunctionType):
            if _writes(value.__code__):
                return True
            waiting += ((each, _names_in(value)) for each in _used_by(value))
        elif isinstance(value, BuiltinMethodType | MethodWrapperType):
            if not isinstance(value.__self__, ModuleType | None) or _changes(value.__name__):
                return True
        else:
            called = () if isinstance(value, nn.Module | type) else ("__call__",)
            waiting += ((each, names) for each in _attributes(value, (*names, *called)))
    return False


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from map(function.__globals__.get, _names_in(function))
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _attributes(value: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """Without running a property. Methods come bound, so that they lead on to the object."""
    own = getattr(value, "__dict__", {})
    for name in names:
        yield own.get(name)
        for kind in type(value).__mro__:
            if (found := vars(kind).get(name)) is not None:
                function = found.fget if isinstance(found, property) else found
                function = getattr(function, "__func__", function)
                if isinstance(function, FunctionType):
                    yield MethodType(function, value)


def _names_in(function: Any) -> frozenset[str]:
    code = getattr(function, "__code__", None)
    return frozenset() if code is None else _names(code)


@lru_cache(maxsize=256)
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*map(_names, _inner(code)))


@lru_cache(maxsize=256)
def _writes(code: CodeType) -> bool:
    return (
        any(map(_changes, code.co_names))
        or any(map(_writes, _inner(code)))
        or any(
            each.opname in _STORES
            or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
            for each in dis.get_instructions(code)
        )
    )


def _changes(name: str) -> bool:
    in_place = name.endswith("_") and not name.startswith("_")
    return name in _CHANGING or in_place or name.startswith("rand")


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]
