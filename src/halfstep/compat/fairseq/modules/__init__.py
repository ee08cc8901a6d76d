"""The modules of fairseq that halfstep provides."""

from halfstep.compat._imports import refusal
from halfstep.compat.fairseq.modules import checkpoint_activations

__all__ = ["checkpoint_activations"]
__getattr__ = refusal(__name__)
