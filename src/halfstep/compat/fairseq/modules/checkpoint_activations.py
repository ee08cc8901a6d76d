"""fairseq's `checkpoint_wrapper`, on `halfstep.recompute`."""

from torch import nn

from halfstep.memory.regions import recompute, stop_recomputing

__all__ = ["checkpoint_wrapper", "unwrap_checkpoint"]


def checkpoint_wrapper(m: nn.Module, offload_to_cpu: object = False) -> nn.Module:
    """Recompute the module's activations in backward. In place; returns the module."""
    if hasattr(m, "precheckpoint_forward"):
        raise AssertionError("This module is already checkpointed. Wrap each module once.")
    forward = m.forward
    recompute(m, offload=bool(offload_to_cpu))
    vars(m)["precheckpoint_forward"] = forward
    return m


def unwrap_checkpoint(m: nn.Module) -> nn.Module:
    """Undo `checkpoint_wrapper` on the module and all its descendants."""
    for module in m.modules():
        if vars(module).pop("precheckpoint_forward", None) is not None:
            stop_recomputing(module)
    return m
