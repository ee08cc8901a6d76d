"""fairscale's activation checkpointing."""

from halfstep.compat._imports import refusal
from halfstep.compat.fairscale import nn

__all__ = ["nn"]
__getattr__ = refusal(__name__)
