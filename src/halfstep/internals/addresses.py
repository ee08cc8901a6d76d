"""The private call that makes a storage of memory that something else owns."""

import torch
from torch import UntypedStorage


def storage_at(address: int, size: int, device: torch.device) -> UntypedStorage:
    """Torch takes the device on trust, and frees nothing when the storage ends."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]
