"""Spare a step the work of filling and checking its slots, if they are those of the last one.

No check is dropped. Everything that the checks rest on is compared at every step, but for all
tensors at once: the groups, the keys of the state, and each tensor's form and address. No tensor is
held, so state that a user frees or moves is gone at once.
"""

from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from halfstep.internals.guards import form_check
from halfstep.kernels import Slot
from halfstep.kernels.layout import RepeatedSlots, Table
from halfstep.kernels.rules import Rule, trace
from halfstep.weights.moments import ORDER_KEY
from halfstep.weights.state import States, stored_extras

Launch = tuple[Rule, Sequence[Slot]]

_GRAD, _COMPACT = attrgetter("grad"), attrgetter("compact")
_NO_ENTRY: dict[str, Any] = {}


class _Recipe(NamedTuple):
    """Where the tensors of one launch are found."""

    group: int
    places: list[int]  # in that group
    moments: list[str]
    counted: bool
    seeds: list[int | None]
    table: list[Table]  # the back end's, once it has made one


class Repeats:
    """What one optimizer's last update was made of."""

    def __init__(self) -> None:
        self._outline: object = None
        self._recipes: list[_Recipe] = []

    def note(
        self, optimizer: Optimizer, states: States, rules: list[Rule], launches: list[list[Launch]]
    ) -> None:
        """Of an update that has passed all checks, and made no state. `launches`: by group."""
        self._outline, self._recipes = None, []
        for index, (group, some) in enumerate(zip(optimizer.param_groups, launches, strict=True)):
            place = {id(weight): i for i, weight in enumerate(group["params"])}
            for _, slots in some:
                first, seeds = slots[0], [slot.seed for slot in slots]
                keys = {id(v): k for k, v in optimizer.state.get(first.weight, _NO_ENTRY).items()}
                moments = [keys[id(moment)] for moment in first.moments]
                places = [place[id(slot.weight)] for slot in slots]
                counted = first.step is not None
                self._recipes.append(_Recipe(index, places, moments, counted, seeds, []))
        found, self._facts, lasting, grads = self._gather(optimizer, states, rules)
        checked = (slot for some in launches for _, slots in some for slot in slots)
        again = (slot for _, slots in found for slot in slots)
        if all(map(_is_same, checked, again)):  # not so if a weight has outlived its master
            self._is_alike = form_check([*lasting, *grads])
            self._addresses = list(map(Tensor.data_ptr, lasting))
            self._outline = _outline(optimizer, rules)

    def recall(
        self, optimizer: Optimizer, states: States, rules: list[Rule]
    ) -> list[Launch] | None:
        """The launches, unless anything has changed but values, and where the gradients lie."""
        if self._outline is None or self._outline != _outline(optimizer, rules):
            return None
        try:
            launches, facts, lasting, grads = self._gather(optimizer, states, rules)
        except (KeyError, TypeError):  # an entry has lost a key, or is no dict
            return None
        if facts != self._facts or not self._is_alike(*lasting, *grads):
            return None
        return launches if list(map(Tensor.data_ptr, lasting)) == self._addresses else None

    def _gather(
        self, optimizer: Optimizer, states: States, rules: list[Rule]
    ) -> tuple[list[Launch], list[Any], list[Tensor], list[Tensor]]:
        """The launches, what is known of them beside tensors, the lasting tensors, the gradients.

        Loops in Python would take several times as long as these maps.
        """
        launches: list[Launch] = []
        facts, lasting, all_grads = list[Any](), list[Tensor](), list[Tensor]()
        for group, places, keys, counted, seeds, table in self._recipes:
            weights = list(map(optimizer.param_groups[group]["params"].__getitem__, places))
            records = list(map(states.__getitem__, weights))
            entries: list[Any] = list(map(optimizer.state.get, weights, repeat(_NO_ENTRY)))
            extras, grads = stored_extras(records), list(map(_GRAD, weights))
            moments = [list(map(itemgetter(key), entries)) for key in keys]
            steps = list(map(itemgetter("step"), entries)) if counted else []
            facts += map(tuple, entries)
            facts += map(_COMPACT, records)
            facts += map(is_, extras, repeat(None))
            if keys and seeds[0] is not None:
                facts += map(tuple, map(itemgetter(ORDER_KEY), entries))
            lasting += chain(weights, [e for e in extras if e is not None], steps, *moments)
            all_grads += grads
            held = zip(*moments, strict=True) if keys else repeat(())
            rows = zip(weights, extras, grads, held, steps or repeat(None), seeds, strict=False)
            launches.append((rules[group], RepeatedSlots(rows, table)))
        return launches, facts, lasting, all_grads


def _outline(optimizer: Optimizer, rules: list[Rule]) -> list[Any]:
    """For each group: the state that it needs, its parameters, and which have no gradient."""
    return [
        (
            rule.kept(),
            trace(rule)[0].counts_steps,
            list(map(id, group["params"])),
            list(map(is_, map(_GRAD, group["params"]), repeat(None))),
        )
        for rule, group in zip(rules, optimizer.param_groups, strict=True)
    ]


def _is_same(first: Slot, second: Slot) -> bool:
    tensors = ((*slot[:3], slot.step, *slot.moments) for slot in (first, second))
    return all(map(is_, *tensors))
