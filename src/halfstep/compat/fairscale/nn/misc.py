"""An older home of `checkpoint_wrapper`."""

from halfstep.compat._imports import refusal
from halfstep.compat.fairscale.nn.checkpoint import checkpoint_wrapper

__all__ = ["checkpoint_wrapper"]
__getattr__ = refusal(__name__)
