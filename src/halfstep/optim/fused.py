"""Sort an optimizer's parameters into launches of the kernels."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.devices.late import Readings
from halfstep.internals.optim import refuse_new_settings
from halfstep.kernels import Kernels, Slot
from halfstep.kernels.bounds import check_storages
from halfstep.kernels.rules import Rule, trace
from halfstep.kernels.rules.adam import Adam
from halfstep.kernels.rules.muon import Muon
from halfstep.kernels.rules.sgd import SGD
from halfstep.optim.repeats import Launch, Repeats
from halfstep.tensors import CASTABLE
from halfstep.weights.moments import has_moments, in_format
from halfstep.weights.state import States

_TORCH_RULES: dict[type, type[Rule]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
    torch.optim.SGD: SGD,
    torch.optim.Muon: Muon,
}


def rule_of(kind: type) -> type[Rule] | None:
    """The one that this very class follows. A subclass may have changed it."""
    rule = _TORCH_RULES.get(kind) or vars(kind).get("rule")
    return rule if isinstance(rule, type) and issubclass(rule, Rule) else None


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Each once, since a tied weight may be listed twice."""
    return list(dict.fromkeys(w for group in optimizer.param_groups for w in group["params"]))


def compact_refusal(cause: str) -> ValueError:
    return ValueError(
        f"The state cannot be compact, because {cause}. state='compact' serves torch.optim.Adam, "
        "AdamW and SGD, torch.optim.Muon, and halfstep.optim.AdamW and SGD, on plain parameters "
        "with dense gradients, without amsgrad, differentiable or hooks on step(), and with "
        "beta1 <= beta2. For anything else use state='exact'."
    )


def check_compact(rule: type[Rule], groups: Iterable[Mapping[str, Any]]) -> None:
    for group in groups:
        obstacle = "differentiable=True" if group.get("differentiable") else None
        if obstacle := obstacle or rule.from_group(group).why_not_compact():
            raise compact_refusal(f"the optimizer has {obstacle}")


class FusedUpdate:
    """One step of one optimizer. Making it checks the groups, and changes nothing.

    Attributes:
        left_over: The weights with gradients that the kernels do not serve: sparse, complex,
            fp64, tensor subclasses, or among `aliased`. The optimizer's own code steps them.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        kind: type[Rule],
        states: States,
        aliased: Container[Tensor],
        repeats: Repeats,
    ) -> None:
        refuse_new_settings(optimizer)
        self._optimizer, self._states, self._repeats = optimizer, states, repeats
        self._rules = [kind.from_group(group) for group in optimizer.param_groups]
        for rule, group in zip(self._rules, optimizer.param_groups, strict=True):
            rule.check(group["params"])
        self._earlier: list[tuple[Tensor, Any]] = []  # what new entries have replaced
        self.left_over: list[Tensor] = []
        self._ready = repeats.recall(optimizer, states, self._rules) or []
        groups = () if self._ready else optimizer.param_groups
        self._served = [self._sort(group["params"], aliased) for group in groups]

    def _sort(
        self, params: list[Tensor], aliased: Container[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        served = []
        for weight in dict(zip(map(id, params), params, strict=True)).values():  # ties once
            if (grad := weight.grad) is None:
                continue
            if _is_plain(weight, grad) and not (aliased and weight in aliased):
                served.append((weight, grad))
            else:
                self._leave(weight)
        return served

    def _leave(self, weight: Tensor) -> None:
        cause = (
            f"a parameter of shape {list(weight.shape)} has a sparse gradient, is a tensor "
            "subclass, or shares memory with another"
        )
        if self._states[weight].compact:
            raise compact_refusal(cause)
        if not isinstance(self._optimizer, tuple(_TORCH_RULES)):
            raise ValueError(f"This optimizer has only the fused update, but {cause}, or is fp64.")
        self.left_over.append(weight)

    def allocate(self, kernels: Kernels) -> None:
        """Make and check all the state that the kernels need. `close` or `take_back` follows."""
        if not self._ready:
            self._fill_slots(kernels)
        for rule, slots in self._ready:
            if not rule.is_elementwise:
                _try_room(rule, [slot.weight for slot in slots], kernels)

    def _fill_slots(self, kernels: Kernels) -> None:
        by_group = list(map(self._launches, self._rules, self._served))
        self._ready = [launch for launches in by_group for launch in launches]
        slots = [slot for _, some in self._ready for slot in some]
        kernels.check(slots, lambda weight: self._states[weight].name)
        if slots and not (self._earlier or self.left_over):
            self._repeats.note(self._optimizer, self._states, self._rules, by_group)

    def check_gradients(self) -> None:
        """For a caller that has not taken their norm, which does this."""
        check_storages([slot.grad for _, slots in self._ready for slot in slots], "a gradient")

    def is_tame(self, norm: float) -> bool:
        return all(rule.is_tame(norm) for rule in self._rules)

    def apply(self, kernels: Kernels, multiplier: Tensor, applied: Tensor) -> None:
        for rule, slots in self._ready:
            rule.apply(kernels, slots, multiplier, applied)

    def take_back(self) -> None:
        """A first step that failed leaves no state."""
        _put_back(self._optimizer, self._earlier, False)

    def close(self, applied: Tensor, later: Readings) -> None:
        """Nor does one that was skipped."""
        if self._earlier:
            later.add(applied, partial(_put_back, self._optimizer, self._earlier))

    def _launches(self, rule: Rule, served: list[tuple[Tensor, Tensor]]) -> list[Launch]:
        """The slots of one launch are all new or not, and all compact or not."""
        kept, counted = rule.kept(), trace(rule)[0].counts_steps
        entries = self._optimizer.state
        seeds: dict[int, int] = {}
        alike: dict[tuple[bool, bool], list[Slot]] = defaultdict(list)
        for weight, grad in served:
            state = self._states[weight]
            if state.compact and not seeds:
                seeds = {id(each): i for i, each in enumerate(weights_of(self._optimizer))}
            entry = entries.get(weight)
            first = bool(kept) and not (entry and has_moments(entry, kept[0]))
            if first or (entry is None and (counted or state.compact)):
                self._earlier.append((weight, entry))
                entry = entries[weight] = in_format(dict(entry or {}), compact=state.compact)
            elif entry is None:
                entry = {}
            seed = seeds[id(weight)] if state.compact else None
            alike[first, state.compact].append(state.slot(grad, entry, rule, counted, seed))
        return [
            (dataclasses.replace(rule, first=True) if first else rule, slots)
            for (first, _), slots in alike.items()
        ]


def _try_room(rule: Rule, weights: list[Tensor], kernels: Kernels) -> None:
    """If a stage's temporaries do not fit, that should show before any weight has changed."""
    for device in {weight.device for weight in weights}:
        size = rule.temporaries(kernels, [weight for weight in weights if weight.device == device])
        torch.empty(size, dtype=torch.uint8, device=device)


def _put_back(optimizer: Optimizer, earlier: list[tuple[Tensor, Any]], applied: object) -> None:
    for weight, entry in () if applied else earlier:
        if entry is None:
            optimizer.state.pop(weight, None)
        elif weight in optimizer.state:
            optimizer.state[weight] = entry


def _is_plain(weight: Tensor, grad: Tensor) -> bool:
    return (
        (type(weight) is nn.Parameter or type(weight.data) is Tensor)
        and type(grad) is Tensor
        and weight.dtype in CASTABLE
        and grad.dtype in CASTABLE
        and grad.layout is torch.strided
        and grad.shape == weight.shape
        and not grad.is_neg()
    )
