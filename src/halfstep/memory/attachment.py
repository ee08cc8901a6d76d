"""Put a `memory` setting on some models, and take it off."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import _torch
from halfstep import _torch_fsdp as fsdp
from halfstep._overrides import Override, has_forward
from halfstep.memory.budget import Budget, Footprint, Refuse
from halfstep.memory.finder import find_regions
from halfstep.memory.regions import Cut, Region, can_record, check_within_unit, region_of
from halfstep.memory.sizes import parse_size
from halfstep.memory.survey import Survey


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
        self.regions: list[Region] = []
        self.setting = "min" if minimal else self._limit
        self.survey = Survey(models, self.device)
        self._overrides: list[Override] = []

    def attach_regions(self) -> None:
        """Before the cast policy, which a compiled checkpoint could not enter."""
        for model in self._models if self._on else ():
            for found in find_regions(model):
                region = region_of(found.module)
                if region is None:
                    region = Region(found.module, repr(found.name or type(model).__name__))
                    self._overrides += [Cut(each, region, found.cut_every) for each in found.layers]
                self.regions.append(region)

    def attach_budget(self, footprint: Callable[[torch.device], Footprint]) -> None:
        """After the cast policy, so that the outputs that it widens are counted."""
        if self._limit is not None:
            self.budget = Budget(self._limit, self.device, lambda: footprint(self.device))
            for region in self.regions:
                region.chooser = self.budget
            entries = dict.fromkeys([*(region.module for region in self.regions), *self._models])
            self._overrides += [_Entry(each, self.budget) for each in entries if has_forward(each)]

    def detach(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()
        while self.regions:
            region = self.regions.pop()
            region.chooser = None
            if not region.inherited:  # else the user asked for it with `recompute`
                region.remove()

    def backward(
        self, loss: Tensor, retained: bool, refuse: Refuse
    ) -> AbstractContextManager[None]:
        budget = self.budget
        if budget is not None and not budget.has_met_a_pass and _torch.has_compiled():
            budget.has_met_a_pass = True
            warnings.warn(
                "A memory budget cannot measure a compiled model. Every region is recomputed, as "
                "with memory='min', and the limit is not checked. Say memory='min' to accept that.",
                stacklevel=3,
            )
        context = nullcontext() if budget is None else budget.backward(loss, retained, refuse)
        return self.survey.around(context, loss, budget)

    def before_update(self) -> None:
        if self.budget is not None:
            self.budget.before_update()


class _Entry(Override):
    def __init__(self, module: nn.Module, budget: Budget) -> None:
        super().__init__(module, "forward")
        self.budget = budget

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.removed or not can_record():
            return self.inner(*args, **kwargs)
        return self.budget.call(self.inner, args, kwargs)
