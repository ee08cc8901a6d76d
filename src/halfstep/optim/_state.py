"""Make `optimizer.state_dict()` and `load_state_dict()` exact for 16-bit weights.

A 16-bit parameter's entry gains the extra of its master and a checksum of the weight that the extra
completes. A parameter that has no entry yet gets one under "master.<index>", since torch's
optimizers take any entry under the index itself as a sign that their own state is there.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._nested import map_nested
from halfstep.kernels.formats import COMPACT_EXTRA, HALF_DTYPES
from halfstep.optim import _compact
from halfstep.optim._stand_ins import weights_of
from halfstep.weights.masters import Masters, SavedExtra

# By the weight's dtype, and whether the extra is compact.
_EXTRA_KEYS = {
    (torch.bfloat16, False): "bf16_remainder",
    (torch.float16, False): "fp16_master",
    (torch.bfloat16, True): "bf16_remainder8",
    (torch.float16, True): "fp16_remainder8",
}
_CHECKSUM_KEY = "weight_crc32"


class ExactState:
    def __init__(self, optimizer: Optimizer, masters: Masters, *, compact: bool = False) -> None:
        self.masters, self.compact = masters, compact
        # Set by an optimizer that steps alone, where nothing sees the model being loaded after it.
        self.unclaimed: dict[Tensor, SavedExtra] | None = None
        self._with_masters = True
        self._loading: list[tuple[Tensor, Any, SavedExtra | None]] = []
        self._handles = [
            optimizer.register_state_dict_post_hook(self._add_masters),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def adopt(self, optimizer: Optimizer) -> None:
        """Take over state that the optimizer made or loaded before it was ours."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, weight in enumerate(weights):
            saved = _pop_extra(optimizer.state, weight, index)
            if saved is not None:
                self.masters.offer(weight, saved)
            if weight in optimizer.state and weight.dtype in (torch.float32, *HALF_DTYPES):
                optimizer.state[weight] = map_nested(_at_least_fp32, optimizer.state[weight])
        self.conform(optimizer)

    def conform(self, optimizer: Optimizer) -> None:
        """Bring masters and moments into the format that this optimizer keeps."""
        weights = weights_of(optimizer)
        if self.compact:
            self.masters.make_compact(weights)
        for weight in weights:
            state = optimizer.state.get(weight)
            if isinstance(state, dict):
                wanted = self.compact and weight in self.masters.compact
                (_compact.pack if wanted else _compact.unpack)(state, weight)

    def claim_masters(self) -> None:
        """Complete the weights that were loaded after the optimizer's state."""
        for weight, saved in (self.unclaimed or {}).items():
            if weight.dtype is saved.dtype:
                self.masters.offer(weight, saved)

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
        for index, weight in _indexed(optimizer, state_dict) if self._with_masters else ():
            saved = self.masters.saved_extra(weight)
            if saved is not None:
                key = index if state.get(index) else f"master.{index}"
                name = _EXTRA_KEYS[saved.dtype, saved.extra.dtype is COMPACT_EXTRA]
                extra = {name: saved.extra, _CHECKSUM_KEY: saved.checksum}
                state[key] = {**state.get(key, {}), **extra}

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Keep from torch what it would round to the parameter's dtype."""
        state = dict(state_dict["state"])
        self._loading = []
        if self.compact:
            _compact.check_options(state_dict["param_groups"])
        for index, weight in _indexed(optimizer, state_dict):
            saved = _pop_extra(state, index, index)
            entry = state.get(index) if weight.dtype in HALF_DTYPES else None
            if isinstance(state.get(index), dict) and _compact.ORDER_KEY in state[index]:
                entry = state[index]
                _compact.check_packed(entry, weight)
                state[index] = {"step": entry.get("step", 0)}
            self._loading.append((weight, entry, saved))
        return {**state_dict, "state": state}

    def _after_load(self, optimizer: Optimizer) -> None:
        loading, self._loading = self._loading, []
        if self.compact:
            self.masters.make_compact(weights_of(optimizer))
        self.masters.withdraw_offers([weight for weight, _, _ in loading])
        for weight, entry, saved in loading:
            for key, value in (entry or {}).items():
                if key != "step":
                    optimizer.state[weight][key] = _on_device(value, weight.device)
            if saved is not None:
                self.masters.offer(weight, saved)
        if self.unclaimed is not None:
            self.unclaimed = {weight: saved for weight, _, saved in loading if saved is not None}
        self.conform(optimizer)


def _indexed(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        yield from zip(saved["params"], group["params"], strict=False)  # torch reports a mismatch


def _pop_extra(state: dict[Any, Any], key: Any, index: Any) -> SavedExtra | None:
    """Edits `state`, but none of its entries."""
    entry = state.pop(f"master.{index}", None) or state.get(key)
    if not isinstance(entry, dict):
        return None
    for (dtype, compact), name in _EXTRA_KEYS.items():
        if name in entry:
            rest = {k: v for k, v in entry.items() if k not in (name, _CHECKSUM_KEY)}
            if entry is state.get(key):
                state[key] = rest
            if compact:  # a byte survives any cast
                return SavedExtra(dtype, entry[name].to(COMPACT_EXTRA), entry[_CHECKSUM_KEY])
            if entry[name].dtype not in HALF_DTYPES:
                return SavedExtra(dtype, entry[name], entry[_CHECKSUM_KEY])
            warnings.warn(
                "The optimizer's state was loaded onto 16-bit parameters before halfstep.prepare, "
                "so torch rounded it and the masters are lost. Load it after prepare.",
                stacklevel=1,
            )
    return None


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def _on_device(value: Any, device: torch.device) -> Any:
    return map_nested(lambda tensor: _at_least_fp32(tensor).to(device), value)
