"""The Hugging Face trainer's `fsdp=`: Accelerate shards the model, and writes the checkpoints."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.optim import Optimizer

from halfstep.changes import Changes
from halfstep.integrations import fsdp_state, methods
from halfstep.integrations.driver import Driver
from halfstep.internals import fsdp
from halfstep.run import checks
from halfstep.stepping import Options
from halfstep.stepping.models import ModelGroup


def check(trainer: Any, references: Sequence[nn.Module], options: Options) -> None:
    """All that can be refused before sharding, which cannot be undone."""
    accelerator, arguments = trainer.accelerator, trainer.args
    plugin, mesh = accelerator.state.fsdp_plugin, accelerator.parallelism_config
    refusals = {
        "FSDP1. Set the version in fsdp_config to 2": plugin.fsdp_version != 2,
        "FSDP's cpu_offload. Switch it off, and try state='compact'": isinstance(
            plugin.cpu_offload, CPUOffloadPolicy
        ),
        "FSDP and offload= together. Leave out one of them": options.offload is not None,
        "FSDP beside tensor, context or sequence parallelism. Use only the data-parallel sizes": (
            mesh is not None and mesh.non_data_parallel_size > 1
        ),
        "FSDP and torch_compile. Switch it off, and call compile() on each block afterwards": (
            accelerator.state.dynamo_plugin.backend != "NO"
        ),
        "FSDP and precomputed log-probabilities. Set precompute_ref_log_probs=False": getattr(
            arguments, "precompute_ref_log_probs", False
        ),
        "a model that FSDP has already run. Call it right after building the trainer": any(
            map(fsdp.has_run, (trainer.model, *references))
        ),
        "a sharded model whose ref_model is whole. Shard that one too": not all(
            map(fsdp.is_unit, references)
        ),
    }
    for what, applies in refusals.items():
        if applies:
            raise ValueError(f"prepare_trainer does not work with {what}.")
    ModelGroup(checks.check_models(trainer.model), [], options)


def without_casts(policy: Any) -> Any:
    """Of a `MixedPrecisionPolicy`, only a wish to reduce in fp32 is left to FSDP."""
    wide = torch.float32 if policy.reduce_dtype is torch.float32 else None
    return dataclasses.replace(policy, param_dtype=None, output_dtype=None, reduce_dtype=wide)


def shard(trainer: Any) -> None:
    """Now, and not when training starts: a run must begin on the shards."""
    plugin = trainer.accelerator.state.fsdp_plugin
    policy = plugin.mixed_precision_policy
    plugin.mixed_precision_policy = policy and without_casts(policy)
    try:
        trainer.accelerator.prepare(trainer.model)
    finally:
        plugin.mixed_precision_policy = policy


class ShardedBridge:
    """Wraps the methods in which the trainer has its own code for FSDP."""

    def __init__(self, trainer: Any, driver: Driver, changes: Changes) -> None:
        self.trainer, self.driver, self.engine = trainer, driver, driver.engine
        changes.add(methods.replace(trainer.accelerator, "prepare", self._prepare))
        for name, method in {
            "save_model": self._save_model,
            "_save_optimizer_and_scheduler": self._save_optimizer,
            "_load_from_checkpoint": self._load_model,
            "_load_best_model": self._load_model,
            "_load_optimizer_and_scheduler": self._load_optimizer,
            "_mixed_mesh_grad_norm": self._clip_unsharded_too,
        }.items():
            if hasattr(trainer, name):
                changes.add(methods.replace(trainer, name, method))

    def _prepare(self, original: Any, *given: Any, **options: Any) -> Any:
        """Accelerate would match the optimizer's shards by address, which empty ones share."""
        accelerator, model = self.trainer.accelerator, self.trainer.model
        if not any(each is model for each in given):
            return original(*given, **options)

        def prepared(each: Any) -> Any:
            if isinstance(each, Optimizer):
                return accelerator.prepare_optimizer(each)
            return accelerator.prepare_model(each) if each is model else original(each)

        results = tuple(map(prepared, given))
        return results if len(results) > 1 else results[0]

    def _clip_unsharded_too(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.driver.unscale_in_fp32()  # the trainer passes Accelerate by
        return original(*args, **kwargs)

    def _save_model(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with fsdp_state.masters_in_place(self.engine, loading=False):
            return original(*args, **kwargs)

    def _load_model(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with fsdp_state.masters_in_place(self.engine, loading=True):
            return original(*args, **kwargs)

    def _save_optimizer(self, original: Any, output_dir: str) -> None:
        """The trainer saves the weights again here, in the form from which it resumes."""
        fsdp_state.write_codes(self.engine, output_dir)
        with (
            fsdp_state.masters_in_place(self.engine, loading=False) as copies,
            self._standing_in(copies, loading=False),
        ):
            original(output_dir)

    def _load_optimizer(self, original: Any, checkpoint: str | None) -> None:
        if checkpoint is not None:
            with self._standing_in({}, loading=True) as stand_in:
                original(checkpoint)
            stand_in.finish(fsdp_state.read_codes(checkpoint))

    @contextmanager
    def _standing_in(self, copies: Any, *, loading: bool) -> Iterator[fsdp_state.StandIn]:
        trainer, wrapper = self.trainer, self.trainer.optimizer
        trainer.optimizer = fsdp_state.StandIn(self.engine, wrapper.optimizer, copies, loading)
        try:
            yield trainer.optimizer
        finally:
            trainer.optimizer = wrapper
