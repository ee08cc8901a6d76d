"""One line for `transformers.Trainer` and its subclasses."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback

from halfstep import internals
from halfstep.integrations.driver import Driver
from halfstep.precision import Policy
from halfstep.run import Run
from halfstep.saving.snapshot import model_state
from halfstep.scaling import LossScaler
from halfstep.stepping import Options
from halfstep.stepping.result import norm_on_device
from halfstep.weights.state import ParameterState

__all__ = ["prepare_trainer"]

_OWN_PRECISION = ("bf16", "fp16", "bf16_full_eval", "fp16_full_eval")


def prepare_trainer(
    trainer: Trainer,
    *,
    precision: str | torch.dtype | Policy = "auto",
    state: str = "exact",
    memory: str | float | None = None,
    scaler: LossScaler | None = None,
) -> Run:
    """Have a trainer train its model through halfstep, with the options of `halfstep.prepare`.

    Clipping and the schedule stay those of its `TrainingArguments`. The run is returned for its
    `export` and `detach`; the trainer does the stepping and the saving.
    """
    _check(trainer)
    driver = Driver(Options(precision, state, memory, None, scaler))
    driver.attach(trainer.model)  # type: ignore[arg-type]
    _Bridge(trainer, driver)
    return Run(driver.engine, (trainer.model, None))


def _check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"prepare_trainer needs a transformers.Trainer, not {type(trainer).__name__}."
        )
    switched_on = [f"{name}=True" for name in _OWN_PRECISION if getattr(trainer.args, name, False)]
    if switched_on or trainer.accelerator.mixed_precision != "no":
        raise ValueError(
            f"The trainer's own mixed precision is on ({', '.join(switched_on) or 'in Accelerate'})"
            ". Switch it off, and write `prepare_trainer(trainer, precision='bf16')`."
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.n_gpu > 1:
        raise ValueError(
            "prepare_trainer does not work with DeepSpeed, the trainer's FSDP, or several GPUs in "
            "one process. Leave out deepspeed= and fsdp=, and start it with torchrun for DDP."
        )
    if trainer.model_init is not None:
        raise ValueError(
            "With model_init= the trainer would replace the prepared model. Pass model= instead."
        )


class _Bridge:
    """Wraps the methods by which this one trainer reaches gradients, steps and files."""

    def __init__(self, trainer: Any, driver: Driver) -> None:
        self.trainer, self.driver = trainer, driver
        self.engine = driver.engine
        self.optimizer: _Optimizer | None = None
        self.norm: Tensor | None = None
        accelerator = trainer.accelerator
        accelerator.scaler = driver.scaler  # which the trainer saves and loads
        self._replace(accelerator, "backward", self._backward)
        self._replace(accelerator, "clip_grad_norm_", self._clip)
        self._replace(accelerator, "prepare_optimizer", self._prepare_optimizer)
        self._replace(trainer, "_save", self._save)
        self._replace(trainer, "_load_from_checkpoint", self._load)
        self._replace(trainer, "_load_best_model", self._load)
        if driver.scaler is None:  # a checkpoint made in fp16 has a scale that is of no use now
            self._replace(trainer, "_load_scaler", lambda *_: None)

    def _replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.engine.detached:
                return original(*args, **kwargs)
            return method(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    def _backward(self, _: object, loss: Tensor, **options: Any) -> None:
        self.driver.backward(loss / self.trainer.accelerator.gradient_accumulation_steps, **options)

    def _clip(self, _: object, parameters: Any, max_norm: float) -> Tensor:
        """The step clips, and fills in the norm before the trainer logs it."""
        assert self.optimizer is not None
        self.driver.clip(self.optimizer.optimizer, max_norm)
        looks = TrainerCallback.on_pre_optimizer_step
        callbacks = self.trainer.callback_handler.callbacks
        if any(getattr(type(each), looks.__name__, looks) is not looks for each in callbacks):
            self.engine.unscale()
        self.norm = torch.zeros((), device=self.trainer.args.device)
        return self.norm

    def _prepare_optimizer(self, original: Any, optimizer: Any, **options: Any) -> Any:
        if optimizer is not self.optimizer:
            if self.optimizer is not None:
                self.engine.remove_optimizer(self.optimizer.optimizer)
            plain = (
                optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
            )
            self.driver.bind(plain)
            self.optimizer = _Optimizer(plain, self)
        return original(self.optimizer, **options)

    def _save(self, original: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Trained weights are saved as their fp32 masters."""
        if state_dict is not None or not self.trainer.args.should_save:
            original(output_dir, state_dict)
            return
        model = internals.inside_compiled(self.trainer.model)
        original(output_dir, model_state(self.engine, model, _master_on_cpu))
        if isinstance(model, PreTrainedModel) and not model._hf_peft_config_loaded:
            config = copy.deepcopy(model.config)
            config.dtype = torch.float32  # or `from_pretrained` would round them
            config.save_pretrained(output_dir or self.trainer.args.output_dir)

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """peft loads 16-bit adapters, and then replaces them by fp32 copies with no masters."""
        before = {
            module: internals.own_parameters(module) for module in self.trainer.model.modules()
        }
        original(*args, **kwargs)
        for module, weights in before.items():
            for name, weight in weights.items():
                if (now := getattr(module, name)) is not weight:
                    setattr(module, name, weight.requires_grad_(now.requires_grad))


def _master_on_cpu(state: ParameterState) -> Tensor:
    return state.weight.detach() if state.extra() is None else state.read().cpu()


class _Optimizer(AcceleratedOptimizer):
    """Accelerate's wrapper of an optimizer, with the engine's step in place of its own."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: Any, bridge: _Bridge) -> None:
        super().__init__(optimizer, device_placement=False)
        self._bridge = bridge

    def step(self, closure: Any = None) -> None:
        bridge = self._bridge
        if bridge.engine.detached:
            raise RuntimeError("The trainer's run has been detached. Build a new Trainer.")
        if self.gradient_state.sync_gradients:
            bridge.driver.step(self.optimizer, closure)
            if bridge.norm is not None and bridge.driver.latest is not None:
                bridge.norm.copy_(norm_on_device(bridge.driver.latest))

    @property
    def step_was_skipped(self) -> bool:
        return self._bridge.driver.was_skipped()
