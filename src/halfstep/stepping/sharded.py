"""Step a sharded model's optimizer through an internal one that holds this rank's parts."""

from collections import defaultdict
from typing import Any

from torch.optim import Optimizer

from halfstep.changes import Changes
from halfstep.containers import map_nested
from halfstep.internals import fsdp
from halfstep.optim.binding import BoundOptimizer
from halfstep.optim.fused import FusedUpdate, rule_of
from halfstep.optim.optimizers import Fused
from halfstep.weights.state import sum_in

SAVE_BY_RUN = "A sharded run is saved by `run.save(folder)` and `run.load(folder)`, on every rank."


def check_shardable(optimizer: Optimizer) -> None:
    if (rule := rule_of(type(optimizer))) is None or not rule.is_elementwise:
        raise TypeError(
            f"{type(optimizer).__name__} may need whole parameters, and each rank has only a part. "
            "With fully_shard use Adam, AdamW or SGD."
        )


class ShardedOptimizer(BoundOptimizer):
    """The groups stay the user's, and are read at every step. The state is that of `local`."""

    def attach(self, changes: Changes) -> None:
        optimizer, states = self.optimizer, self._states
        check_shardable(optimizer)  # a trainer brings it after the model
        state = {states[w].weight: map_nested(fsdp.local, s) for w, s in optimizer.state.items()}
        optimizer.state.clear()
        super().attach(changes)
        kind: Any = next(k for k in type(optimizer).__mro__ if not issubclass(k, Fused))
        inner = kind.__new__(kind)
        held = {"state": defaultdict(dict, state), "param_groups": self._groups()}
        inner.__setstate__({"defaults": optimizer.defaults, **held})
        self.local = BoundOptimizer(inner, self.rule, states, self.compact, self.settle)
        self.local.attach(Changes())
        changes.add(optimizer.register_state_dict_pre_hook(_refuse).remove)
        changes.add(optimizer.register_load_state_dict_pre_hook(_refuse, prepend=True).remove)

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {**group, "params": [self._states[weight].weight for weight in group["params"]]}
            for group in self.optimizer.param_groups
        ]

    def refresh(self, take_in: Any) -> None:
        super().refresh(take_in)
        self.local.optimizer.param_groups = self._groups()
        self.local.refresh(lambda _: None)

    def plan(self) -> FusedUpdate | None:
        self.refresh(lambda _: None)  # a closure may have changed the settings
        for weight, part in zip(self.weights, self.local.weights, strict=True):
            if part is not weight:
                sum_in(part, None)
                part.grad = None if weight.grad is None else fsdp.local(weight.grad)
        return self.local.plan()

    def step_fused(self, *args: Any, **kwargs: Any) -> None:
        super().step_fused(*args, **kwargs)
        for weight, part in zip(self.weights, self.local.weights, strict=True):
            if part is not weight:
                part.grad = None

    def is_fused(self) -> bool:
        return True


def _refuse(*_: object) -> None:
    raise RuntimeError(f"This optimizer's state is kept by its halfstep run. {SAVE_BY_RUN}")
