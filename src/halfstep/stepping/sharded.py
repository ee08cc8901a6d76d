"""Step a sharded model's optimizer through a double that holds this rank's parts."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep import _torch_fsdp as fsdp
from halfstep import _torch_optim
from halfstep._nested import map_nested
from halfstep.kernels import Kernels
from halfstep.optim._binding import BoundOptimizer, has_known_rule
from halfstep.optim._fused import FusedUpdate
from halfstep.optim._optimizers import Fused
from halfstep.ranks.shards import Shards
from halfstep.weights.masters import Masters

SAVE_BY_RUN = "A sharded run is saved by `run.save(folder)` and `run.load(folder)`, on every rank."


def check_shardable(optimizer: Optimizer) -> None:
    if not has_known_rule(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} may need whole parameters, and each rank has only a part. "
            "With fully_shard use Adam, AdamW or SGD."
        )


class ShardedOptimizer(BoundOptimizer):
    """The groups stay the user's, and are read at every step. The state is the double's."""

    def __init__(
        self,
        optimizer: Optimizer,
        masters: Masters,
        kernels: Kernels,
        shards: Shards,
        compact: bool,
    ) -> None:
        self._shards = shards
        state = {shards.twin(w): map_nested(fsdp.local, s) for w, s in optimizer.state.items()}
        optimizer.state.clear()
        super().__init__(optimizer, masters, kernels)
        kind: Any = next(k for k in type(optimizer).__mro__ if not issubclass(k, Fused))
        double = kind.__new__(kind)
        held = {"state": defaultdict(dict, state), "param_groups": self._groups()}
        double.__setstate__({"defaults": optimizer.defaults, **held})
        self.double = BoundOptimizer(double, masters, kernels, compact=compact)
        optimizer.register_state_dict_pre_hook(_refuse)
        optimizer.register_load_state_dict_pre_hook(_refuse, prepend=True)

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {**group, "params": list(map(self._shards.twin, group["params"]))}
            for group in self.optimizer.param_groups
        ]

    def update_double(self) -> None:
        self.double.optimizer.param_groups = self._groups()
        self.double.refresh()

    def plan(self) -> FusedUpdate | None:
        self.update_double()
        for weight, twin in zip(self.weights, self.double.weights, strict=True):
            if twin is not weight and weight.grad is not None:
                twin.grad_dtype = None
                twin.grad = fsdp.local(weight.grad)
        return self.double.plan()

    def step_own_code(self, plan: FusedUpdate | None, multiplier: Tensor, applied: Tensor) -> None:
        self.double.step_own_code(plan, multiplier, applied)

    def step_fused(self, plan: FusedUpdate | None, multiplier: Tensor, applied: Tensor) -> None:
        self.double.step_fused(plan, multiplier, applied)
        _torch_optim.mark_stepped(self.optimizer)
        for weight, twin in zip(self.weights, self.double.weights, strict=True):
            if twin is not weight:
                twin.grad = None

    def is_fused(self) -> bool:
        return True


def own_parts(
    shards: Shards | None, weights: Iterable[Tensor], optimizers: Iterable[BoundOptimizer]
) -> tuple[list[Tensor], list[BoundOptimizer]]:
    """The weights and the optimizers as this rank holds them, for whoever counts bytes."""
    doubles = []
    for bound in optimizers:
        if isinstance(bound, ShardedOptimizer):
            bound.update_double()
        doubles.append(bound.double if isinstance(bound, ShardedOptimizer) else bound)
    return list(map(shards.twin, weights) if shards else weights), doubles


def _refuse(*_: object) -> None:
    raise RuntimeError(f"This optimizer's state is kept by its halfstep run. {SAVE_BY_RUN}")
