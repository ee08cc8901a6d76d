"""Make `optimizer.state_dict()` and `load_state_dict()` exact for 16-bit weights.

A 16-bit parameter's entry gains the extra of its master and a checksum of the weight that the extra
completes. A parameter that has no entry yet gets one under "master.<index>", since torch's
optimizers take any entry under the index itself as a sign that their own state is there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import errors
from halfstep.containers import map_nested
from halfstep.kernels.formats import COMPACT_EXTRA
from halfstep.optim.fused import check_compact, weights_of
from halfstep.tensors import CASTABLE, HALF, at_least_fp32
from halfstep.weights import moments
from halfstep.weights.masters import FORMATS, SavedExtra
from halfstep.weights.state import States

_CHECKSUM_KEY = "weight_crc32"


class StateDictHooks:
    """The hooks on one optimizer, which also keep its state in the format that it asks for.

    Attributes:
        unclaimed: The extras last loaded, for an optimizer that steps alone, where nothing sees
            the model being loaded after it. None in a run.
        is_new: Whether no update has yet shown that the state gives finite weights.
    """

    def __init__(self, states: States, rule: moments.Kind = None, compact: bool = False) -> None:
        self.states, self.rule, self.compact = states, rule, compact
        self.unclaimed: dict[Tensor, SavedExtra] | None = None
        self.is_new = self._with_masters = True
        self._loading: list[tuple[Tensor, Any, SavedExtra | None]] = []
        self._handles: list[Any] = []

    def attach(self, optimizer: Optimizer) -> None:
        self._handles += [
            optimizer.register_state_dict_post_hook(self._add_masters),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def is_attached(self) -> bool:
        return bool(self._handles)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def adopt(self, optimizer: Optimizer) -> None:
        """Take over state that the optimizer made or loaded before it was ours."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, weight in enumerate(weights):
            if (saved := _pop_extra(optimizer.state, weight, index)) is not None:
                self.states[weight].offer(saved)
            widen_entry(optimizer, weight)
        self.conform(optimizer)

    def conform(self, optimizer: Optimizer) -> None:
        """Bring masters and moments into the format that this optimizer keeps."""
        for weight in weights_of(optimizer):
            state, entry = self.states[weight], optimizer.state.get(weight)
            if self.compact:
                state.make_compact()
            if isinstance(entry, dict):
                packs = self.compact and state.compact
                (moments.pack if packs else moments.unpack)(entry, weight, self.rule)
                optimizer.state[weight] = moments.in_format(entry, compact=packs)
            state.home.put_away()

    def claim_masters(self) -> None:
        """Complete the weights that were loaded after the optimizer's state."""
        for weight, saved in (self.unclaimed or {}).items():
            if weight.dtype is saved.dtype:
                self.states[weight].offer(saved)

    @contextmanager
    def without_masters(self) -> Iterator[None]:
        """For a saved run, which has them in place of the weights."""
        self._with_masters = False
        try:
            yield
        finally:
            self._with_masters = True

    def _add_masters(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self.claim_masters()
        state = state_dict["state"]
        for key, entry in state.items():  # saved entries are plain dicts
            state[key] = moments.in_format(entry, compact=False)
        for index, weight in _indexed(optimizer, state_dict) if self._with_masters else ():
            if index in state:
                state[index] = moments.guarded(state[index])
            saved = self.states[weight].saved_extra()
            if saved is not None:
                key = index if state.get(index) else f"master.{index}"
                name = FORMATS[saved.dtype, saved.extra.dtype is COMPACT_EXTRA].key
                extra = {name: saved.extra, _CHECKSUM_KEY: saved.checksum}
                state[key] = {**state.get(key, {}), **extra}

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Keep from torch what it would round to the parameter's dtype."""
        state = {key: moments.unguarded(entry) for key, entry in state_dict["state"].items()}
        self._loading = []
        if self.compact and self.rule is not None:
            groups = [{**optimizer.defaults, **group} for group in state_dict["param_groups"]]
            check_compact(self.rule, groups)
        for index, weight in _indexed(optimizer, state_dict):
            saved = _pop_extra(state, index, index)
            entry = state.get(index) if weight.dtype in HALF else None
            if isinstance(given := state.get(index), dict) and moments.ORDER_KEY in given:
                moments.check_packed(given, weight, self.rule)
                entry, state[index] = given, {"step": given.get("step", 0)}
            elif isinstance(given, dict) and self.rule and (entry or self._packs(weight)):
                # Torch's own copy would take the device's memory for nothing.
                entry, state[index] = given, {k: v for k, v in given.items() if k == "step"}
            elif entry:  # rounded as torch would, which warns of that from 2.16 on
                rounded = partial(Tensor.to, dtype=weight.dtype)
                state[index] = map_nested(rounded, entry, skip=lambda key, _: key == "step")
            self._loading.append((weight, entry, saved))
        return {**state_dict, "state": state}

    def _packs(self, weight: Tensor) -> bool:
        return self.compact and self.states[weight].suits_compact()

    def _after_load(self, optimizer: Optimizer) -> None:
        loading, self._loading, self.is_new = self._loading, [], True
        for weight, entry, saved in loading:
            if self.compact:
                self.states[weight].make_compact()
            self.states[weight].forget_loads()
            # What has yet to change its format goes to the device in the new one.
            stays = entry and self.rule and (moments.ORDER_KEY in entry) != self._packs(weight)
            for key, value in (entry or {}).items():
                if key != "step":
                    optimizer.state[weight][key] = _wide(value, None if stays else weight.device)
            if saved is not None:
                self.states[weight].offer(saved)
        if self.unclaimed is not None:
            self.unclaimed = {weight: saved for weight, _, saved in loading if saved is not None}
        self.conform(optimizer)


def widen_entry(optimizer: Optimizer, weight: Tensor) -> None:
    """State that was made outside a step has taken the dtype of the weight, not of its master."""
    if weight in optimizer.state and weight.dtype in CASTABLE:
        entry = moments.unguarded(optimizer.state[weight])
        optimizer.state[weight] = map_nested(at_least_fp32, entry)


def _indexed(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        yield from zip(saved["params"], group["params"], strict=False)  # torch reports a mismatch


def carries_extra(state: dict[Any, Any], key: Any, index: int) -> bool:
    entry = state.get(f"master.{index}") or state.get(key)
    return isinstance(entry, dict) and _CHECKSUM_KEY in entry


def _pop_extra(state: dict[Any, Any], key: Any, index: Any) -> SavedExtra | None:
    """Edits `state`, but none of its entries."""
    entry = state.pop(f"master.{index}", None) or state.get(key)
    if not isinstance(entry, dict):
        return None
    for (dtype, compact), (_, name) in FORMATS.items():
        if name in entry:
            rest = {k: v for k, v in entry.items() if k not in (name, _CHECKSUM_KEY)}
            if entry is state.get(key):
                state[key] = rest
            if compact:  # a byte survives any cast
                return SavedExtra(dtype, entry[name].to(COMPACT_EXTRA), entry[_CHECKSUM_KEY])
            if entry[name].dtype not in HALF:
                return SavedExtra(dtype, entry[name], entry[_CHECKSUM_KEY])
            errors.warn(
                "The optimizer's state was loaded onto 16-bit parameters before halfstep.prepare, "
                "so torch rounded it and the masters are lost. Load it after prepare.",
            )
    return None


def _wide(value: Any, device: torch.device | None) -> Any:
    return map_nested(lambda tensor: at_least_fp32(tensor).to(device), value)
