"""Load an optimizer's state without ever holding both the old moments and the new ones.

Torch loads all but the moments, and whatever refuses does so then. The moments follow a slice at a
time, once the old ones are gone.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import internals
from halfstep.containers import map_nested, tensors_in
from halfstep.internals.archives import has_others_load_hooks
from halfstep.memory import heap
from halfstep.optim.binding import BoundOptimizer, state_holder
from halfstep.tensors import HALF
from halfstep.weights import moments, slices
from halfstep.weights.masters import FORMATS
from halfstep.weights.state import ParameterState, States

_EXTRAS = frozenset(form.key for form in FORMATS.values())


def loads_plainly(optimizer: Optimizer) -> bool:
    """Whether no code of others reads the moments while they are loaded."""
    kind = type(optimizer)
    return (
        kind.load_state_dict is Optimizer.load_state_dict
        and kind.__setstate__.__module__.startswith(("torch.", "halfstep."))
        and not has_others_load_hooks(optimizer)
    )


def stream_mapped_states(bound: BoundOptimizer, states: States) -> None:
    """For a trainer, which calls `load_state_dict` itself with what lies in a mapped file."""
    loading: list[Incoming] = []

    def before(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        is_mapped = any(map(slices.may_be_mapped, tensors_in(saved)))
        loading[:] = [Incoming(bound, states, saved)] if is_mapped else []
        return loading[0].first if loading else saved

    def after(_: Optimizer) -> None:
        while loading:
            loading.pop().finish()

    holder = state_holder(bound.optimizer)
    bound.on_release(holder.register_load_state_dict_pre_hook(before, prepend=True).remove)
    bound.on_release(holder.register_load_state_dict_post_hook(after).remove)


class Incoming:
    """A saved state on its way into an optimizer. Making one checks it, and changes nothing.

    Attributes:
        first: For `load_state_dict`, which `finish` must follow. It shares no memory with the saved
            state, but for the masters' extras, which halfstep's hooks take out.
    """

    def __init__(self, bound: BoundOptimizer, states: States, saved: Mapping[str, Any]) -> None:
        self._bound, self._states = bound, states
        self._later: dict[Tensor, dict[str, Any]] = {}
        if not loads_plainly(bound.optimizer):
            self.first = slices.deep_copy(saved)
            return
        entries = dict(saved["state"])
        for ours, theirs in zip(bound.optimizer.param_groups, saved["param_groups"], strict=False):
            for weight, index in zip(ours["params"], theirs["params"], strict=False):
                if isinstance(entry := moments.unguarded(entries.get(index)), dict):
                    later = self._later[weight] = self._moments_in(entry, weight)
                    entries[index] = {k: v for k, v in entry.items() if k not in later}
        listed = (entry for entry in entries.values() if isinstance(entry, dict))
        extras = [entry[key] for entry in listed for key in _EXTRAS & entry.keys()]
        self.first = slices.deep_copy({**saved, "state": entries}, shared=extras)

    def _moments_in(self, entry: dict[str, Any], weight: Tensor) -> dict[str, Any]:
        found = {
            key: value
            for key, value in entry.items()
            if isinstance(value, Tensor) and value.ndim and internals.has_own_memory(value)
            if key != "step" and key not in _EXTRAS
        }
        if moments.ORDER_KEY in entry:
            moments.check_packed(entry, weight, self._bound.rule)
            return {**found, moments.ORDER_KEY: list(entry[moments.ORDER_KEY])}
        fits = self._bound.rule is None or all(v.shape == weight.shape for v in found.values())
        return found if fits else {}  # the hooks say what is wrong

    def finish(self) -> None:
        heap.trim()  # the old moments' pages, which the new ones often cannot use
        while self._later:
            weight = next(iter(self._later))
            put_moments(self._bound, self._states[weight], self._later.pop(weight))


def put_moments(bound: BoundOptimizer, state: ParameterState, saved: dict[str, Any]) -> None:
    """Copy them into the parameter's entry, in the run's format and where the run keeps them."""
    if not saved:
        return
    entry, weight, packs = dict(saved), state.weight, bound.compact and state.compact
    convert: Any = moments.pack if packs else partial(moments.unpack, to_host=True)
    if (moments.ORDER_KEY in saved) != packs:
        convert(entry, weight, bound.rule)
        map_nested(slices.hand_back, saved)
        entry = map_nested(Tensor.cpu, entry)  # or a device would hold them twice

    def place(value: Tensor) -> Tensor:
        dtype = weight.dtype if weight.is_floating_point() else value.dtype  # as torch has it
        if moments.ORDER_KEY in entry or weight.dtype in HALF:
            dtype = torch.float32 if value.dtype in HALF else value.dtype
        return slices.copy(state.blank(value, dtype), value)

    held = bound.optimizer.state[weight]
    held.update(map_nested(place, entry))
    convert(held, weight, bound.rule)  # codes that lie in another order than the weight
    state.home.put_away()
