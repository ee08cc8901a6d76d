"""Training in several processes."""

from halfstep.compat.apex.parallel import LARC, distributed
from halfstep.compat.apex.parallel.distributed import DistributedDataParallel, Reducer
from halfstep.compat.apex.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "distributed",
]
