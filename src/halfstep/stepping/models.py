"""The options of a run, and all that they put on the models of one call."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from halfstep import devices
from halfstep.memory.attachment import MemoryAttachment
from halfstep.optim.binding import check_steppable, keeps_compact
from halfstep.optim.optimizers import is_compact
from halfstep.precision import Policy, PolicyAttachment, resolve_precision
from halfstep.ranks.fsdp import Shards
from halfstep.scaling import LossScaler
from halfstep.stepping.moving import check_movable
from halfstep.stepping.sharded import check_shardable
from halfstep.weights.attachment import WeightAttachment, parameter_names
from halfstep.weights.quantised import quantised_in


class Options(NamedTuple):
    """Those of `halfstep.prepare`. Pickles of the Lightning plugins name this class."""

    precision: str | torch.dtype | Policy
    state: str
    memory: str | float | None
    clip_norm: float | None
    scaler: LossScaler | None
    offload: str | os.PathLike[str] | None = None
    device: str | int | torch.device | None = None


class ModelGroup:
    """Models that are prepared together. Making one checks them all, and changes nothing."""

    def __init__(
        self, models: list[nn.Module], optimizers: Sequence[Optimizer], options: Options
    ) -> None:
        self.models, self.names = models, parameter_names(models)
        self.device = None if options.device is None else devices.named(options.device)
        self.devices = {self.device or weight.device for weight in self.names}
        if self.device is not None:
            check_movable(models, self.device)
        if options.offload is not None and len(self.devices) > 1:
            raise ValueError(
                "offload= serves one device, but the weights are on "
                f"{' and '.join(sorted(map(str, self.devices)))}. Name one with device=."
            )
        asked = is_compact(options.state)
        self.compact = [each for each in optimizers if keeps_compact(each, asked)]
        half_weights = asked or bool(self.compact)
        policy = resolve_precision(options.precision, self.devices, half_weights=half_weights)
        self.casts, self.shards = PolicyAttachment(models, policy), Shards(models)
        split, self.quantised = set(self.shards.weights), quantised_in(models)
        wanted = self.casts.weight_dtypes(split).items()
        dtypes = {weight: dtype for weight, dtype in wanted if weight not in self.quantised}
        dtypes = self.shards.settle(dtypes, self.casts.asked_dtypes(split))
        self.weights = WeightAttachment(models, dtypes)
        for each in optimizers:
            if self.shards.weights:
                check_shardable(each)
            check_steppable(each, self.weights.changing)
        self.dtypes = dtypes
        memory = "min" if options.memory is None and options.offload is not None else options.memory
        self.memory = MemoryAttachment(models, memory, self.device)
