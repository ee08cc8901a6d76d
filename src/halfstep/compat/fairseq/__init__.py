"""fairseq's activation checkpointing."""

from halfstep.compat._imports import explain_missing_names
from halfstep.compat.fairseq import modules

__all__ = ["modules"]
explain_missing_names(__name__)
