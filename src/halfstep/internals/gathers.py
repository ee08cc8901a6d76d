"""The private calls that say how long `fully_shard` holds whole weights and gradients."""

from typing import Any

import torch


def stays_gathered(group: Any) -> bool:
    """Whether its weights outlast its forward or its backward, whole or split over fewer ranks."""
    return group.post_forward_mesh_info != group.mesh_info or not group.reshard_after_backward


def defers_reduction(group: Any) -> bool:
    """Whether its whole gradients outlast a backward: the coming one, or the last."""
    return not group.reduce_grads or any(
        each.unsharded_accumulated_grad is not None
        or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        for each in group.fsdp_params
    )


def reduction_dtype(group: Any) -> torch.dtype | None:
    """The widest, or None for that of the gradients. In torch 2.16 a group has no policy."""
    asked = filter(None, (each.mp_policy.reduce_dtype for each in group.fsdp_params))
    return max(asked, key=lambda dtype: dtype.itemsize, default=None)


def prefetched_by(module: Any) -> int:
    """How many other units are gathered while this one runs."""
    state = module._get_fsdp_state()
    return max(1, len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch))
