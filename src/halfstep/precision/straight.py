"""Run a small layer on an accelerator without the mode, once it has been seen to need no rule.

A mode costs every call of a torch function about as much as a launch, even if it does nothing.
Code without a branch calls the same functions each time. So if none of them needed its rule for
some dtypes, shapes and settings, none will for those again, and torch's autocast is enough.
"""

import dis
import functools
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from halfstep import internals
from halfstep.internals import mode_stack
from halfstep.precision.entry import PolicyEntry

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_REFUSED = ("DEREF", "IMPORT", "FUNCTION", "GENERATOR", "STORE_ATTR", "STORE_GLOBAL", "DELETE")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_BY_SIZE = ("matmul", "bmm", "@", "@=")  # their rule turns on a size, which data could decide
_SETTINGS = frozenset((bool, int, float, str, type(None), torch.dtype))
_SEQUENCES = (tuple, torch.Size)
_MOST_CALLS = 1024
_ABSENT = object()


class StraightEntry(PolicyEntry):
    """For the `forward` of a module without children."""

    def attached(self) -> None:
        """Read the method's code."""
        module, method = self.wrapper.module, self.wrapper.method
        function, owner = getattr(method, "__func__", None), getattr(method, "__self__", None)
        usual = isinstance(function, FunctionType) and owner is module and self._only_follows
        names = attributes_read(function) if usual else None  # type: ignore[arg-type]
        kind = type(module)
        usual = (
            kind.__getattr__ is nn.Module.__getattr__
            and kind.__getattribute__ is object.__getattribute__
        )
        is_straight = usual and names is not None and not any(hasattr(kind, n) for n in names)
        self._function: Any = function if is_straight else None
        self._names = names or ()
        self._globals = _lookups(self._function) if is_straight else ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = self.mode
        if is_dynamo_compiling() or not (self._function and mode.flags.accelerated):
            return super().__call__(*args, **kwargs)
        depth = mode_stack.depth()
        if kwargs or len(args) != 1 or not depth or mode_stack.mode_at(depth - 1) is not mode:
            return super().__call__(*args, **kwargs)
        mode_stack.pop()
        try:
            attributes = SimpleNamespace()
            call = self._describe(args[0], attributes.__dict__)
            if call in mode.straight_calls:
                if self.inner is not self.wrapper.method:
                    return self.inner(args[0])
                return self._function(attributes, args[0])  # a module finds its weights slowly
        finally:
            mode_stack.push(mode)
        before = mode.latest_rule
        result = super().__call__(*args)
        if call is not None and mode.latest_rule is before:
            if len(mode.straight_calls) >= _MOST_CALLS:
                mode.straight_calls.clear()
            mode.straight_calls.add(call)
        return result

    def _describe(self, input: Any, attributes: dict[str, Any]) -> tuple[Any, ...] | None:
        """All that can decide whether a rule is needed. None if more than this could."""
        if type(input) is not Tensor or input.is_nested or torch.is_autocast_cache_enabled():
            return None
        dtype, mode, own = input.dtype, self.mode, self.wrapper.module.__dict__
        if mode.saturated and dtype is torch.float32:
            return None
        for namespace, name, value in self._globals:  # a program may patch `F.gelu` at any time
            if namespace.get(name) is not value:
                return None
        casting = torch.is_autocast_enabled(mode.flags.kinds[1])
        call: Any = self._function, casting, dtype, input.shape, input.layout, input.is_cpu
        parameters = internals.member_tables(self.wrapper.module)[0]
        for name in self._names:
            value = attributes[name] = own[name] if name in own else parameters.get(name, _ABSENT)
            kind = type(value)
            if kind is nn.Parameter:
                call += value.dtype, value.shape, value.layout
            elif kind in _SETTINGS or (
                kind in _SEQUENCES and _SETTINGS.issuperset(map(type, value))
            ):
                call += (value,)
            else:
                return None
        return call


def attributes_read(function: FunctionType) -> tuple[str, ...] | None:
    """Of `self`, by a method that has no branch and calls only torch's functions. Else None."""
    found = _read(function.__code__)
    if found is None or not all(_is_torchs(function.__globals__, path) for path in found[1]):
        return None
    return found[0]


def _lookups(function: Any) -> list[tuple[dict[str, Any], str, Any]]:
    """Where such a method finds each of torch's functions, and what is there now."""
    found = []
    for *modules, last in (_read(function.__code__) or ((), []))[1]:
        namespace = function.__globals__
        for name in modules:
            namespace = vars(namespace[name])
        found.append((namespace, last, namespace[last]))
    return found


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> tuple[tuple[str, ...], list[list[str]]] | None:
    """The attributes of `self`, and the dotted global names."""
    if code.co_exceptiontable or code.co_argcount != 2:
        return None
    this, owner = code.co_varnames[0], None
    attributes: dict[str, None] = {}
    paths: list[list[str]] = []
    for step in dis.get_instructions(code):
        name, value = step.opname, step.argval
        refused = step.opcode in _JUMPS or any(word in name for word in _REFUSED)
        if refused or step.argrepr in _BY_SIZE or value in _BY_SIZE:
            return None
        if name in _ATTRIBUTES:
            if owner == "self":
                attributes[value], owner = None, None
            elif owner == "global":
                paths[-1].append(value)
            elif not hasattr(Tensor, value):
                return None
            continue
        names = (value if isinstance(value, tuple) else (value,)) if "FAST" in name else ()
        if owner == "self" or this in names[:-1]:  # it is handed to something
            return None
        owner = "self" if this in names else "global" if name == "LOAD_GLOBAL" else None
        if owner == "global":
            paths.append([value])
    return tuple(attributes), paths


def _is_torchs(namespace: dict[str, Any], path: list[str]) -> bool:
    """Whether the name is a dtype, or a function that a mode sees as one call."""
    *modules, last = path
    for name in modules:
        module = namespace.get(name)
        if not isinstance(module, ModuleType) or module not in (torch, nn, F):
            return False
        namespace = vars(module)
    value = namespace.get(last)
    is_functional = isinstance(value, FunctionType) and value.__module__ == F.__name__
    return bool(modules) and (is_functional or isinstance(value, BuiltinFunctionType | torch.dtype))
