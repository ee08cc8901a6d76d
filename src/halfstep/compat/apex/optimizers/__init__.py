"""apex's fused optimizers."""

from halfstep.compat.apex.optimizers.fused_adagrad import FusedAdagrad
from halfstep.compat.apex.optimizers.fused_adam import FusedAdam
from halfstep.compat.apex.optimizers.fused_lamb import FusedLAMB
from halfstep.compat.apex.optimizers.fused_mixed_precision_lamb import FusedMixedPrecisionLamb
from halfstep.compat.apex.optimizers.fused_novograd import FusedNovoGrad
from halfstep.compat.apex.optimizers.fused_sgd import FusedSGD

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
]
