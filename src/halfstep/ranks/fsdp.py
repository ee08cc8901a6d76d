"""Work on a model that `fully_shard` has split.

Each local shard is wrapped in an ordinary `Parameter` that shares its memory. Masters, moments and
kernels know only those, so they never see a DTensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import errors
from halfstep.changes import Changes
from halfstep.internals import fsdp, gathers
from halfstep.ranks.agreement import Ranks
from halfstep.tensors import HALF
from halfstep.weights.attachment import parameter_names
from halfstep.weights.gradients import Gradients
from halfstep.weights.state import ParameterState, States, sum_in

SHARD_FIRST = (
    "Call `fully_shard` on the blocks and the model, build the optimizer, and call "
    "halfstep.prepare before the first forward pass."
)


class ShardState(ParameterState):
    """The record of a sharded parameter, whose `weight` is this rank's part."""

    parameter: Any

    def __init__(self, parameter: Tensor, unit: Any) -> None:
        super().__init__(parameter)
        self._part, self._unit = nn.Parameter(fsdp.local(parameter), False), unit

    @property
    def weight(self) -> Tensor:
        shard = fsdp.local(self.parameter)
        if self._part.data_ptr() != shard.data_ptr():  # FSDP moves a shard when it pads it
            self._part.data = shard
        return self._part.requires_grad_(self.parameter.requires_grad)

    @weight.setter
    def weight(self, _: Tensor) -> None:
        """It follows the parameter."""

    def spread(self, part: Tensor) -> Any:
        """The tensor, split like the parameter, of which this rank has `part`."""
        from torch.distributed.tensor import DTensor

        like = self.parameter
        layout = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(part, like.device_mesh, like.placements, **layout)

    def whole(self) -> Tensor:
        """On the CPU. It is a collective."""
        return self.spread(self.read()).full_tensor().cpu()

    def _take(self, data: Tensor, extra: Any, grad: Tensor | None, fresh: bool = False) -> None:
        super()._take(data, extra, grad, fresh)
        # Assigning `.data` would leave the shard as it is.
        new = nn.Parameter(self.spread(data), self.parameter.requires_grad)
        vars(new).update(vars(self.parameter))
        torch.utils.swap_tensors(self.parameter, new)
        fsdp.adopt_shard(self._unit, self.parameter)


class Shards:
    """The sharded weights of some models. Making one checks them; only `attach` changes them."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = [module for model in models for module in model.modules()]
        self._units = list(dict.fromkeys(u for m in modules for u in fsdp.fsdp_groups(m)))
        parents = filter(fsdp.spans_units, filter(fsdp.is_unit, modules))
        self._outer = {unit for module in parents for unit in fsdp.fsdp_groups(module)}
        self._modules = list(filter(fsdp.is_unit, modules))
        self.weights = [weight for unit in self._units for weight in fsdp.sharded_in(unit)]
        self._names = parameter_names(models)
        if any(weight not in self._names for weight in self.weights):
            raise RuntimeError(f"The sharded model has already been called. {SHARD_FIRST}")
        ours = set(self.weights)
        split = [n for w, n in self._names.items() if fsdp.is_dtensor(w) and w not in ours]
        if split or len({weight.device_mesh for weight in self.weights}) > 1:
            raise TypeError(
                "halfstep serves parameters that `fully_shard` has split over one mesh, and no "
                f"other DTensors, such as those of tensor parallelism. {SHARD_FIRST}"
            )
        for unit in self._units:
            if option := fsdp.unsupported_fsdp_option(unit):
                raise ValueError(
                    f"fully_shard was given {option}, which halfstep cannot be combined with. "
                    "Leave it out; for 16 bits, give precision= to halfstep.prepare."
                )

    def settle(
        self, wanted: Mapping[Tensor, torch.dtype], asked: Mapping[Tensor, torch.dtype]
    ) -> dict[Tensor, torch.dtype]:
        """The `wanted` dtypes, but those that the policy `asked` for where a unit needs one."""
        dtypes = dict(wanted)
        for unit in self._units:
            weights = fsdp.sharded_in(unit)
            trained = [weight for weight in weights if weight.requires_grad]
            if len({dtypes.get(w, w.dtype) for w in trained}) > 1:
                dtypes.update({w: asked[w] for w in trained if w in asked and w in wanted})
            if len({dtypes.get(w, w.dtype) for w in trained}) > 1:
                raise ValueError(
                    f"The policy would store {errors.listing(map(self._names.get, weights), 3)} in "
                    "several dtypes, but they are one FSDP unit. Call `fully_shard` on each module "
                    "that has a dtype of its own, or use a '-mixed' precision."
                )
            if fsdp.gathered_in(unit):
                raise RuntimeError(f"The sharded model has already been called. {SHARD_FIRST}")
        if rounded := [self._names[w] for w, dtype in dtypes.items() if dtype is not wanted[w]]:
            errors.warn(
                f"The model needs {errors.listing(rounded, 3)} in fp32, but an FSDP unit has one "
                "dtype, so they are stored in 16 bits. Use a '-mixed' precision, or call "
                "`fully_shard` on a module that holds only such parameters."
            )
        return dtypes

    def attach(self, states: States) -> None:
        for unit in self._units:
            for weight in fsdp.sharded_in(unit):
                state = states[weight] = ShardState(weight, unit)
                states[state.weight] = state

    def enlist(self, ranks: Ranks, gradients: Gradients, changes: Changes) -> None:
        first: Any = self.weights[0]
        mesh = first.device_mesh
        places = zip(first.placements, mesh.get_coordinate(), strict=True)
        is_copy = any(placement.is_replicate() and index for placement, index in places)
        ranks.enlist(mesh.get_all_groups(), first.device, self.weights if is_copy else ())
        self._gradients = gradients
        for weight in self.weights:
            if weight.requires_grad:
                changes.add(weight.register_post_accumulate_grad_hook(self._admit).remove)

    def _admit(self, weight: Tensor) -> None:
        if self._gradients.admit(weight) is not None:
            raise RuntimeError(
                "Another run's backward has left gradients on this sharded model, and FSDP has "
                "already added them. Freeze it meanwhile with requires_grad_(False)."
            )

    def gathered(self) -> tuple[int, list[Tensor]]:
        """The most bytes that FSDP holds in a pass beside the shards; and the whole weights.

        A unit that runs has its weights and gradients whole. Beside them lie the buffers of the
        units that are prefetched, and of the last one's reduction or the next one's gathering.
        """
        lasting = passing = 0
        ahead = max(map(gathers.prefetched_by, self._modules))
        for unit in self._units:
            shards, deferred = fsdp.sharded_in(unit), gathers.defers_reduction(unit)
            trained = [weight for weight in shards if weight.requires_grad]
            weights = sum(weight.numel() * weight.element_size() for weight in shards)
            count = sum(weight.numel() for weight in trained)
            size = max((weight.element_size() for weight in trained), default=0)
            sent = max(size, (gathers.reduction_dtype(unit) or torch.uint8).itemsize)
            gradients, buffer = count * size, count * (max(sent, 4) if deferred else sent)
            lasting += buffer * deferred
            if unit in self._outer:  # its own buffers come and go before and after the others'
                lasting += weights + gradients
                passing = max(passing, weights, buffer)
            elif gathers.stays_gathered(unit):
                lasting += weights
                passing = max(passing, max(weights, gradients) + max(weights, buffer))
            else:
                passing = max(passing, (1 + ahead) * weights + max(weights, gradients) + buffer)
        return lasting + passing, [each for unit in self._units for each in fsdp.gathered_in(unit)]

    def before_backward(self) -> frozenset[Tensor]:
        """Have gradients add up in fp32, reduced or not. Returns the gathered weights."""
        for weight in self.weights:
            if weight.grad is not None:
                self._gradients.widen(weight)
        gathered = [fsdp.gathered_in(unit) for unit in self._units]
        for weights in gathered:
            narrow = [w for w in weights if w.dtype in HALF and w.requires_grad]
            waiting = any(weight.grad is not None for weight in narrow)
            for weight in narrow:  # all alike, because a unit reduces in one dtype
                sum_in(weight, torch.float32 if waiting else weight.dtype)
        return frozenset(weight for weights in gathered for weight in weights)
