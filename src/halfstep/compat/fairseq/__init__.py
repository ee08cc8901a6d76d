"""fairseq's activation checkpointing."""

from halfstep.compat._imports import refusal
from halfstep.compat.fairseq import modules

__all__ = ["modules"]
__getattr__ = refusal(__name__)
