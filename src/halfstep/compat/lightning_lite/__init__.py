"""Lightning Lite's mixed-precision plugin."""

from halfstep.compat._imports import refusal
from halfstep.compat.lightning_lite import plugins

__all__ = ["plugins"]
__getattr__ = refusal(__name__)
