"""Stand-ins for a module's methods that can be taken off, and that copies do not inherit.

They live on the instance, so the module keeps its class. Torch's hooks would not do: a pair of
them cannot close a context after Ctrl-C, and they travel with every copy.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

_COPY_METHODS = ("__deepcopy__", "__reduce_ex__")


class Override:
    """Replaces one method of one module. Subclasses define `__call__`, which calls `inner`."""

    inherited = False  # if true, copies keep it, and the subclass's `__reduce__` says how

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name = name
        self._module, self._keeps_alive = weakref.ref(module), [module]
        self.inner: Callable[..., Any] = getattr(module, name)
        self.shadowed = vars(module).get(name)
        self.removed = False
        # Keeps the signature, which transformers reads to decide what to pass.
        functools.update_wrapper(self, self.inner, updated=())
        vars(module)[name] = self
        vars(module)["__deepcopy__"] = _PlainCopy(module, _deepcopy, [*in_force(module), self])
        vars(module)["__reduce_ex__"] = _PlainCopy(module, _reduce)

    @property
    def module(self) -> nn.Module:
        return self._keeps_alive[0] if self._keeps_alive else _alive(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def hold_weakly(self) -> None:
        """Form no reference cycle. Unlike a bound method, this then dies with the module."""
        self._keeps_alive = []
        if self.shadowed is None and inspect.ismethod(self.inner):
            self.inner = vars(self)["__wrapped__"] = _WeakMethod(self._module, self.name)

    def remove(self) -> None:
        """Take it off. If somebody has wrapped it since, it stays and must check `removed`."""
        self.removed = True
        attributes = vars(self.module)
        _peel(attributes, self.name, lambda override: override.removed)
        if not any(isinstance(value, Override) for value in attributes.values()):
            for name in _COPY_METHODS:
                attributes.pop(name, None)

    def maker(self) -> tuple[Callable[..., nn.Module], tuple[Any, ...]] | None:
        """For an inherited one: how to make a blank module that has one of its own."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        # Reached only through somebody's own wrapper, whose copy then wraps the plain method.
        return functools.partial, (self.inner,)


def _alive(reference: "weakref.ref[nn.Module]") -> nn.Module:
    module = reference()
    if module is None:
        raise ReferenceError("The module has been freed. Keep it, and not only its method.")
    return module


class _WeakMethod:
    def __init__(self, module: "weakref.ref[nn.Module]", name: str) -> None:
        self._module, self._name = module, name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = _alive(self._module)
        return getattr(type(module), self._name).__get__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = _alive(self._module)
        return getattr(type(module), self._name)(module, *args, **kwargs)


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def overrides_of(module: nn.Module, name: str) -> Iterator[Override]:
    """The stack of stand-ins for one method, outermost first."""
    method = vars(module).get(name)
    while isinstance(method, Override):
        yield method
        method = method.shadowed


def in_force(module: nn.Module) -> list[Override]:
    """The stand-ins for all of a module's methods, also those that somebody has wrapped since."""
    known = getattr(vars(module).get("__deepcopy__"), "overrides", ())
    return [override for ref in known if (override := ref()) and not override.removed]


def _peel(attributes: dict[str, Any], name: str, goes: Callable[[Override], bool]) -> None:
    while isinstance(top := attributes.get(name), Override) and goes(top):
        if top.shadowed is None:
            del attributes[name]
        else:
            attributes[name] = top.shadowed


@contextmanager
def _plain(module: nn.Module) -> Iterator[None]:
    attributes = vars(module)
    ours = {k: v for k, v in attributes.items() if isinstance(v, Override | _PlainCopy)}
    try:
        for name in _COPY_METHODS:
            attributes.pop(name, None)
        for name in ours:
            heir = next(
                (o for o in overrides_of(module, name) if o.inherited and not o.removed), None
            )
            _peel(attributes, name, lambda _: True)
            if heir is not None:
                attributes[name] = heir
        yield
    finally:
        attributes.update(ours)


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    return copy.deepcopy(module, memo)


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = module.__reduce_ex__(protocol)
    # The state is read after the stand-ins are back, so it must not be the live dictionary.
    reduced = (*reduced[:2], *map(copy.copy, reduced[2:3]), *reduced[3:])
    heir = vars(module).get("forward")
    if isinstance(heir, Override) and (maker := heir.maker()) is not None:
        del reduced[2]["forward"]  # a shallow copy would share it, and so run the original
        return (*maker, *reduced[2:])
    return reduced


class _PlainCopy:
    def __init__(
        self,
        module: nn.Module,
        copier: Callable[[nn.Module, Any], Any],
        overrides: Sequence[Override] = (),
    ) -> None:
        self.module, self.copier = weakref.ref(module), copier
        self.overrides = [weakref.ref(override) for override in overrides]

    def __call__(self, argument: Any) -> Any:
        module = _alive(self.module)
        with _plain(module):
            return self.copier(module, argument)
