"""The part of fairscale.nn that halfstep provides."""

from halfstep.compat.fairscale.nn import checkpoint, misc
from halfstep.compat.fairscale.nn.checkpoint import checkpoint_wrapper

__all__ = ["checkpoint", "checkpoint_wrapper", "misc"]
