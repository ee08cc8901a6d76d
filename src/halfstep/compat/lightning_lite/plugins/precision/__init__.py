"""Precision plugins."""

from halfstep.compat.lightning_lite.plugins.precision import native_amp
from halfstep.compat.lightning_lite.plugins.precision.native_amp import MixedPrecision
from halfstep.compat.lightning_lite.plugins.precision.precision import Precision

__all__ = ["MixedPrecision", "Precision", "native_amp"]
