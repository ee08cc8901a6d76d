"""What an accelerator's allocator has handed out."""

from typing import Any

import torch

_C: Any = torch._C


def allocated(device: torch.device) -> int | None:
    """In bytes, or None if the allocator keeps no count, as a pluggable one may not.

    `torch.accelerator.memory_allocated` flattens and sorts every statistic first, which is slow.
    """
    try:
        return _C._accelerator_getDeviceStats(device.index)["allocated_bytes"]["all"]["current"]
    except RuntimeError:
        return None
