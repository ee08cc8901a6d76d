"""Activation checkpointing."""

from halfstep.compat.fairscale.nn.checkpoint import checkpoint_activations
from halfstep.compat.fairscale.nn.checkpoint.checkpoint_activations import (
    checkpoint_wrapper,
    is_checkpointing,
    is_recomputing,
)

__all__ = ["checkpoint_activations", "checkpoint_wrapper", "is_checkpointing", "is_recomputing"]
