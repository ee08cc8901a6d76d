"""The plugins of Lightning Lite that halfstep provides."""

from halfstep.compat._imports import refusal
from halfstep.compat.lightning_lite.plugins import precision
from halfstep.compat.lightning_lite.plugins.precision import MixedPrecision, Precision

__all__ = ["MixedPrecision", "Precision", "precision"]
__getattr__ = refusal(__name__)
