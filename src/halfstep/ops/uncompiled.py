"""Have a module's layers run as Python under torch.compile, and its own method compiled.

Where a graph breaks inside a call, the compiler takes each function on the way there by itself.
Our layers' code serves all modules, and would soon have more graphs than the compiler allows. A
call that is traced from further out passes straight through.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from halfstep import internals
from halfstep.changes import Changes
from halfstep.internals.tracing import deepen_stack, starts_no_graph, switch_compiler
from halfstep.wrappers import Layer, Order, has_forward, layers_of

_PAUSED = "halfstep.paused_compiler"


def keep_layers_uncompiled(
    module: nn.Module, changes: Changes, *, is_model: bool, holds_head: bool = False
) -> None:
    """Those outside its region, and a model's from its call on. Asking twice changes nothing."""
    if not has_forward(module) or isinstance(module, torch.jit.ScriptModule):
        return
    done = {layer.wrapper.name for layer in layers_of(module, _Pauses)}
    for name in ("forward", internals.CALL_METHOD) if is_model else ("forward",):
        if name not in done:
            changes.wrap(module, _Pauses(), name)
            changes.wrap(module, _Resumes(), name)
    for layer in layers_of(module, _Resumes) if holds_head else ():
        layer.holds_head = True


def holds_head(module: nn.Module) -> bool:
    """Whether its `forward` leads to a head that would break the graph to defer its logits."""
    return any(layer.holds_head for layer in layers_of(module, _Resumes))


def compiler_is_paused() -> bool:
    """Whether the method within the layer that asks is about to be compiled."""
    return internals.scoped_value(_PAUSED) is not None


class _Pauses(Layer):
    """Switches the compiler off, and leaves word of it."""

    order = Order.UNCOMPILED

    @starts_no_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            deepen_stack()
            return self.inner(*args, **kwargs)
        compiler = switch_compiler(None)
        if compiler is None and not compiler_is_paused():
            return self.inner(*args, **kwargs)
        try:
            with internals.scoping(_PAUSED, compiler):
                return self.inner(*args, **kwargs)
        finally:
            switch_compiler(compiler)


class _Resumes(Layer):
    """Switches it on again."""

    order = Order.COMPILED
    holds_head = False

    @starts_no_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (compiler := internals.scoped_value(_PAUSED)) is None:
            return self.inner(*args, **kwargs)
        home = str(getattr(self.inner, "__module__", ""))
        is_stock = home.startswith("torch.") and self.wrapper.name == "forward"
        is_parent = is_stock and next(self.wrapper.module.children(), None) is not None
        try:
            switch_compiler(compiler)
            return _whole(self.inner, args, kwargs) if is_parent else self.inner(*args, **kwargs)
        finally:
            switch_compiler(None)


def _whole(method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The compiler starts no graph in torch's own code, and would take each child by itself."""
    return method(*args, **kwargs)
