"""Lightning's `ModelParallelStrategy`: its set-up and its own checkpoints, under FSDP2."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as _FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy as _TrainerStrategy
from torch import nn
from torch.optim import Optimizer

from halfstep.integrations import methods
from halfstep.integrations.driver import Driver
from halfstep.integrations.fsdp_state import (
    Codes,
    StandIn,
    codes_of,
    masters_in_place,
    read_codes,
    reshard,
    write_codes,
)
from halfstep.internals import fsdp
from halfstep.saving import snapshot

_CODES = "halfstep_compact"  # in a checkpoint of one file: a list, by rank
_BRIDGE = "_halfstep_bridge"


def shards(strategy: object) -> bool:
    return isinstance(strategy, _FabricStrategy | _TrainerStrategy)


def attach(driver: Driver, module: nn.Module) -> None:
    if not any(map(fsdp.is_unit, module.modules())):
        raise TypeError(
            "Under ModelParallelStrategy halfstep serves FSDP2, but fully_shard was not called "
            "on this model. Call it in configure_model, or in Fabric's parallelize_fn."
        )
    driver.attach(module, sharded=True)


def connect(strategy: Any, driver: Driver, plugin: Any) -> None:
    """Wrap the strategy's methods, unless that has been done."""
    if _BRIDGE not in vars(strategy):
        kind = _FabricBridge if isinstance(strategy, _FabricStrategy) else _TrainerBridge
        setattr(strategy, _BRIDGE, kind(strategy, driver, plugin))


class _Bridge:
    """What the two strategies share. Each method in `replaced` gets the strategy's own first."""

    replaced: tuple[str, ...]

    def __init__(self, strategy: Any, driver: Driver, plugin: Any) -> None:
        self.strategy, self.driver, self.plugin = strategy, driver, plugin
        for name in self.replaced:
            methods.replace(strategy, name, getattr(self, name))

    def stand_in(self, optimizer: Optimizer, copies: Any, *, loading: bool) -> StandIn:
        self.driver.bind(optimizer)
        return StandIn(self.driver.engine, optimizer, copies, loading)

    def save_with_codes(self, save: Callable[[dict[str, Any]], object], path: Any) -> None:
        """`save` gets the entries that it is to add."""
        engine = self.driver.engine
        if not any(bound.compact for bound in engine.optimizers):
            save({})
        elif self.strategy._save_distributed_checkpoint:
            save({})
            write_codes(engine, self.strategy.broadcast(path))
        else:
            found = None if dist.get_rank() else [None] * dist.get_world_size()
            dist.gather_object(snapshot.on_host(codes_of(engine)), found)
            save({_CODES: found})

    def finish(self, stand_ins: Sequence[StandIn], checkpoint: dict[str, Any], path: Any) -> None:
        path, found = Path(self.strategy.broadcast(path)), checkpoint.pop(_CODES, ())
        codes: Codes = found[dist.get_rank()] if dist.get_rank() < len(found) else read_codes(path)
        for each in stand_ins:
            each.finish(codes)


class _TrainerBridge(_Bridge):
    """For the strategy of `Trainer`."""

    replaced = (
        "model_to_device",
        "lightning_module_state_dict",
        "optimizer_state",
        "save_checkpoint",
        "load_checkpoint",
    )

    def model_to_device(self, _: object) -> None:
        """It is there already, and `to` would rebuild each sharded parameter without its hooks."""
        reshard(self.driver.engine)

    def lightning_module_state_dict(self, original: Any) -> dict[str, Any]:
        with masters_in_place(self.driver.engine, loading=False):
            return original()

    def optimizer_state(self, original: Any, optimizer: Any) -> dict[str, Any]:
        plain = getattr(optimizer, "_optimizer", optimizer)
        return original(self.stand_in(plain, {}, loading=False))

    def save_checkpoint(
        self, original: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        def save(more: dict[str, Any]) -> None:
            original({**checkpoint, **more}, filepath, storage_options)

        if checkpoint.get("optimizer_states"):
            self.save_with_codes(save, filepath)
        else:
            save({})

    def load_checkpoint(self, original: Any, checkpoint_path: Any, **options: Any) -> Any:
        strategy, optimizers = self.strategy, self.strategy.optimizers
        fits = strategy.lightning_module.trainer.state.fn == "fit"
        with masters_in_place(self.driver.engine, loading=True) as copies:
            stand_ins = [self.stand_in(each, copies, loading=True) for each in optimizers if fits]
            strategy._optimizers = stand_ins  # the setter would replace those that the module has
            try:
                checkpoint = original(checkpoint_path, **options)
            finally:
                strategy._optimizers = optimizers
        self.finish(stand_ins, checkpoint, checkpoint_path)
        return checkpoint


class _FabricBridge(_Bridge):
    """For the strategy of `Fabric`, which shards a model only after the plugin has seen it."""

    replaced = ("setup_module", "setup_optimizer", "save_checkpoint", "load_checkpoint")

    def setup_module(self, original: Any, module: nn.Module) -> nn.Module:
        module = original(module)
        self.driver.aim_at(self.strategy.root_device)
        attach(self.driver, module)
        return module

    def setup_optimizer(self, original: Any, optimizer: Optimizer) -> Optimizer:
        watched = self.driver.engine.gradients.watched
        if not all(w in watched for group in optimizer.param_groups for w in group["params"]):
            raise ValueError(
                "The optimizer holds parameters that the sharded model does not. Build it right "
                "after `fabric.setup(model)`, and pass it to `fabric.setup_optimizers`."
            )
        self.driver.bind(optimizer)
        return original(optimizer)

    def save_checkpoint(self, original: Any, path: Any, state: Any, **options: Any) -> None:
        with masters_in_place(self.driver.engine, loading=False) as copies:
            stand_ins = self._stand_ins(state, copies, loading=False)

            def save(more: dict[str, Any]) -> None:
                original(path=path, state={**state, **stand_ins, **more}, **options)

            if stand_ins:
                self.save_with_codes(save, path)
            else:
                save({})

    def load_checkpoint(self, original: Any, path: Any, state: Any = None, **options: Any) -> Any:
        with masters_in_place(self.driver.engine, loading=True) as copies:
            if not isinstance(state, dict):
                return original(path=path, state=state, **options)
            stand_ins = self._stand_ins(state, copies, loading=True)
            rest = original(path=path, state=(loaded := {**state, **stand_ins}), **options)
        self.finish(list(stand_ins.values()), rest, path)
        for key in state.keys() - stand_ins.keys():
            if state[key] is self.plugin and loaded[key] is not self.plugin:
                self.plugin.load_state_dict(loaded[key])  # from a folder, Fabric only replaces it
            else:
                state[key] = loaded[key]
        return rest

    def _stand_ins(self, state: Any, copies: Any, *, loading: bool) -> dict[str, StandIn]:
        found = {key: each for key, each in state.items() if isinstance(each, Optimizer)}
        return {key: self.stand_in(each, copies, loading=loading) for key, each in found.items()}
