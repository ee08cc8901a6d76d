"""Put a `memory` setting on some models, and take it off."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.internals.tracing import break_graph_if_harmless
from halfstep.memory import refusals
from halfstep.memory.budget import Budget
from halfstep.memory.checks import Checks, WarnsBeforeSaving
from halfstep.memory.footprint import Footprint
from halfstep.memory.meter import Survey
from halfstep.memory.regions import Cut, Region, check_within_unit, region_of
from halfstep.memory.search import find_regions
from halfstep.memory.sizes import parse_size
from halfstep.ops.uncompiled import compiler_is_paused, keep_layers_uncompiled
from halfstep.weights.attachment import states_of
from halfstep.weights.homes import IN_MEMORY
from halfstep.weights.state import States
from halfstep.wrappers import Layer, Order, has_forward, layers_of


class Entry(Layer):
    """Makes a call of a model or a region a part of the budget's current pass."""

    order = Order.BUDGET

    def __init__(self, budget: Budget, *, is_model: bool) -> None:
        self.budget, self._is_model = budget, is_model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_model and is_dynamo_compiling():  # only from outside can forward be measured
            break_graph_if_harmless()
        return self.budget.call(self.inner, args, kwargs)


class MemoryAttachment:
    """The regions, budget and survey of some models. Only `attach` changes the models."""

    def __init__(
        self, models: Sequence[nn.Module], memory: object, device: torch.device | None = None
    ) -> None:
        """`device`: where the models are about to be moved, if they are."""
        self._models, self._memory = models, memory
        self.device, self._first_device = device or _home(models), device or _first_device(models)
        self._weight_bytes: int | None = None
        self.checks, self._has_warned = Checks(), False
        self.setting = read_setting(memory, self.device)
        modules = [module for model in models for module in model.modules()]
        for module in filter(region_of, modules):
            check_within_unit(module)
        self.budget: Budget | None = None
        self.survey = Survey(models, self.device)

    def attach(
        self,
        changes: Changes,
        footprint: Callable[[torch.device], Footprint],
        refuse: Callable[[Exception], None],
    ) -> None:
        """Wrap the regions, and put them under the budget if there is one."""
        regions = []
        for model in () if self.setting is None else self._models:
            for module, (name, cuts) in find_regions(model).items():
                if (region := region_of(module)) is None:  # else `recompute` has made one
                    region = Region(repr(name or type(model).__name__))
                    changes.wrap(module, region)
                    for layer, spacing in cuts.items():
                        changes.wrap(layer, Cut(region, spacing))
                regions.append(region)
        self._take_over_checks(changes)
        if isinstance(self.setting, int):
            count = partial(self._footprint, footprint)
            self.budget = Budget(self.setting, self.device, count, refuse, self._may_compile)
            for region in regions:
                changes.add(partial(setattr, region, "chooser", None))
                region.chooser = self.budget
            modules = dict.fromkeys([*(each.wrapper.module for each in regions), *self._models])
            for module in filter(has_forward, modules):
                changes.wrap(module, Entry(self.budget, is_model=module in self._models))
            for model in self._models:
                keep_layers_uncompiled(model, changes, is_model=True)

    def _may_compile(self) -> bool:
        """Whether the forward pass that begins may run compiled code."""
        parts = (module for model in self._models for module in model.modules())
        is_known = internals.has_compiled() or compiler_is_paused()
        return is_known or any(map(internals.is_compiled, parts))

    def check_state(self, footprint: Callable[[torch.device], Footprint], trains: bool) -> None:
        """Warn, once, if no batch could be small enough for the budget."""
        if self.budget is not None and not self._has_warned:
            message = refusals.state_is_over(self.budget.limit, footprint(self.device), trains)
            if message is not None:
                self._has_warned = True
                errors.warn(message)

    def _take_over_checks(self, changes: Changes) -> None:
        changes.add(self.checks.close)
        for model in self._models:
            for region in filter(None, map(region_of, model.modules())):
                changes.add(partial(region.report_to, None))
                region.report_to(self.checks)
            if not isinstance(model, torch.jit.ScriptModule):
                changes.wrap(model, WarnsBeforeSaving(self.checks), internals.SAVE_METHOD)

    def _footprint(
        self, count: Callable[[torch.device], Footprint], earlier: Footprint | None
    ) -> Footprint:
        """For a pass that begins. Weights that have come or gone show that a model has moved."""
        if earlier is not None and _first_device(self._models) == self._first_device:
            return earlier
        footprint = count(self.device)
        if footprint.parameters != self._weight_bytes and self._follow_weights():
            footprint = count(self.device)
        self._weight_bytes = footprint.parameters
        return footprint

    def _follow_weights(self) -> bool:
        """Start afresh if most of them are now on another device. Returns whether they are."""
        device, self._first_device = _home(self._models), _first_device(self._models)
        if device == self.device:
            return False
        if self.budget is not None:
            self.setting = parse_size(self._memory, device)
            self.budget.move(self.setting, device)
        self.device, self.survey = device, Survey(self._models, device)
        return True

    def watch_backward(self, loss: Tensor, retained: bool, stack: ExitStack) -> None:
        """Have the budget and the survey follow a backward, until `stack` closes."""
        context = self.following(loss, retained, stack)
        stack.enter_context(self.survey.around(context, loss, self.budget))

    def following(
        self, loss: Tensor, retained: bool, stack: ExitStack
    ) -> AbstractContextManager[bool]:
        """The budget's context for a backward. Its replays are checked as `stack` closes."""
        budget = self.budget
        if budget is None and _first_device(self._models) != self._first_device:
            self._follow_weights()
        stack.enter_context(self.checks.collecting())
        return nullcontext(False) if budget is None else budget.backward(loss, retained)

    def refusal(self) -> Exception | None:
        """The error for a replay that has proved wrong, or for a pass that could not fit."""
        return self.checks.error() or (None if self.budget is None else self.budget.refusal())

    def before_update(self, backward: str = "run.backward()") -> None:
        """Tell the budget that the optimizer is about to step. `backward` is for its warning."""
        if self.budget is not None:
            self.budget.before_update(backward)


def read_setting(memory: object, device: torch.device) -> str | int | None:
    """None, "min", or a budget in bytes."""
    word = memory.strip().lower() if isinstance(memory, str) else None
    if memory is None or word == "none":
        return None
    return "min" if word in ("min", "minimum", "minimal") else parse_size(memory, device)


def leave_attachment(model: nn.Module) -> None:
    """Free a model for another attachment, which will take over its regions.

    For an owner that cannot hold on to its `Changes`, since those would keep the models alive.
    """
    for module in model.modules():
        for layer in (*layers_of(module, Entry), *layers_of(module, WarnsBeforeSaving)):
            layer.remove()


def _home(models: Sequence[nn.Module]) -> torch.device:
    """The device that holds most of the weights."""
    sizes: Counter[torch.device] = Counter()
    for model in models:
        states = states_of(model) or States()
        for weight in model.parameters():
            home = states[weight].home if weight in states else IN_MEMORY
            sizes[home.device_of(weight)] += weight.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.device("cpu"))


def _first_device(models: Sequence[nn.Module]) -> torch.device | None:
    return next((weight.device for model in models for weight in model.parameters()), None)
