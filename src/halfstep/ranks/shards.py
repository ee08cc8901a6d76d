"""Give each parameter that `fully_shard` has split a plain twin: this rank's part of it.

A twin shares its parameter's memory. Masters, moments and kernels know only the twins, so they work
as they do in one process.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import _torch, errors
from halfstep import _torch_fsdp as fsdp
from halfstep._overrides import Override
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.ranks.agreement import Ranks
from halfstep.weights.gradients import Gradients
from halfstep.weights.masters import Masters
from halfstep.weights.storage import parameter_names

SHARD_FIRST = (
    "Call `fully_shard` on the blocks and the model, build the optimizer, and call "
    "halfstep.prepare before the first forward pass."
)


class Shards:
    """Making one checks the sharding; only `attach` changes the models."""

    def __init__(self, models: Sequence[nn.Module], masters: Masters) -> None:
        self._masters = masters
        self._modules = [module for model in models for module in model.modules()]
        self._units = list(dict.fromkeys(u for m in self._modules for u in fsdp.fsdp_groups(m)))
        self.weights = [weight for unit in self._units for weight in fsdp.sharded_in(unit)]
        self._twins: dict[Tensor, nn.Parameter] = {}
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

    def check(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        for unit in self._units:
            weights = fsdp.sharded_in(unit)
            if len({dtypes.get(w, w.dtype) for w in weights if w.requires_grad}) > 1:
                raise ValueError(
                    f"The policy would store {errors.listing(map(self._names.get, weights), 3)} in "
                    "several dtypes, but they are one FSDP unit. Call `fully_shard` on each module "
                    "that has a dtype of its own, or use a '-mixed' precision."
                )
            if fsdp.gathered_in(unit):
                raise RuntimeError(f"The sharded model has already been called. {SHARD_FIRST}")

    def attach(
        self, dtypes: Mapping[Tensor, torch.dtype], *, training: bool, compact: bool
    ) -> None:
        for unit in self._units:
            for weight in fsdp.sharded_in(unit):
                twin = nn.Parameter(fsdp.local(weight), weight.requires_grad)
                self._twins[weight] = twin
                if compact:
                    self._masters.make_compact([twin])
                dtype = dtypes.get(weight, weight.dtype)
                self._masters.store_as(twin, dtype, with_master=training and twin.requires_grad)
                if dtype is not weight.dtype:  # assigning `.data` would leave the shard as it is
                    narrow = nn.Parameter(self.spread(weight, twin.detach()), twin.requires_grad)
                    vars(narrow).update(vars(weight))
                    torch.utils.swap_tensors(weight, narrow)
            fsdp.adopt_shards(unit)
            for weight in fsdp.sharded_in(unit):
                self.twin(weight)  # lets go of the unpadded copy
        for module in self._modules:
            if any(weight in self._twins for weight in _torch.own_parameters(module).values()):
                _Loader(module, self)

    def enlist(self, ranks: Ranks, gradients: Gradients) -> None:
        first: Any = self.weights[0]
        mesh = first.device_mesh
        places = zip(first.placements, mesh.get_coordinate(), strict=True)
        is_copy = any(placement.is_replicate() and index for placement, index in places)
        ranks.enlist(mesh.get_all_groups(), first.device, self.weights if is_copy else ())
        self._gradients, gradients.exchange = gradients, self._exchange
        for weight in self.weights:
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._admit)

    def twin(self, weight: Tensor) -> Tensor:
        """The weight itself, if it is not sharded."""
        twin = self._twins.get(weight)
        if twin is None:
            return weight
        shard = fsdp.local(weight)
        if twin.data_ptr() != shard.data_ptr():  # FSDP moves a shard when it pads it
            twin.data = shard
        return twin.requires_grad_(weight.requires_grad)

    def is_sharded(self, weight: object) -> bool:
        return isinstance(weight, Tensor) and weight in self._twins

    def spread(self, weight: Any, part: Tensor) -> Tensor:
        """The tensor, split like `weight`, of which this rank has `part`."""
        from torch.distributed.tensor import DTensor

        layout = {"shape": weight.shape, "stride": weight.stride()}
        return DTensor.from_local(part, weight.device_mesh, weight.placements, **layout)

    def gathered(self, model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """The model's `state` with whole masters, on the CPU, for shards. It is a collective."""
        weights = {k: w for k, w in model.state_dict(keep_vars=True).items() if self.is_sharded(w)}
        whole = {w: self.master(w).full_tensor().cpu() for w in dict.fromkeys(weights.values())}
        return {**state, **{key: whole[weight] for key, weight in weights.items()}}

    def master(self, weight: Tensor) -> Any:
        return self.spread(weight, self._masters.read(self.twin(weight)))

    def load(self, weight: Tensor, value: Tensor) -> None:
        self._masters.load(self.twin(weight), fsdp.local(value))

    def _admit(self, weight: Tensor) -> None:
        if self._gradients.admit(weight, None) is not None:
            raise RuntimeError(
                "Another run's backward has left gradients on this sharded model, and FSDP has "
                "already added them. Freeze it meanwhile with requires_grad_(False)."
            )

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """Around a backward: have gradients add up in fp32, reduced or not."""
        for weight in self.weights:
            if weight.grad is not None:
                self._gradients.widen(weight)
        gathered = [fsdp.gathered_in(unit) for unit in self._units]
        for weights in gathered:
            narrow = [w for w in weights if w.dtype in HALF_DTYPES and w.requires_grad]
            waiting = any(weight.grad is not None for weight in narrow)
            for weight in narrow:  # all alike, because a unit reduces in one dtype
                grad, weight.grad = weight.grad, None
                weight.grad_dtype = torch.float32 if waiting else weight.dtype
                weight.grad = None if grad is None else grad.float()
        self._gradients.relays = frozenset(weight for weights in gathered for weight in weights)
        yield


class _Loader(Override):
    """Carries `load_state_dict` through to the twins' masters."""

    def __init__(self, module: nn.Module, shards: Shards) -> None:
        super().__init__(module, _torch.LOAD_METHOD)
        self.shards = shards

    def __call__(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        self.inner(state, prefix, *args, **kwargs)
        for name, weight in _torch.own_parameters(self.module).items():
            value = state.get(prefix + name)
            if self.shards.is_sharded(weight) and fsdp.is_dtensor(value):
                self.shards.load(weight, value)
