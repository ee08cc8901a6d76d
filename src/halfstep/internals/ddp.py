"""The private calls into `DistributedDataParallel`."""

from typing import Any

import torch
from torch import Tensor, nn


def active_ddp() -> Any:
    """The `DistributedDataParallel` whose forward is running, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def replicated_by(ddp: Any) -> list[Tensor]:
    """The parameters that it keeps equal on all ranks, in the same order on each."""
    return [*ddp._module_parameters, *ddp._delay_all_reduce_params]


def was_built_for(ddp: Any, dtype: torch.dtype) -> bool:
    """Whether it had a parameter of this dtype when it laid out its buckets."""
    names = {torch.bfloat16: "BFloat16", torch.float16: "Half", torch.float32: "float"}
    return names.get(dtype, "") in ddp._get_ddp_logging_data()["dtypes"]


def is_joining(ddp: Any) -> bool:
    return ddp._join_config.enable
