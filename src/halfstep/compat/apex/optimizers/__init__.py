"""apex's fused optimizers."""

from halfstep.compat.apex.optimizers.fused_adam import FusedAdam
from halfstep.compat.apex.optimizers.fused_lamb import FusedLAMB
from halfstep.compat.apex.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]
