"""Precision plugins for Lightning's `Trainer` and for `Fabric`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import Precision as _FabricBase
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import Precision as _TrainerBase
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors
from halfstep.integrations import checkpoint_io, model_parallel
from halfstep.integrations.checkpoint_io import StreamingCheckpointIO
from halfstep.integrations.driver import Driver
from halfstep.optim.fused import weights_of
from halfstep.precision import Policy
from halfstep.precision.outputs import Outputs
from halfstep.run import Run
from halfstep.scaling import LossScaler
from halfstep.stepping import Options
from halfstep.stepping.state import stamp
from halfstep.tensors import HALF
from halfstep.weights.masters import SavedExtra
from halfstep.weights.quantised import quantised_in
from halfstep.weights.state import ParameterState
from halfstep.wrappers import Layer, wrap

__all__ = ["FabricPrecision", "StreamingCheckpointIO", "TrainerPrecision"]

_NAMES = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_CLIP_HOOK = "configure_gradient_clipping"
_WIDENED = "halfstep_widened"  # in a checkpoint: the weights that have gone back to fp32
_ENGINES = ("DeepSpeed", "FSDP", "XLA", "DataParallel")


class _Plugin:
    """What the plugins for `Trainer` and `Fabric` share."""

    def __init__(
        self,
        precision: str | torch.dtype | Policy = "auto",
        *,
        state: str = "exact",
        memory: str | float | None = None,
        clip_norm: float | None = None,
        scaler: LossScaler | None = None,
        offload: str | os.PathLike[str] | None = None,
        device: str | int | torch.device | None = None,
    ) -> None:
        """The options are those of `halfstep.prepare`."""
        self._driver = Driver(Options(precision, state, memory, clip_norm, scaler, offload, device))
        self.precision: Any = _NAMES[self._driver.policy.compute]

    @property
    def scaler(self) -> LossScaler | None:
        return self._driver.scaler

    @property
    def run(self) -> Run:
        """While a model is set up: for its `export`, `report` and `detach`."""
        models = self._driver.engine.models
        return Run(self._driver.engine, (models[0] if len(models) == 1 else models, None))

    def forward_context(self) -> AbstractContextManager[None]:
        return self._driver.autocast()

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None and state_dict:
            self.scaler.load_state_dict(state_dict)

    def teardown(self) -> None:
        self._driver.detach()


class FabricPrecision(_Plugin, _FabricBase):
    """`Fabric(plugins=[FabricPrecision("bf16")])`, with the options of `halfstep.prepare`."""

    def convert_module(self, module: nn.Module) -> nn.Module:
        set_up = _arguments_of_setup()
        optimizers = set_up.get("optimizers", ())
        if set_up and model_parallel.shards(strategy := set_up["self"].strategy):
            if optimizers:
                raise ValueError(
                    "fully_shard replaces the parameters that this optimizer holds. Build it after "
                    "`fabric.setup(model)`, and pass it to `fabric.setup_optimizers`."
                )
            model_parallel.connect(strategy, self._driver, self)  # it attaches, after sharding
            return module
        if set_up:
            _check_strategy(set_up["self"].strategy)
            checkpoint_io.install(set_up["self"].strategy)
        # "auto" and a budget depend on the device.
        if set_up.get("move_to_device") and not self._driver.aim_at(set_up["self"].device):
            module.to(set_up["self"].device)
        self._driver.attach(module, optimizers)
        return module

    def teardown(self) -> None:
        if self._driver.is_sharded:
            self.run.detach()  # it says why not
        super().teardown()

    def convert_output(self, data: Any) -> Any:
        """The model's call is not the outermost in `forward_context`, so it has widened nothing."""
        return Outputs().widened(data, ())

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        self._driver.backward(tensor, *args, **kwargs)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._driver.engine.unscale()

    def main_params(self, optimizer: Optimizer) -> Iterator[nn.Parameter]:
        """What Fabric clips: in fp32, where the norm keeps its digits."""
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self._driver.engine.gradients.widen(weight)
                yield weight

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        weights = () if self._driver.engine.bound(optimizer) else optimizer.state
        if any(getattr(weight, "dtype", None) in HALF for weight in weights):
            raise RuntimeError(
                "This optimizer's state was loaded before halfstep knew of it, and torch rounded "
                "it to 16 bits. Write `fabric.setup(model, optimizer)`, and load after that."
            )
        return self._driver.step(optimizer, **kwargs)


class TrainerPrecision(_Plugin, _TrainerBase):
    """`Trainer(plugins=[TrainerPrecision("bf16")])`, with the options of `halfstep.prepare`.

    When `fit`, `validate`, `test` or `predict` returns, the model is a plain fp32 one again.
    One that is offloaded on a CPU might not fit, and stays prepared until `run.detach()`. A
    sharded one stays prepared for good.
    """

    _stays = False  # prepared, after Lightning's teardown
    _schedule: Layer | None = None
    _wrapper: nn.Module | None = None
    _unclipped: Sequence[tuple[Tensor, object]] = ()
    _were_widened: Sequence[str] = ()  # for a checkpoint that is saved after `fit`

    def convert_module(self, module: Any) -> nn.Module:
        _check_strategy(module.trainer.strategy)
        if _overrides(module, LightningModule, "backward"):
            raise TypeError(
                f"{type(module).__name__} overrides backward(), which halfstep must run itself. "
                "Remove it, or pass its arguments to self.manual_backward()."
            )
        if module.trainer.state.fn == "fit" and self._driver.policy.weights is not torch.float32:
            _check_no_averaging(module.trainer.callbacks)
        strategy, driver = module.trainer.strategy, self._driver
        if model_parallel.shards(strategy):
            return self._convert_sharded(module, strategy)
        if checkpoint_io.install(strategy) and module.trainer.ckpt_path and driver.offloads:
            errors.warn(
                "Lightning has read the whole checkpoint into memory, before halfstep was set up. "
                "Add `halfstep.integrations.lightning.StreamingCheckpointIO()` to the plugins."
            )
        self.teardown()  # the tuner sets up several times
        if not driver.holds(module):
            driver.detach()
            device = strategy.root_device
            with _unfrozen_if_gradual(module):
                driver.attach(module if driver.aim_at(device) else module.to(device))
            self._stays = driver.offloads and device.type == "cpu"
        return module

    def _convert_sharded(self, module: Any, strategy: Any) -> nn.Module:
        self.teardown()
        if not (driver := self._driver).holds(module):
            driver.detach()
            driver.aim_at(strategy.root_device)
            model_parallel.attach(driver, module.to(strategy.root_device))
            self._stays = True
        model_parallel.connect(strategy, driver, self)
        return module

    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: Any) -> Any:
        module: Any = self._driver.engine.models[0]
        if module.trainer.state.fn == "fit":
            engine = self._driver.engine
            for old in [b.optimizer for b in engine.optimizers if b.optimizer not in optimizers]:
                self._driver.unbind(old)  # of an earlier `fit`
            for optimizer in optimizers:
                self._driver.bind(optimizer)
            per_step = [each.scheduler for each in lr_schedulers if each.interval == "step"]
            self._schedule = wrap(module, _Schedule(self._driver, per_step), "lr_scheduler_step")
        self._wrapper = model if isinstance(model, nn.parallel.DistributedDataParallel) else None
        return model, optimizers, lr_schedulers

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds what no optimizer saves: of layers that are still frozen, or of a teacher."""
        states = self._unsharded_states()
        optimizers = self._driver.engine.optimizers if states else ()
        stepped = {weight for bound in optimizers for weight in weights_of(bound.optimizer)}
        others = {name: s.saved_extra() for name, s in states.items() if s.parameter not in stepped}
        if extras := {name: tuple(saved) for name, saved in others.items() if saved}:
            checkpoint[checkpoint_io.EXTRAS] = extras
        if widened := self._widened():
            checkpoint[_WIDENED] = widened

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning has loaded the weights before we were set up, so they have been rounded."""
        extras, weights = checkpoint.get(checkpoint_io.EXTRAS, {}), checkpoint.get("state_dict", {})
        widened = weights.keys() & checkpoint.get(_WIDENED, ())
        for name, state in self._unsharded_states().items():
            if name in extras:
                state.offer(SavedExtra(*extras[name]))
            elif name in widened and weights[name].shape == state.weight.shape:
                state.widen()
                state.write(weights[name].as_subclass(Tensor))

    def _widened(self) -> list[str]:
        if not self._driver.is_attached:
            return list(self._were_widened)
        return [name for name, state in self._unsharded_states().items() if state.stays_wide]

    def _unsharded_states(self) -> dict[str, ParameterState]:
        if not self._driver.is_attached or self._driver.is_sharded:
            return {}
        engine = self._driver.engine
        return {name: engine.states[weight] for name, weight in engine.models[0].named_parameters()}

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        if self._wrapper is not None:  # `training_step` need not call `forward`
            self._driver.engine.replicas.note(self._wrapper)
        with self.forward_context():
            yield

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._wrapper is not None and not model.automatic_optimization:
            # Lightning has just armed DDP by hand, unless the user has blocked that.
            self._driver.engine.replicas.note(self._wrapper)
        self._unclipped = ()
        self._driver.backward(tensor, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def evaluate() -> Any:
            result = closure()
            if _reads_gradients(model):
                self._driver.engine.unscale()
            self._after_closure(model, optimizer)
            return result

        if kwargs:
            raise TypeError(f"halfstep passes no arguments to step(), but got {sorted(kwargs)}.")
        self._check_unedited()
        try:
            return self._driver.step(optimizer, evaluate)
        finally:
            self._unclipped = ()  # the closure may have clipped

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        module: Any = self._driver.engine.models[0]
        optimizer, manual = (
            getattr(optimizer, "_optimizer", optimizer),
            not module.automatic_optimization,
        )
        self._driver.clip(optimizer, clip_val)
        if _reads_gradients(module) if manual else _overrides(module, LightningModule, _CLIP_HOOK):
            self._driver.clip_now(optimizer)
        elif manual:
            present = (weight for weight in weights_of(optimizer) if weight.grad is not None)
            self._unclipped = [(weight, stamp(weight.grad)) for weight in present]

    def _check_unedited(self) -> None:
        """The step is about to clip, so an edit that was meant to follow has come first."""
        unclipped, self._unclipped = self._unclipped, ()
        states = self._driver.engine.states
        held = ((w, old) for w, old in unclipped if w.grad is not None)
        if edited := [states[w].name for w, old in held if stamp(w.grad) != old]:
            errors.warn(
                f"The gradients of {errors.listing(edited, 3)} were edited after clip_gradients(), "
                "but halfstep clips within the step, after the edit. Make it in "
                "on_before_optimizer_step(), which sees them clipped."
            )

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._unclipped = ()
        self._driver.clip_now(getattr(optimizer, "_optimizer", optimizer))
        self._driver.engine.unscale()
        super().clip_grad_by_value(optimizer, clip_val)

    def teardown(self) -> None:
        if self._schedule is not None:
            self._schedule.remove()
        self._schedule, self._wrapper, self._unclipped = None, None, ()
        self._were_widened = self._widened()
        if not self._stays:
            super().teardown()


class _Schedule(Layer):
    """Holds per-step schedules still when a step is skipped."""

    def __init__(self, driver: Driver, schedulers: list[Any]) -> None:
        self.driver, self.schedulers = driver, schedulers

    def __call__(self, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        step = partial(self.inner, scheduler, *args, **kwargs)
        if scheduler not in self.schedulers:
            step()
        elif not _overrides(self.wrapper.module, LightningModule, "lr_scheduler_step"):
            self.driver.unless_skipped(scheduler, step)
        elif not self.driver.was_skipped():
            step()


def _overrides(instance: object, base: type, name: str) -> bool:
    return getattr(type(instance), name) is not getattr(base, name)


def _reads_gradients(module: Any) -> bool:
    """Unscaling costs a pass and fp32 gradients, so it is done only for somebody who looks."""
    hook = "on_before_optimizer_step"
    return any(_overrides(module, LightningModule, name) for name in (hook, _CLIP_HOOK)) or any(
        _overrides(callback, Callback, hook) for callback in module.trainer.callbacks
    )


def _check_strategy(strategy: object) -> None:
    if any(kind.__name__.startswith(_ENGINES) for kind in type(strategy).__mro__):
        raise TypeError(
            f"halfstep's plugins do not work with {type(strategy).__name__}. Use one device, "
            "strategy='ddp', or ModelParallelStrategy with fully_shard."
        )


def _check_no_averaging(callbacks: list[Callback]) -> None:
    """They pass their average through the model's weights, some at every validation."""
    for callback in callbacks:
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise ValueError(
                f"{type(callback).__name__} would have its average rounded to the 16 bits of the "
                "weights. Keep them in fp32, with TrainerPrecision('bf16-mixed') or 'fp16-mixed'."
            )


@contextmanager
def _unfrozen_if_gradual(module: Any) -> Iterator[None]:
    """Gives masters to the weights that a fine-tuning callback has frozen.

    It freezes them anew in every stage, so a test or a resume would round what they have learned.
    """
    is_gradual = any(isinstance(each, BaseFinetuning) for each in module.trainer.callbacks)
    weights = set(module.parameters()) - quantised_in([module]) if is_gradual else ()
    frozen = [w for w in weights if w.dtype is torch.float32 and not w.requires_grad]
    try:
        for weight in frozen:
            weight.requires_grad = True
        yield
    finally:
        for weight in frozen:
            weight.requires_grad = False


def _arguments_of_setup() -> dict[str, Any]:
    """Those of the `Fabric.setup` that is calling, which tells a plugin nothing but the module.

    An optimizer must be ours before a checkpoint is loaded into it.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_code not in (Fabric.setup.__code__, Fabric.setup_module.__code__):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
