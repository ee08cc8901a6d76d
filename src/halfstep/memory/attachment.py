"""Put a `memory` setting on some models, and take it off."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.internals import fsdp
from halfstep.memory.budget import Budget, Footprint
from halfstep.memory.finder import find_regions
from halfstep.memory.regions import Cut, Region, can_record, check_within_unit, region_of
from halfstep.memory.sizes import parse_size
from halfstep.memory.survey import Survey
from halfstep.wrappers import Layer, Order, has_forward


class MemoryAttachment:
    """Making one checks the setting; only attaching changes the models."""

    def __init__(self, models: Sequence[nn.Module], memory: object) -> None:
        self._models = models
        sizes: Counter[torch.device] = Counter()
        for model in models:
            for weight in model.parameters():
                sizes[weight.device] += weight.numel()
        self.device = max(sizes, key=sizes.__getitem__, default=torch.device("cpu"))
        word = memory.strip().lower() if isinstance(memory, str) else None
        self._on = memory is not None and word != "none"
        minimal = word in ("min", "minimum", "minimal")
        self._limit = parse_size(memory, self.device) if self._on and not minimal else None
        modules = [module for model in models for module in model.modules()]
        if self._limit is not None and any(map(fsdp.is_unit, modules)):
            raise ValueError("A memory budget cannot count what FSDP gathers. Use memory='min'.")
        for module in filter(region_of, modules):
            check_within_unit(module)
        self.budget: Budget | None = None
        self.setting = "min" if minimal else self._limit
        self.survey = Survey(models, self.device)

    def attach(self, changes: Changes, footprint: Callable[[torch.device], Footprint]) -> None:
        regions = []
        for model in self._models if self._on else ():
            for found in find_regions(model):
                if (region := region_of(found.module)) is None:  # else `recompute` has made one
                    region = Region(repr(found.name or type(model).__name__))
                    changes.wrap(found.module, region)
                    for layer in found.layers:
                        changes.wrap(layer, Cut(region, found.cut_every))
                regions.append(region)
        if self._limit is not None:
            self.budget = Budget(self._limit, self.device, lambda: footprint(self.device))
            for region in regions:
                changes.add(partial(setattr, region, "chooser", None))
                region.chooser = self.budget
            for module in dict.fromkeys(
                [*(each.wrapper.module for each in regions), *self._models]
            ):
                if has_forward(module):
                    changes.wrap(module, _Entry(self.budget))

    def watch_backward(self, loss: Tensor, retained: bool, stack: ExitStack) -> None:
        budget = self.budget
        if budget is not None and not budget.has_met_a_pass and internals.has_compiled():
            budget.has_met_a_pass = True
            errors.warn(
                "A memory budget cannot measure a compiled model. Every region is recomputed, as "
                "with memory='min', and the limit is not checked. Say memory='min' to accept that.",
            )
        context = nullcontext() if budget is None else budget.backward(loss, retained)
        stack.enter_context(self.survey.around(context, loss, budget))

    def refusal(self) -> Exception | None:
        return None if self.budget is None else self.budget.refusal()

    def before_update(self) -> None:
        if self.budget is not None:
            self.budget.before_update()


class _Entry(Layer):
    """Makes a call of a model or a region a part of the budget's current pass."""

    order = Order.BUDGET

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not can_record():
            return self.inner(*args, **kwargs)
        return self.budget.call(self.inner, args, kwargs)
