"""An older home of `checkpoint_wrapper`."""

from halfstep.compat.fairscale.nn.checkpoint import checkpoint_wrapper

__all__ = ["checkpoint_wrapper"]
