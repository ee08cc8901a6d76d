"""The GPU for which a plan is made. Plain tensors on the meta device stand in for its tensors.

Torch cannot run backward on a device that is absent. On the meta device it can, and halfstep takes
the branches there that it takes on any accelerator.
"""

import re
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals import fakes

META = torch.device("meta")
MOVE_TO_GPU = Tensor.cuda
_PLANNED = "halfstep.planned_device"


class Planned(NamedTuple):
    """The device of the plan that is being made."""

    device: torch.device
    capacity: int | None = None  # of a GPU
    piece: int | None = None  # in place of the device's own, where pieces would only cost time


def planned() -> Planned | None:
    found: Any = internals.scoped_value(_PLANNED)
    return found


def planning_for(device: Planned) -> AbstractContextManager[None]:
    return internals.scoping(_PLANNED, device)


def named(device: str | int | torch.device) -> torch.device:
    """The device of a plan. It need not be here."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device).strip().lower()
    if not re.fullmatch(r"(cpu|cuda)(:\d{1,2})?", name):
        raise ValueError(f"A plan can be made for 'cpu' or 'cuda', not for {str(device)!r}.")
    return torch.device("cpu" if name.startswith("cpu") else name)


def stand_in(device: torch.device) -> torch.device:
    """Where a plan keeps the tensors of that device."""
    return device if device.type == "cpu" else META


def fuses_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float
) -> bool:
    """A GPU that is in use is asked. Any other is taken for an Ampere or a later one."""
    if query.ndim != 4 or (mask is not None and mask.requires_grad):
        return False
    grouped, target = query.shape[1] != key.shape[1], planned()
    if target is None or not torch.cuda.is_initialized():
        return not grouped or (mask is None and query.dtype.itemsize == 2)
    with fakes.without_dispatch(), internals.disable_function_modes(), internals.disable_autocast():
        like = {"dtype": query.dtype, "device": target.device}
        small = [torch.empty(1, t.shape[1], 16, t.shape[3], **like) for t in (query, key, value)]  # type: ignore[call-overload]
        bias = None if mask is None else small[0].new_empty(16, 16)
        return fakes.attention_is_fused(*small, bias, dropout=dropout, grouped=grouped)
