"""Lightning Lite's mixed-precision plugin."""

from halfstep.compat._imports import explain_missing_names
from halfstep.compat.lightning_lite import plugins

__all__ = ["plugins"]
explain_missing_names(__name__)
