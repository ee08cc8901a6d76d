"""Regions, the modules whose activations are replayed in backward."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from halfstep import errors, internals, wrappers
from halfstep.containers import tensors_in
from halfstep.internals import fsdp
from halfstep.internals.tracing import (
    finish_graph_with,
    is_in_subgraph,
    while_tracing,
    with_side_effects,
)
from halfstep.memory import storages
from halfstep.memory.checks import Checks, RefusesToSave
from halfstep.memory.recorder import Chooser, Recorder
from halfstep.memory.untaped import Untaped, run_untaped
from halfstep.memory.verifier import Verifier
from halfstep.ops.uncompiled import holds_head
from halfstep.tensors import size_of
from halfstep.wrappers import Layer, Order, has_forward, layers_of, wrap

Module = TypeVar("Module", bound=nn.Module)

_SUSPENDED = "halfstep.regions_suspended"
_LONG_CHAIN = 8


def recompute(module: Module, *, offload: bool = False) -> Module:
    """Have a module keep only its inputs for backward, and work out the rest again then.

    Its Python code still runs once, and gradients are the same to the bit. The change is made in
    place; the module is returned.

    Args:
        module: Any module. Regions may nest.
        offload: Move what it keeps to pinned host memory. On the CPU this does nothing.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"halfstep.recompute needs an eager torch.nn.Module, not {type(module).__name__}. Put "
            "a function in a module's forward, and pass the modules of a list one by one."
        )
    if not has_forward(module):
        raise TypeError(
            f"{type(module).__name__} is a container that is never called. Pass its modules to "
            "halfstep.recompute one by one."
        )
    check_within_unit(module)
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, not {offload!r}.")
    region = region_of(module) or wrap(module, Region())
    region.inherited, region.links = True, storages.Links() if offload else None
    return module


def check_within_unit(module: nn.Module) -> None:
    if fsdp.spans_units(module):
        raise ValueError(
            f"{type(module).__name__} cannot be recomputed as a whole, because it holds modules "
            "that FSDP gathers one at a time. Pass those to halfstep.recompute."
        )


def region_of(module: nn.Module) -> "Region | None":
    """The one in the wrapper that a call meets first. Another may have been replaced since."""
    top = vars(module).get("forward")
    return next((region for region in layers_of(module, Region) if region.wrapper is top), None)


def is_recomputed(module: nn.Module) -> bool:
    return region_of(module) is not None


def stop_recomputing(module: nn.Module) -> None:
    if (region := region_of(module)) is not None:
        region.remove()


def suspended() -> AbstractContextManager[None]:
    """Within this, regions run plainly on this thread."""
    return internals.scoping(_SUSPENDED, True)


def can_record() -> bool:
    return (
        torch.is_grad_enabled()
        and internals.can_hook_saved_tensors()
        and not torch.jit.is_tracing()
        and not internals.scoped_value(_SUSPENDED)
    )


class Label(str):
    """A region's name in messages. Names may repeat, so it also knows whose it is."""

    module_id: int


class Region(Layer):
    """Records the operations of a module's `forward`, so that backward can replay them."""

    order = Order.REGION

    def __init__(self, name: str = "", inherited: bool = False, offload: bool = False) -> None:
        """Pickles name this class, so its place and its arguments must never change."""
        self.label, self.inherited = Label(name), inherited
        self.verifier = Verifier()
        self.links = storages.Links() if offload else None
        self.chooser: Chooser | None = None
        self._own_checks = self.verifier.checks
        self._save_hook: RemovableHandle | None = None
        self._looked_inside = self._has_broken = False

    def report_to(self, checks: Checks | None) -> None:
        """Leave the late results of its replays to a run, or with None take them back."""
        self.verifier.checks = checks or self._own_checks

    def remove(self) -> None:
        """Also give up waiting for the results of its replays."""
        if self._save_hook is not None:
            self._save_hook.remove()
        super().remove()
        self._own_checks.close()

    def attached(self) -> None:
        """Take the module's name, unless one was given."""
        module = self.wrapper.module
        self.label = Label(self.label or type(module).__name__)
        self.label.module_id = id(module)
        self._is_chain = getattr(self.wrapper.method, "__func__", None) is nn.Sequential.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler has its own way to recompute
            if torch.is_grad_enabled() and internals.graph_may_hook():
                return self._checkpoint(args, kwargs)
            return self.inner(*args, **kwargs)
        if self._own_checks.unread:
            self._own_checks.check()
        if not can_record():
            return self.inner(*args, **kwargs)
        if not self._looked_inside:
            self._warn_of_compiled_parts()
        if self.chooser is not None and self.chooser.keeps_all(self.verifier):
            return run_untaped(self.label, self.verifier, self.chooser, self.inner, args, kwargs)
        return self._record(self.inner, args, kwargs)

    def _record(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        offload = None
        if self.links is not None:
            with storages.unobserved():
                own = (*self.wrapper.module.parameters(), *self.wrapper.module.buffers())
                weights = storages.ids_of(own)
                offload = storages.Offload(self.links, weights, tensors_in((args, kwargs)))
        recorder = Recorder(self.label, self.verifier, self.chooser, offload)
        result = recorder.run(forward, args, kwargs)
        is_alone = self.inherited and self.verifier.checks is self._own_checks
        if is_alone and self._save_hook is None and self.verifier.has_met_a_device:
            hook = RefusesToSave(self._own_checks)
            self._save_hook = self.wrapper.module.register_state_dict_pre_hook(hook)
        return result

    def _checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_chain = self._is_chain and args and not isinstance(self.inner, Layer)
        layers = list(self.wrapper.module) if is_chain else []  # type: ignore[call-overload]
        if not self._is_chain and self._holds_head():  # a checkpoint would make its logits real
            return self.inner(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            _ask_for_edits()
            if is_in_subgraph():  # at a branch on data torch prints that, and fails if it is empty
                torch.empty(0)
        if len(layers) < _LONG_CHAIN:
            return checkpoint(self._within, self.inner, args, kwargs, use_reentrant=False)
        # One checkpoint around a whole flat model would bring everything back at once.
        value, stretch = args[0], math.ceil(math.sqrt(len(layers)))
        for start in range(0, len(layers), stretch):
            given = layers[start : start + stretch], value
            value = checkpoint(self._within, _chain, given, {}, use_reentrant=False)
        return value

    def _within(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Where the graph breaks in a checkpoint, torch runs that as Python, and again in backward.

        It does not if it has been left nothing to save, so the tape then takes over.
        """
        if torch.compiler.is_compiling():
            return with_side_effects(forward, *args, **kwargs)
        if not self._has_broken:
            self._has_broken = True
            errors.warn(
                f"A recomputed {type(self.wrapper.module).__name__} runs uncompiled, because "
                "torch.compile breaks the graph inside it. TORCH_LOGS=graph_breaks shows where."
            )
        return self._record(forward, args, kwargs)

    @while_tracing
    def _holds_head(self) -> bool:
        return holds_head(self.wrapper.module)

    def _warn_of_compiled_parts(self) -> None:
        self._looked_inside = True
        parts = [m for m in self.wrapper.module.modules() if m is not self.wrapper.module]
        if any(map(internals.is_compiled, parts)):
            warnings.warn(
                f"A compiled module inside the recomputed region {self.label} runs uncompiled, "
                "because the region must see each operation. Compile the region or the model.",
                stacklevel=1,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, ("", True, self.links is not None)


@while_tracing
def _ask_for_edits() -> None:
    from halfstep.memory.hidden_draws import keep_hidden_draws
    from halfstep.memory.snapshots import take_snapshots

    finish_graph_with(keep_hidden_draws)
    finish_graph_with(take_snapshots)


def _chain(layers: list[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _blank(kind: type[nn.Module], offload: bool) -> nn.Module:
    """Pickles of version 1 name this function, so its place and arguments must never change."""
    return wrappers.blank(kind, [Region("", True, offload)])


def _revive(module: nn.Module, forward: Callable[..., Any] | None, offload: bool) -> Any:
    """Pickles of version 1 name this function, so its place and arguments must never change."""
    return wrappers.revive(module, forward, [Region("", True, offload)])


class Spacing(NamedTuple):
    """When a `Cut` takes place."""

    layers: int  # that have been called since the last one, at least
    nbytes: int = 0  # of an argument that needs a gradient, at least


class Cut(Layer):
    """Ends a region's tape before one of its layers, so that backward replays it in stretches."""

    order = Order.CUT

    def __init__(self, region: Region, spacing: Spacing) -> None:
        self.region, self.spacing = region, spacing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = None if torch.compiler.is_compiling() else _innermost_call()
        if recorder is not None and recorder.verifier is self.region.verifier:
            if recorder.layers_called >= self.spacing.layers and self._is_large(args, kwargs):
                recorder.cut((args, kwargs))
                recorder.layers_called = 0
            recorder.layers_called += 1
        return self.inner(*args, **kwargs)

    def _is_large(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Once it is, it stays so: a budget's plan holds only while the cuts do not move."""
        if least := self.spacing.nbytes:
            with internals.disable_function_modes():
                given = (each for each in (*args, *kwargs.values()) if type(each) is torch.Tensor)
                if not any(each.requires_grad and size_of(each) >= least for each in given):
                    return False
            self.spacing = Spacing(self.spacing.layers)
        return True


def _innermost_call() -> Recorder | Untaped | None:
    return Untaped.innermost() or internals.top_dispatch_mode(Recorder)
