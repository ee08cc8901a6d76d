"""Leave a frozen base out of a saved run, and make sure that it is loaded onto the same one."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import errors
from halfstep.tensors import CASTABLE, dtype_name
from halfstep.weights import masters, quantised, slices
from halfstep.weights.attachment import module_names
from halfstep.weights.state import States
from halfstep.wrappers import merging_methods


def leave_out(model: nn.Module, states: States, saved: dict[str, Any]) -> dict[str, Any]:
    """Take what was never trained or edited out of `saved`. Returns a record of each."""
    ours = model.state_dict(keep_vars=True)
    fixed = quantised.unloadable(ours)

    @functools.cache  # ties are read once
    def record(value: Tensor, is_fixed: bool) -> dict[str, Any] | None:
        is_base = is_fixed or (isinstance(value, nn.Parameter) and states[value].is_untouched())
        return record_of(value) if is_base else None

    records = {}
    for key, value in ours.items():
        if isinstance(value, Tensor) and (found := record(value, key in fixed)):
            records[key] = found
            del saved[key]
    return records


def record_of(value: Tensor) -> dict[str, Any]:
    total = slices.checksum(value.detach().as_subclass(Tensor))
    return {"shape": list(value.shape), "dtype": value.dtype, "crc32": total}


def check(model: nn.Module, states: States, records: Mapping[str, Any]) -> None:
    ours = model.state_dict(keep_vars=True) if records else {}
    for key, value in ours.items():
        if key in records:
            check_weight(key, value, states, records[key])


def check_weight(key: str, value: Tensor, states: States, record: Mapping[str, Any]) -> None:
    if difference := _difference(value, states, record):
        raise ValueError(
            f"The run was saved with frozen=False on another base: {key!r} is the first weight "
            f"that differs ({difference}). Build the model from the same pretrained weights, "
            "edited and prepared as they were then; also if this run has changed it since the "
            "save. Nothing was loaded."
        )


def _difference(value: Tensor, states: States, record: Mapping[str, Any]) -> str | None:
    weight, dtype = value.detach().as_subclass(Tensor), record["dtype"]
    if list(weight.shape) != record["shape"]:
        return f"its shape was {record['shape']}, and is {list(weight.shape)}"
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{dtype!r} is no dtype")
    if dtype is weight.dtype or (dtype in CASTABLE and weight.dtype in CASTABLE):
        extra = states[value].extra() if value in states else None
        if slices.checksum(masters.streamed(weight, extra, dtype)) == record["crc32"]:
            return None
    if dtype is weight.dtype:
        return "it has other values"
    return f"it was {dtype_name(dtype)}, and is {dtype_name(weight.dtype)} with other values"


def warn_if_merged(models: Sequence[nn.Module], verb: str, harm: str) -> None:
    """Only a plain attribute says that the base holds an adapter, and no `state_dict` has that."""
    if any(merging_methods(module) and module.merged for module in module_names(models)):
        errors.warn(f"The run is {verb} while an adapter is merged. {harm}. Unmerge it first.")


def drop_masters(model: nn.Module, states: States, records: Mapping[str, Any]) -> None:
    """A weight that has been unfrozen since may have moved by less than its last bit."""
    ours = model.state_dict(keep_vars=True) if records else {}
    for key in records:
        if ours[key] in states and (state := states[ours[key]]).extra() is not None:
            state.write(state.weight)
