"""The one wrapper of a module's method, and the ordered layers that run inside it.

A wrapper is an instance attribute, so the module keeps its class. Torch's hooks would not do: a
pair of them cannot close a context after Ctrl-C, and they travel with every copy.
"""

import copy
import dis
import enum
import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from halfstep import internals
from halfstep.internals.tracing import starts_no_graph, trace_each_nested_region

L = TypeVar("L", bound="Layer")


class Order(enum.IntEnum):
    """Where a layer runs, from the outermost in. When it was added plays no part."""

    UNCOMPILED = enum.auto()
    SIGNALS = enum.auto()
    PROBE = enum.auto()  # `diagnose` reads what the caller gets
    DDP = enum.auto()
    BUFFERS = enum.auto()  # outside the region: a compiled checkpoint may have no side effects
    BUDGET = enum.auto()  # outside the policy, to count the outputs that it widens
    POLICY = enum.auto()  # outside the region: a compiled checkpoint could not enter it
    COMPILED = enum.auto()  # outside the region, which becomes a part of the graph
    CUT = enum.auto()
    REGION = enum.auto()
    INNERMOST = enum.auto()


class Layer:
    """One thing that is done around a method. Subclasses define `__call__`, which calls `inner`.

    Attributes:
        inherited: Copies and pickles of the module keep this layer. Its `__reduce__` must then
            describe a new one that belongs to no module.
    """

    order = Order.INNERMOST
    inherited = False
    wrapper: "Wrapper"
    inner: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def attached(self) -> None:
        """Called once `wrapper` and `inner` are set."""

    def remove(self) -> None:
        """Take the layer off. The module's last one takes all our attributes with it."""
        if (wrapper := getattr(self, "wrapper", None)) is None:  # attaching it failed
            return
        wrapper.link([layer for layer in wrapper.layers if layer is not self])
        _peel(vars(wrapper.module), wrapper.name, only_empty=True)
        if not layers_of(wrapper.module, Layer):
            for name in _COPIERS:
                vars(wrapper.module).pop(name, None)


class Wrapper:
    """Takes the place of one method of one module, and calls it through its layers."""

    def __init__(self, module: nn.Module, name: str, *layers: Layer) -> None:
        internals.check_module_methods()
        self.module, self.name = module, name
        self.method: Callable[..., Any] = getattr(module, name)
        self.shadowed = vars(module).get(name)  # somebody's own instance attribute
        self.link(layers)
        # Keeps the signature, which transformers reads to decide what to pass.
        functools.update_wrapper(self, self.method, updated=())
        if name == internals.CALL_METHOD:  # by that name, `Module.compile` takes it for a function
            self.__name__ = "call"
        wrappers = [*_wrappers_of(module), self]
        copiers = {key: Copier(module, key, wrappers) for key in _COPIERS}
        vars(module).update({name: self, **copiers})

    @starts_no_graph  # all modules share this code, and the compiler allows it only a few graphs
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            trace_each_nested_region()
        return self.outermost(*args, **kwargs)

    def link(self, layers: Iterable[Layer]) -> None:
        self.layers = sorted(layers, key=lambda layer: layer.order)
        self.outermost = self.method
        for layer in reversed(self.layers):
            layer.wrapper, layer.inner, self.outermost = self, self.outermost, layer

    def follow_class(self) -> None:
        """Call the method that the module's class has now."""
        if self.shadowed is None:
            defined = inspect.getattr_static(type(self.module), self.name)
            is_bound = hasattr(type(defined), "__get__")
            self.method = defined.__get__(self.module, type(self.module)) if is_bound else defined
            functools.update_wrapper(self, self.method, updated=())
            self.link(self.layers)
            for layer in self.layers:
                layer.attached()

    def hand_over(self) -> None:
        """Move the layers to what has replaced this wrapper. It is then the plain method."""
        layers = self.layers
        self.link(())
        for layer in reversed(layers):
            wrap(self.module, layer, self.name)

    def heirs(self) -> list[Layer]:
        """New layers, for a copy of the module."""
        return [copy.copy(layer) for layer in self.layers if layer.inherited]

    def __reduce__(self) -> tuple[Any, ...]:
        if heirs := self.heirs():
            return revive, (self.module, self.shadowed, heirs)
        # Reached only through somebody's own wrapper, whose copy then wraps the plain method.
        return functools.partial, (self.method,)


def wrap(module: nn.Module, layer: L, name: str = "forward") -> L:
    """Add a layer to a method. Only if somebody has wrapped our wrapper is a second one made."""
    wrapper = vars(module).get(name)
    if isinstance(wrapper, Wrapper) and wrapper.module is module:
        wrapper.link([layer, *wrapper.layers])
    else:
        Wrapper(module, name, layer)
    layer.attached()
    return layer


def layers_of(module: nn.Module, kind: type[L]) -> list[L]:
    """Those on any of its methods, also beneath somebody else's wrapper."""
    return [each for w in _wrappers_of(module) for each in w.layers if isinstance(each, kind)]


def merging_methods(module: nn.Module) -> list[str]:
    """Those by which an adapter's layer, such as peft's, writes to its base weight."""
    names = ("merge", "unmerge") if hasattr(module, "merged") else ()
    return [name for name in names if callable(getattr(module, name, None))]


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def modules_behind(function: Any) -> list[nn.Module]:
    """Those that a replaced method holds, as far as its closures and its own globals show."""
    found, seen, waiting = [], set(), [function]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, nn.Module):
            found.append(each)
        elif isinstance(each, Wrapper):
            waiting += [each.module, each.method]
        elif isinstance(each, functools.partial):
            waiting += [each.func, *each.args, *each.keywords.values()]
        elif inspect.ismethod(each):
            waiting += [each.__self__, each.__func__]
        elif inspect.isfunction(each):
            waiting += [vars(each).get("__wrapped__"), *(each.__defaults__ or ())]
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # an empty one
                    waiting.append(cell.cell_contents)
            names = (i.argval for i in dis.get_instructions(each) if i.opname == "LOAD_GLOBAL")
            waiting += (v for v in map(each.__globals__.get, names) if not inspect.isfunction(v))
    return found


@contextmanager
def set_aside(modules: Iterable[nn.Module], keep: Callable[[Layer], bool]) -> Iterator[None]:
    """Run without the other layers for a while. Any that are added meanwhile come off after."""
    before = [(wrapper, wrapper.layers) for module in modules for wrapper in _wrappers_of(module)]
    try:
        for wrapper, layers in before:
            wrapper.link(filter(keep, layers))
        yield
    finally:
        for wrapper, layers in before:
            wrapper.link(layers)


def revive(module: nn.Module, shadowed: Any, heirs: Sequence[Layer]) -> Wrapper:
    """Pickles name this function, so its place and its arguments must never change."""
    if shadowed is not None:
        vars(module)["forward"] = shadowed
    return [wrap(module, heir) for heir in heirs][-1].wrapper


def blank(kind: type[nn.Module], heirs: Sequence[Layer]) -> nn.Module:
    """Pickles name this function, so its place and its arguments must never change."""
    return revive(kind.__new__(kind), None, heirs).module


def _wrappers_of(module: nn.Module) -> list[Wrapper]:
    known = getattr(vars(module).get("__deepcopy__"), "wrappers", ())
    return [wrapper for ref in known if (wrapper := ref())]


def _peel(attributes: dict[str, Any], name: str, *, only_empty: bool) -> None:
    while isinstance(top := attributes.get(name), Wrapper) and not (only_empty and top.layers):
        if top.shadowed is None:
            del attributes[name]
        else:
            attributes[name] = top.shadowed


class _State(dict[str, Any]):
    """The state of a module whose `weights` say themselves how they are copied.

    Multiprocessing's pickler does not ask them, so for that one the state carries their copies'
    values. Any other pickler sees only the entries.
    """

    def __init__(self, entries: dict[str, Any], weights: list[nn.Parameter]) -> None:
        super().__init__(entries)
        self._weights = weights

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())

    def for_another_process(self) -> tuple[Any, ...]:
        """As arrays: a tensor's shared memory would be closed before a new process has started."""
        values = [copy.deepcopy(weight).numpy(force=True) for weight in self._weights]
        return _with_values, (dict(self), self._weights, values)


ForkingPickler.register(_State, _State.for_another_process)


def _with_values(state: dict[str, Any], weights: list[nn.Parameter], values: list[Any]) -> Any:
    """The objects stay, so ties and optimizers that came with them do too."""
    for weight, value in zip(weights, map(torch.from_numpy, values), strict=True):
        weight.data = torch.empty_like(weight, dtype=value.dtype).copy_(value)
    return state


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = module.__reduce_ex__(protocol)
    # The state is read after the wrappers are back, so it must not be the live dictionary.
    reduced = (*reduced[:2], *map(copy.copy, reduced[2:3]), *reduced[3:])
    weights = internals.own_parameters(module).values()
    copied = [w for w in weights if type(w) is nn.Parameter and "__deepcopy__" in vars(w)]
    if copied and type(reduced[2]) is dict:
        reduced = (*reduced[:2], _State(reduced[2], copied), *reduced[3:])
    wrapper = vars(module).get("forward")
    if isinstance(wrapper, Wrapper) and wrapper.shadowed is None:
        del reduced[2]["forward"]  # a shallow copy would share it, and so run the original
        return blank, (type(module), wrapper.heirs()), *reduced[2:]
    return reduced


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes as they are, and they would run the original."""
    replica = getattr(type(module), internals.REPLICATE_METHOD)(module)
    if isinstance(wrapper := vars(replica).get("forward"), Wrapper):
        _peel(vars(replica), "forward", only_empty=False)
        revive(replica, None, wrapper.heirs())
    return replica


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """`copy.deepcopy` would ask the instance, and peft's would pass that on to its inner model."""
    if hasattr(type(module), "__deepcopy__"):
        return copy.deepcopy(module, memo)
    return copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]


_COPIERS: dict[str, Callable[..., Any]] = {
    "__deepcopy__": _deepcopy,
    "__reduce_ex__": _reduce,
    internals.REPLICATE_METHOD: _replicate,
}


class Copier:
    """Copies a module as if it had only its inherited layers. It also lists its wrappers."""

    def __init__(self, module: nn.Module, name: str, wrappers: Sequence[Wrapper]) -> None:
        self._module, self._copier = weakref.ref(module), _COPIERS[name]
        self.wrappers = [weakref.ref(wrapper) for wrapper in wrappers]

    def __call__(self, *args: Any) -> Any:
        module: Any = self._module()
        if self._copier is _replicate and not all(x.inherited for x in layers_of(module, Layer)):
            raise RuntimeError(
                "DataParallel cannot replicate a prepared model: every replica would compute with "
                "the first one's weights. Use one process for each device."
            )
        attributes = vars(module)
        ours = {  # under another name, a wrapper is a method that somebody has kept
            name: value
            for name, value in attributes.items()
            if isinstance(value, Copier) or (isinstance(value, Wrapper) and value.name == name)
        }
        try:
            for name, value in ours.items():
                if isinstance(value, Copier):
                    del attributes[name]
                elif not any(layer.inherited for layer in value.layers):
                    _peel(attributes, name, only_empty=False)
            return self._copier(module, *args)
        finally:
            attributes.update(ours)
