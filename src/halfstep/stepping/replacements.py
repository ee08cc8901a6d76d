"""Keep a run's layers on a `forward` that is replaced after `prepare`, as Liger replaces them.

Nothing tells of an assignment, so each call of a model looks at its modules. Code that wraps our
wrapper still runs it, and is left alone.
"""

import gc
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.changes import Changes
from halfstep.wrappers import Layer, Order, Wrapper, has_forward, layers_of

_MOST_OBJECTS = 10_000


class Replacements:
    """Knows each wrapped `forward` as it last was, on its module and on its class."""

    def __init__(self) -> None:
        self._known: list[tuple[nn.Module, object, object]] = []

    def attach(self, models: Sequence[nn.Module], changes: Changes) -> None:
        """After all other layers."""
        changes.add(undo=lambda before=self._known: setattr(self, "_known", before))  # type: ignore[misc]
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._known = [*self._known, *(_as_it_is(m) for m in modules if _wrappers(m))]
        for model in models:
            if has_forward(model) and not isinstance(model, torch.jit.ScriptModule):
                changes.wrap(model, _Follows(self), internals.CALL_METHOD)

    def follow(self) -> None:
        """Put the layers around any new method."""
        for index, (module, own, defined) in enumerate(self._known):
            if module.__dict__.get("forward") is not own or type(module).forward is not defined:
                _follow(module)
                self._known[index] = _as_it_is(module)


class _Follows(Layer):
    """On a model's call, which has not yet looked its `forward` up."""

    order = Order.SIGNALS

    def __init__(self, replacements: Replacements) -> None:
        self.replacements = replacements

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.replacements.follow()
        return self.inner(*args, **kwargs)


def _as_it_is(module: nn.Module) -> tuple[nn.Module, object, object]:
    return module, vars(module).get("forward"), type(module).forward


def _wrappers(module: nn.Module) -> list[Wrapper]:
    found = dict.fromkeys(layer.wrapper for layer in layers_of(module, Layer))
    return [wrapper for wrapper in found if wrapper.name == "forward"]


def _follow(module: nn.Module) -> None:
    for wrapper in _wrappers(module):
        if _leads_to(vars(module).get("forward"), wrapper):
            wrapper.follow_class()
        else:
            wrapper.hand_over()


def _leads_to(method: object, wrapper: Wrapper) -> bool:
    """Whether the method's code can reach the wrapper: by a closure, a global or an attribute."""
    module, waiting, seen = wrapper.module, [method], {id(method)}
    for item in waiting:  # the nearest first
        if item is wrapper or len(seen) > _MOST_OBJECTS:
            return item is wrapper
        if isinstance(item, FunctionType):
            names = set(_names(item.__code__))
            found = [item.__closure__, item.__defaults__, item.__kwdefaults__]
            found += [
                place.get(name) for place in (item.__globals__, vars(module)) for name in names
            ]
        elif isinstance(item, type | ModuleType | Tensor | nn.Module | Changes | Layer):
            continue  # through these anything reaches it
        else:
            found = gc.get_referents(item)
        waiting += [each for each in found if id(each) not in seen]
        seen.update(map(id, found))
    return False


def _names(code: CodeType) -> Iterator[str]:
    """With its strings, which `getattr` may be given."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant
