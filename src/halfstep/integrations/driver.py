"""The engine with the habits that trainers expect of stock torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import devices
from halfstep.internals import fsdp
from halfstep.optim.fused import weights_of
from halfstep.optim.optimizers import is_compact
from halfstep.precision import Policy, resolve_precision
from halfstep.run import checks
from halfstep.saving.optimizers import stream_mapped_states
from halfstep.scaling import LossScaler
from halfstep.stepping import Engine, Options, Step, take_step
from halfstep.stepping.result import applied_on_device
from halfstep.stepping.update import guard_unread, shared_weights


class Driver:
    """Makes an engine for the first model, and a new one after each `detach`.

    Pickles of the Lightning plugins name this class, and hold its attributes.
    """

    _engine: Engine | None = None

    def __init__(self, options: Options) -> None:
        compact = is_compact(options.state)
        self.policy: Policy = resolve_precision(options.precision, (), half_weights=compact)
        self._clip_norm = checks.check_clip_norm(options.clip_norm)
        checks.check_scaler(options.scaler)
        self._options = options
        self.latest: Step | None = None  # the latest step, unless it had nothing to do
        self._limits: dict[Optimizer, float | None] = {}

    @property
    def scaler(self) -> LossScaler | None:
        scaler = self._options.scaler
        return scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def offloads(self) -> bool:
        return self._options.offload is not None

    @property
    def is_attached(self) -> bool:
        return self._engine is not None and not self._engine.detached

    @property
    def is_sharded(self) -> bool:
        return self._engine is not None and self._engine.shards is not None

    def aim_at(self, device: torch.device) -> bool:
        """Take the trainer's device. Returns whether the engine will move the models there."""
        options = self._options
        if options.device is None and options.offload is None:
            return False
        if options.device is not None and devices.named(options.device) != devices.named(device):
            raise ValueError(
                f"device={options.device!r}, but the trainer puts its batches on {device}. Choose "
                "the device in the trainer's own settings, and name that one or leave out device=."
            )
        self._options = options._replace(device=device)
        return True

    def holds(self, model: nn.Module) -> bool:
        return self.is_attached and model in self.engine.models

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError(
                "No model is set up. With Fabric, call fabric.setup(model, optimizer). A Trainer "
                "has its model set up only while it runs, so ask from a hook or a callback."
            )
        return self._engine

    def attach(
        self, model: nn.Module, optimizers: Sequence[Optimizer] = (), *, sharded: bool = False
    ) -> None:
        """`sharded`: whether the trainer expects FSDP2, and so could save it."""
        engine = self._engine
        if engine is None or engine.detached:
            # FSDP has placed its shards itself.
            engine = Engine(self._options._replace(device=None) if sharded else self._options)
        if engine.shards is not None:
            raise ValueError(
                "A sharded run has one model, and this is a second. Set up one module that holds "
                "both."
            )
        if engine.groups and engine.groups[0].memory.budget is not None:
            raise ValueError(
                "A memory budget covers one model, and this is a second. Set up one module that "
                "holds both, or use memory='min'."
            )
        models = checks.check_models(model)
        if not sharded and any(map(fsdp.is_unit, model.modules())):
            raise TypeError(
                "fully_shard has split this model, but the trainer is not set up for FSDP2. Give "
                "Lightning a ModelParallelStrategy, or Hugging Face's a whole model and fsdp=True."
            )
        new = [optimizer for optimizer in optimizers if not engine.bound(optimizer)]
        engine.add_models(models, new, training=True)
        self._engine = engine
        for bound in filter(None, map(engine.bound, new)):
            stream_mapped_states(bound, engine.states)
        engine.outsiders.knows_all_optimizers = False  # a trainer brings each when it steps it
        self._options = self._options._replace(scaler=engine.scaler)  # it outlives this engine

    def bind(self, optimizer: Optimizer) -> None:
        if self.engine.bound(optimizer) is None:
            self.engine.add_optimizer(optimizer)
            stream_mapped_states(self.engine.optimizers[-1], self.engine.states)

    def unbind(self, optimizer: Optimizer) -> None:
        """Discard its state too, which would otherwise come back into memory."""
        if (bound := self.engine.bound(optimizer)) is not None:
            bound.local.optimizer.state.clear()
            self.engine.remove_optimizer(optimizer)

    def detach(self) -> None:
        """A sharded model stays prepared, since FSDP has fixed its dtypes."""
        if self._engine is not None and not self._engine.detached and not self.is_sharded:
            self._engine.detach()
        self._engine, self._limits, self.latest = None, {}, None

    def autocast(self) -> AbstractContextManager[None]:
        return self._engine.groups[0].casts.autocast() if self._engine else nullcontext()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        for optimizer in list(self._limits):  # they are not for the gradients that come now
            self.clip_now(optimizer)
        for weight in self.engine.current.spent.weights():  # left only for another optimizer
            weight.grad = None
        self.engine.current.spent.clear()
        self.engine.scale_again()
        self.engine.backward(loss, *args, **kwargs)

    def clip(self, optimizer: Optimizer, limit: float) -> None:
        """The optimizer's next step clips, at no cost, as it updates."""
        self.clip_now(optimizer)  # by any earlier limit
        self._limits[optimizer] = checks.check_clip_norm(limit)
        if (bound := self.engine.bound(optimizer)) and shared_weights(self.engine, [bound]):
            self.clip_now(optimizer)  # the other optimizer gets them clipped too

    def clip_now(self, optimizer: Optimizer) -> None:
        """Do at once what `clip` has left to the step, for code that goes on to use the result."""
        if limit := self._limits.pop(optimizer, None):
            self.unscale_in_fp32()
            nn.utils.clip_grad_norm_(weights_of(optimizer), limit)

    def unscale_in_fp32(self) -> None:
        """For torch's clipping, whose norm has only the digits of the gradients' dtype."""
        self.engine.unscale()
        for weight in self.engine.gradients.present():
            self.engine.gradients.widen(weight)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        """Like `optimizer.step(closure)`: returns the closure's value, and needs no gradients."""
        self.bind(optimizer)
        engine, results, limits = self.engine, [], [self._clip_norm]

        def evaluate() -> Any:
            with torch.enable_grad():
                results.append(None if closure is None else closure())
            asked = filter(None, (self._limits.pop(optimizer, None), self._clip_norm))
            limits.append(min(asked, default=None))
            return results[-1]

        self.latest, bound = None, engine.bound(optimizer)
        if closure is not None and bound is not None and bound.needs_closure:
            self.latest = take_step(
                engine, evaluate, optimizer, lambda: limits[-1], keep_others=True
            )
        else:
            evaluate()
            if engine.ranks.groups or any(w.grad is not None for w in weights_of(optimizer)):
                self.latest = take_step(
                    engine, None, optimizer, lambda: limits[-1], keep_others=True
                )
        return results[0]

    def unless_skipped(self, scheduler: Any, step: Callable[[], object]) -> None:
        """Have `step` move the scheduler with the latest update, if that is applied."""
        if self.latest is None:
            step()
            return
        engine, current = self.engine, self.engine.current
        applied = applied_on_device(self.latest)
        engine.schedulers.unless_skipped(scheduler, step, applied, current.unread)
        guard_unread(engine, self.latest)

    def was_skipped(self) -> bool:
        return self.latest is not None and not self.latest.applied
