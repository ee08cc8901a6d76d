"""The private calls into `DistributedDataParallel`."""

import inspect
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.internals.assumptions import assumption


def active_ddp() -> Any:
    """The `DistributedDataParallel` whose forward is running, or None."""
    _check_it_shows()
    return nn.parallel.DistributedDataParallel._active_ddp_module


@assumption("DistributedDataParallel names itself in `_active_ddp_module` during its forward")
def _check_it_shows() -> bool:
    """By its code, since trying it would take a process group."""
    calls = ("forward", "_run_ddp_forward", "_inside_ddp_forward", "_active_ddp_module")
    methods = vars(nn.parallel.DistributedDataParallel)
    return all(b in inspect.unwrap(methods[a]).__code__.co_names for a, b in pairwise(calls))


def replicated_by(ddp: Any) -> list[Tensor]:
    """The parameters that it keeps equal on all ranks, in the same order on each."""
    return [*ddp._module_parameters, *ddp._delay_all_reduce_params]


def was_built_for(ddp: Any, dtype: torch.dtype) -> bool:
    """Whether it had a parameter of this dtype when it laid out its buckets."""
    names = {torch.bfloat16: "BFloat16", torch.float16: "Half", torch.float32: "float"}
    return names.get(dtype, "") in ddp._get_ddp_logging_data()["dtypes"]


def is_joining(ddp: Any) -> bool:
    return ddp._join_config.enable


def expect_backward(ddp: Any) -> None:
    """What its forward does so that the coming backward pass is reduced."""
    ddp.reducer._rebuild_buckets()
    ddp.reducer.prepare_for_backward([])


def stop_reducing(ddp: Any) -> None:
    ddp._remove_autograd_hooks()
