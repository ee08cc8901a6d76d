"""apex's `SyncBatchNorm`, computed by torch's."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import internals


class SyncBatchNorm(internals.SyncableBatchNorm):
    """Not a subclass of torch's, which refuses the CPU even with nothing to synchronise."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last = process_group, channel_last
        self.fuse_relu = fuse_relu

    def _specify_process_group(self, process_group: Any) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """`z` is added to the result, before the ReLU if there is one."""
        shared = self.training and dist.is_initialized()
        shared = shared and dist.get_world_size(self.process_group) > 1
        if shared and input.is_cpu:
            raise RuntimeError(
                "SyncBatchNorm cannot share statistics between CPU ranks, since torch does that "
                "only on accelerators. Leave out convert_syncbn_model, or use nn.GroupNorm."
            )
        compute: Any = nn.SyncBatchNorm.forward if shared else internals.BatchNorm.forward
        if self.channel_last:
            output = compute(self, input.movedim(-1, 1)).movedim(1, -1)
        else:
            output = compute(self, input)
        output = output if z is None else output + z
        return torch.relu(output) if self.fuse_relu else output


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Replace each batch norm. The parameters are new, so make the optimizer afterwards."""
    result = module
    if isinstance(module, internals.BatchNorm):
        settings = (module.eps, module.momentum, module.affine, module.track_running_stats)
        result = SyncBatchNorm(module.num_features, *settings, process_group, channel_last)
        for name, buffer in module.named_buffers(recurse=False):
            result.register_buffer(name, buffer)
        for name in ("weight", "bias"):
            old = getattr(module, name)
            new = None if old is None else nn.Parameter(old.detach().clone(), old.requires_grad)
            setattr(result, name, new)
        result.train(module.training)
    for name, child in module.named_children():
        result.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return result


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group of `group_size` consecutive ranks, or None for 0. Every rank calls it."""
    if group_size == 0:
        return None
    if group_size < 0 or dist.get_world_size() % group_size:
        raise AssertionError(
            f"group_size={group_size} must divide the {dist.get_world_size()} ranks evenly."
        )
    return dist.new_subgroups(group_size)[0]
