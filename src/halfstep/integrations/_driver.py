"""A run whose stages a trainer calls one by one, with the habits of stock torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _torch_fsdp as fsdp
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.optim._binding import check_steppable
from halfstep.optim._optimizers import check_state
from halfstep.precision import Policy, resolve_precision
from halfstep.run import Run, arguments, preparing
from halfstep.scaling import LossScaler
from halfstep.stepping import Step, Stepper


class Driver:
    def __init__(self, options: preparing.Options) -> None:
        compact = check_state(options.state) == "compact"
        self.policy: Policy = resolve_precision(options.precision, (), narrow=compact)
        self._clip_norm = arguments.check_clip_norm(options.clip_norm)
        if options.scaler is not None:
            arguments.check_scaler(options.scaler, uses_fp16=False)
        self._options = options
        self.runs: list[Run] = []  # one for each model; they share the first one's stepper
        self.latest: Step | None = None  # the latest step, unless it had nothing to do
        self._limits: dict[Optimizer, float | None] = {}

    @property
    def scaler(self) -> LossScaler | None:
        scaler = self._options.scaler
        return scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def stepper(self) -> Stepper:
        if not self.runs:
            raise RuntimeError("No model has been set up yet. Call fabric.setup(model, optimizer).")
        return self.runs[0]._stepper

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> Run:
        first = self.runs[0] if self.runs else None
        if first is not None and first._memory.budget is not None:
            raise ValueError(
                "A memory budget covers one model, and this is a second. Set up one module that "
                "holds both, or use memory='min'."
            )
        models = arguments.check_models(model)
        if any(map(fsdp.is_unit, model.modules())):
            raise TypeError(
                "A trainer cannot save a run that fully_shard has split. Use DDP with it, or "
                "halfstep.prepare in a loop of your own."
            )
        run = preparing.attach(
            (model, None), models, self._options, optimizers, training=True, joining=first
        )
        self.runs.append(run)
        self._options = self._options._replace(scaler=run.scaler)  # it outlives this run
        self.stepper.clears_only_stepped = True
        for optimizer in optimizers:
            self.bind(optimizer)
        return run

    def is_bound(self, optimizer: Optimizer) -> bool:
        return any(bound.optimizer is optimizer for bound in self.stepper.optimizers)

    def bind(self, optimizer: Optimizer) -> None:
        if self.is_bound(optimizer):
            return
        check_steppable(optimizer, ())
        preparing.bind(self.runs[0], [optimizer], [], self._options.state)

    def release(self, optimizer: Optimizer) -> None:
        for bound in [b for b in self.stepper.optimizers if b.optimizer is optimizer]:
            self.stepper.optimizers.remove(bound)
            bound.release()

    def detach(self) -> None:
        runs, self.runs, self._limits, self.latest = self.runs, [], {}, None
        for run in runs:
            run.detach()
            run._stepper.optimizers.clear()  # the next run shares them

    def autocast(self) -> AbstractContextManager[None]:
        return self.runs[0].autocast() if self.runs else nullcontext()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        stepper = self.stepper
        for run in self.runs:
            run._follow_replacements()
        stepper.gradients.scale_again(stepper.scaler._scale)
        self.runs[0].backward(loss, *args, **kwargs)

    def unscale(self) -> None:
        self.stepper.unscale()

    def clip(self, optimizer: Optimizer, limit: float) -> None:
        """The optimizer's next step clips, at no cost, as it updates."""
        self._limits[optimizer] = arguments.check_clip_norm(limit)

    def evaluates_itself(self, optimizer: Optimizer) -> bool:
        return any(b.needs_closure for b in self.stepper.optimizers if b.optimizer is optimizer)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        """Like `optimizer.step(closure)`: returns the closure's value, and needs no gradients."""
        self.bind(optimizer)
        stepper, results = self.stepper, []

        def evaluate() -> Any:
            with torch.enable_grad():
                results.append(None if closure is None else closure())
            limits = filter(None, (self._limits.pop(optimizer, None), self._clip_norm))
            stepper.clip_norm = min(limits, default=None)
            return results[-1]

        self.latest = None
        if closure is not None and self.evaluates_itself(optimizer):
            self.latest = self.runs[0].step(evaluate, optimizer=optimizer)
        else:
            evaluate()
            weights = (w for group in optimizer.param_groups for w in group["params"])
            if stepper.ranks.groups or any(weight.grad is not None for weight in weights):
                self.latest = self.runs[0].step(optimizer=optimizer)
        return results[0]

    def was_skipped(self) -> bool:
        return self.latest is not None and not self.latest.applied


def has_rounded_state(optimizer: Optimizer) -> bool:
    """Whether torch has loaded state onto 16-bit weights before we could stop the rounding."""
    return any(getattr(key, "dtype", None) in HALF_DTYPES for key in optimizer.state)
