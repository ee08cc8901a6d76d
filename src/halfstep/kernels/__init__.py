"""The passes of the update: one interface, with a back end for each kind of device."""

from halfstep.kernels.backends import Kernels
from halfstep.kernels.interface import AdamRule, Rule, SGDRule, Slot

__all__ = ["AdamRule", "Kernels", "Rule", "SGDRule", "Slot"]
