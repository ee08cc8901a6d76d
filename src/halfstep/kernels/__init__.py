"""The update, attention and the wide product: in plain torch, and by a back end for each device."""

from halfstep.kernels.backends import Kernels
from halfstep.kernels.layout import Slot

__all__ = ["Kernels", "Slot"]
