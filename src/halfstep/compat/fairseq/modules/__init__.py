"""The modules of fairseq that halfstep provides."""

from halfstep.compat.fairseq.modules import checkpoint_activations

__all__ = ["checkpoint_activations"]
