"""The private calls that give a storage other memory, under all the tensors that use it."""

import torch
from torch import Tensor, UntypedStorage

from halfstep.internals.assumptions import assumption, trial_leaf


def can_swap_memory() -> bool:
    return hasattr(UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """With the memory go its size, its owner and whether it can be resized."""
    _check_memory_swaps()
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def storage_users(tensor: Tensor) -> int:
    """How many tensors share its storage, with itself. An array from `numpy()` holds one."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


@assumption("views follow a swap of their storage's memory, and they can be counted")
def _check_memory_swaps() -> bool:
    tensor = trial_leaf().detach().clone()
    view, other = tensor[1:], torch.frombuffer(bytearray(tensor.nbytes), dtype=torch.uint8)
    swap_memory(tensor.untyped_storage(), other.untyped_storage())
    followed = not view.item() and not tensor.untyped_storage().resizable()
    return followed and (storage_users(tensor), storage_users(other)) == (2, 1)
