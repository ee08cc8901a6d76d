"""The plugins of Lightning Lite that halfstep provides."""

from halfstep.compat.lightning_lite.plugins import precision
from halfstep.compat.lightning_lite.plugins.precision import MixedPrecision, Precision

__all__ = ["MixedPrecision", "Precision", "precision"]
