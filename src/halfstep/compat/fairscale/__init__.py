"""fairscale's activation checkpointing."""

from halfstep.compat._imports import explain_missing_names
from halfstep.compat.fairscale import nn

__all__ = ["nn"]
explain_missing_names(__name__)
