"""One line for `transformers.Trainer` and its subclasses."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from halfstep import internals
from halfstep.changes import Changes
from halfstep.integrations import adoption, callbacks, methods, trainer_fsdp
from halfstep.integrations.checkpoints import saving_masters, streamed_state, write_weights
from halfstep.integrations.driver import Driver
from halfstep.integrations.references import References, references_of
from halfstep.internals import fsdp
from halfstep.optim.binding import keeps_compact
from halfstep.optim.fused import weights_of
from halfstep.precision import Policy
from halfstep.run import Run
from halfstep.saving import archives, files, pretrained
from halfstep.scaling import LossScaler
from halfstep.stepping import Engine, Options
from halfstep.stepping.result import norm_on_device

__all__ = ["prepare_trainer"]


def prepare_trainer(
    trainer: Trainer,
    *,
    precision: str | torch.dtype | Policy = "auto",
    state: str = "exact",
    memory: str | float | None = None,
    scaler: LossScaler | None = None,
    offload: str | os.PathLike[str] | None = None,
    device: str | int | torch.device | None = None,
) -> Run:
    """Have a trainer train its model through halfstep, with the options of `halfstep.prepare`.

    Clipping and the schedule stay those of its `TrainingArguments`, and "auto" follows their `bf16`
    or `fp16`. The run is returned for its `export` and `detach`; the trainer does the stepping and
    the saving.
    """
    _check(trainer)
    options = Options(precision, state, memory, None, scaler, offload, device)
    options = adoption.adopted(trainer, options)
    driver, changes = Driver(options), Changes()
    if driver.aim_at(trainer.args.device):
        options = options._replace(device=trainer.args.device)
    model = internals.inside_compiled(trainer.model)  # type: ignore[arg-type]
    with changes.all_or_nothing():
        others = references_of(trainer, model)
        for each in (model, *others):
            adoption.unwrap(each, changes)
        adoption.keep_unwrapped(trainer.accelerator, changes)
        if trainer.is_fsdp_enabled:
            trainer_fsdp.check(trainer, others, options)
            for each in others:  # TRL has sharded them, with the trainer's casts
                changes.add(undo=fsdp.change_policies(each, trainer_fsdp.without_casts))
        references = References(trainer, others, options)
        if trainer.is_fsdp_enabled:
            trainer_fsdp.shard(trainer)
        with references.rounded_alike():
            driver.attach(model, sharded=trainer.is_fsdp_enabled)
            references.attach(driver.engine)
        try:
            references.precompute_again()
        except BaseException:
            references.detach()
            driver.detach()
            raise
        _Bridge(trainer, driver, references, changes)
    return _TrainerRun(driver.engine, trainer.model, references, changes)


class _TrainerRun(Run):
    """A run that ends for the trainer and its reference models too."""

    def __init__(
        self, engine: Engine, model: Any, references: References, changes: Changes
    ) -> None:
        super().__init__(engine, (model, None))
        self._references, self._on_trainer = references, changes

    def detach(self) -> tuple[Any, Any]:
        """End the run. The models are plain and fp32, and the trainer has its own precision."""
        given = super().detach()
        self._references.detach()
        self._on_trainer.detach()
        return given


def _check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"prepare_trainer needs a transformers.Trainer, not {type(trainer).__name__}."
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled or trainer.args.n_gpu > 1:
        raise ValueError(
            "prepare_trainer does not work with DeepSpeed, XLA's FSDP, or several GPUs in one "
            "process. Leave those out, and start it with torchrun for DDP or fsdp=True."
        )
    if trainer.model_init is not None:
        raise ValueError(
            "With model_init= the trainer would replace the prepared model. Pass model= instead."
        )


class _Bridge:
    """Wraps the methods by which this one trainer reaches gradients, steps and files."""

    def __init__(
        self, trainer: Any, driver: Driver, references: References, changes: Changes
    ) -> None:
        self.trainer, self.driver, self.references = trainer, driver, references
        self.engine, self.changes = driver.engine, changes
        self.optimizer: _Optimizer | None = None
        self.norm: Tensor | None = None
        self.handlers: list[object] = []
        accelerator = trainer.accelerator
        changes.add(self._hand_back)
        changes.add(partial(setattr, accelerator, "scaler", accelerator.scaler))
        accelerator.scaler = driver.scaler  # which the trainer saves and loads
        self._replace(accelerator, "backward", self._backward)
        self._replace(accelerator, "clip_grad_norm_", self._clip)
        self._replace(accelerator, "prepare_optimizer", self._prepare_optimizer)
        self._replace(accelerator, "unscale_gradients", lambda *_, **__: driver.unscale_in_fp32())
        self._watch_callbacks()
        self._replace(trainer, "save_model", self._save)
        self._replace(trainer, "_save", self._save_weights)
        self._replace(trainer, "_save_checkpoint", self._save_checkpoint)
        if driver.is_sharded:
            trainer_fsdp.ShardedBridge(trainer, driver, changes)
        else:
            self._replace(trainer, "_save_optimizer_and_scheduler", self._save_optimizer)
            self._replace(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
            self._replace(trainer, "_load_from_checkpoint", self._load)
            self._replace(trainer, "_load_best_model", self._load)
        if driver.scaler is None:  # a checkpoint made in fp16 has a scale that is of no use now
            self._replace(trainer, "_load_scaler", lambda *_: None)

    def _replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self.changes.add(methods.replace(owner, name, method))

    def _watch_callbacks(self) -> None:
        """A script may replace the handler, as TRL's trainer for `BEMACallback` does."""
        handler = self.trainer.callback_handler

        def begin(original: Any, *args: Any, **kwargs: Any) -> Any:
            with callbacks.given_masters(handler.callbacks, self.engine):
                return original(*args, **kwargs)

        def call_event(original: Any, *args: Any, **kwargs: Any) -> Any:
            control = original(*args, **kwargs)
            callbacks.check_copies(handler.callbacks)
            return control

        if handler not in self.handlers:
            self.handlers.append(handler)
            self._replace(handler, "on_train_begin", begin)
            self._replace(handler, "call_event", call_event)

    def _hand_back(self) -> None:
        """Have the trainer prepare its model and its optimizer afresh, in its own way."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        if self.optimizer is not None and trainer.optimizer is self.optimizer:
            trainer.optimizer = self.optimizer.optimizer
        prepared = (trainer.model, trainer.model_wrapped)
        accelerator._models[:] = [each for each in accelerator._models if each not in prepared]
        vars(internals.inside_compiled(trainer.model)).pop("_is_accelerate_prepared", None)
        trainer.model_wrapped = trainer.model

    def _backward(self, _: object, loss: Tensor, **options: Any) -> None:
        self.driver.backward(loss / self.trainer.accelerator.gradient_accumulation_steps, **options)

    def _clip(self, _: object, parameters: Any, max_norm: float, norm_type: Any = 2) -> Tensor:
        """If it can, the step clips, and fills in the norm before the trainer logs it."""
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        in_stock_loop = sys._getframe(2).f_globals["__name__"] == Trainer.__module__
        if self.optimizer and in_stock_loop and norm_type == 2 and not self._reads_clipped():
            plain = self.optimizer.optimizer
            if _with_gradients(given) == _with_gradients(weights_of(plain)):
                self.driver.clip(plain, max_norm)
                self.norm = torch.zeros((), device=self.trainer.args.device)
                return self.norm
        self.norm = None
        self.driver.unscale_in_fp32()
        norm: Any = torch.nn.utils.clip_grad_norm_(given, max_norm, norm_type)
        return norm.full_tensor() if fsdp.is_dtensor(norm) else norm

    def _reads_clipped(self) -> bool:
        """Whether the user's code runs between the trainer's clipping and the step."""
        hooks: list[tuple[object, type, str]]
        hooks = [(self.trainer, Trainer, name) for name in ("_clip_grad_norm", "_get_grad_norm")]
        for callback in self.trainer.callback_handler.callbacks:
            hooks.append((callback, TrainerCallback, "on_pre_optimizer_step"))
        return any(
            getattr(type(owner), name, None) not in (None, getattr(base, name, None))
            for owner, base, name in hooks
        )

    def _prepare_optimizer(self, original: Any, optimizer: Any, **options: Any) -> Any:
        self._watch_callbacks()  # every `train` comes here before they begin
        if optimizer is not self.optimizer:
            if self.optimizer is not None:
                self.engine.remove_optimizer(self.optimizer.optimizer)
            plain = (
                optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
            )
            rounds_again = keeps_compact(plain, False)
            with self.references.rounded_alike() if rounds_again else nullcontext():
                self.driver.bind(plain)
            self.optimizer = _Optimizer(plain, self)
        return original(self.optimizer, **options)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Trained weights are saved as their fp32 masters, by whatever code a subclass saves."""
        with saving_masters(self.trainer.model, self.engine, to_resume=False):
            return original(*args, **kwargs)

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with saving_masters(self.trainer.model, self.engine, to_resume=True):
            return original(*args, **kwargs)

    def _save_weights(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Of a model without `save_pretrained`, the trainer would write a whole `state_dict`."""
        trainer = self.trainer
        is_plain = pretrained.base_of(trainer.model) is None
        is_plain &= not hasattr(trainer.model, "save_pretrained")
        if (
            not (is_plain and _is_stock(original) and trainer.args.should_save)
            or kwargs
            or args[1:]
        ):
            return self._save(original, *args, **kwargs)
        folder = next(filter(None, args), trainer.args.output_dir)
        state = streamed_state(self.engine, trainer.model)
        original(folder, state_dict={})
        return write_weights(state, folder)

    def _save_optimizer(self, original: Any, output_dir: str) -> None:
        trainer = self.trainer
        if not (_is_stock(original) and trainer.args.should_save):
            return original(output_dir)
        with files.replacing(Path(output_dir, OPTIMIZER_NAME)) as file:
            archives.write(file, trainer.optimizer.state_dict())
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer(self, original: Any, checkpoint: str | None) -> None:
        trainer = self.trainer
        paths = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if not (checkpoint and _is_stock(original) and all(map(Path.is_file, paths))):
            return original(checkpoint)
        state, schedule = files.read(paths[0], mapped=["state"]), files.read(paths[1])
        trainer.optimizer.load_state_dict(state)
        trainer.lr_scheduler.load_state_dict(schedule)

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """peft loads 16-bit adapters, and then replaces them by fp32 copies with no masters."""
        before = {
            module: internals.own_parameters(module) for module in self.trainer.model.modules()
        }
        self.engine.states.forget_loads()  # or the masters that are replaced would be copied first
        original(*args, **kwargs)
        for module, weights in before.items():
            for name, weight in weights.items():
                if (now := getattr(module, name)) is not weight:
                    setattr(module, name, weight.requires_grad_(now.requires_grad))


def _is_stock(method: Any) -> bool:
    return getattr(method, "__func__", None) is getattr(Trainer, method.__name__, False)


def _with_gradients(weights: list[Tensor]) -> set[int]:
    return {id(weight) for weight in weights if weight.grad is not None}


class _Optimizer(AcceleratedOptimizer):
    """Accelerate's wrapper of an optimizer, with the engine's step in place of its own."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: Any, bridge: _Bridge) -> None:
        super().__init__(optimizer, device_placement=False)
        self._bridge = bridge

    def step(self, closure: Any = None) -> None:
        bridge = self._bridge
        if bridge.engine.detached:
            raise RuntimeError("The trainer's run has been detached. Call trainer.train() again.")
        if self.gradient_state.sync_gradients:
            bridge.driver.step(self.optimizer, closure)
            if bridge.norm is not None and bridge.driver.latest is not None:
                bridge.norm.copy_(norm_on_device(bridge.driver.latest))

    @property
    def step_was_skipped(self) -> bool:
        return self._bridge.driver.was_skipped()
