"""`LossScaler`: `torch.amp.GradScaler` with bounds, closures and a limit on skipped steps."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.containers import map_nested
from halfstep.internals.tracing import can_resume, while_tracing
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels
from halfstep.scaling.runs import Driven, Runs, combined
from halfstep.scaling.scaled import Origin, carries_scale, marked, plain
from halfstep.scaling.schedule import Scale
from halfstep.weights.gradient_values import inverse_of, real_values, times, true_gradient
from halfstep.weights.gradients import is_watched
from halfstep.weights.rollback import Overflow, undone_on_error

SCALED = "halfstep.scaled"  # on the backward node of a scaled loss: the scaler's `Scale`


class LossScaler:
    """Scales losses up, so that fp16 gradients do not underflow, and adapts the factor.

    Use it exactly like `torch.amp.GradScaler`: alone, or as `run.scaler`, where its methods drive
    the run. To choose the settings of that one, pass it to `halfstep.prepare`.

    Args:
        device: Where the state starts out. It follows the gradients afterwards.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` finite steps in a row.
        backoff_factor: Multiplies it after `backoff_interval` skipped steps in a row.
        enabled: If false, the scale is 1 for good.
        min_scale: The floor.
        max_scale: The ceiling. With none, the scale grows only while it stays finite.
        max_skips: This many skipped steps in a row raise `FloatingPointError`.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        backoff_interval: int = 1,
        min_scale: float = 1.0,
        max_scale: float | None = None,
        max_skips: int = 50,
    ) -> None:
        if not isinstance(device, str | torch.device | None):
            raise TypeError(
                f"The first argument of LossScaler is a device, not {device!r}. For a first scale "
                "write LossScaler(init_scale=...)."
            )
        usable = device is not None and torch.accelerator.is_available()
        self._kernels, self._runs = Kernels(), Runs()
        self._checked: dict[Optimizer, tuple[list[str], Tensor]] = {}
        self._stepped: set[Optimizer] = set()
        state = dict(  # noqa: C408
            scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            backoff_interval=backoff_interval,
            min_scale=min_scale,
            max_scale=math.inf if max_scale is None else max_scale,
            max_skips=max_skips,
            _growth_tracker=0,
            _backoff_tracker=0,
            _skips=0,
        )
        home = torch.device(device if device is not None and usable else "cpu")
        self._core = Scale(home, bool(enabled), state)

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that pickles name no other class of ours."""
        core = self._core
        state = {**vars(self), "_core": (core.device, core.enabled, core.state_dict())}
        return {key: value for key, value in state.items() if key not in ("_kernels", "_runs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_core" not in state:  # version 1
            old = {"scale": "_scale", "max_skips": "_max_skips", "_skips": "_skips"}
            old |= {"_growth_tracker": "_good", "_backoff_tracker": "_bad"}
            numbers = {key: state.pop(name) for key, name in old.items()}
            numbers |= state.pop("_schedule")._asdict()
            state["_core"] = numbers["scale"].device, state.pop("_enabled"), numbers
            del state["_watch"], state["_device"]
        vars(self).update(state, _core=Scale(*state["_core"]), _kernels=Kernels(), _runs=Runs())

    def scale(self, outputs: Any) -> Any:
        """A tensor, or a collection of them, times the scale; in at least fp32."""
        if torch.compiler.is_dynamo_compiling() and self._has_runs() and can_resume():
            return self._scale_for_runs(outputs)
        factor, compiling = self._core.in_force(), torch.compiler.is_compiling()
        runs = [] if compiling else self._runs.alive()

        def scaled(tensor: Tensor) -> Tensor:
            result = tensor
            if factor is not None:
                result = times(tensor if compiling else plain(tensor), factor)
                if not compiling and result.grad_fn is not None:
                    result.grad_fn.metadata[SCALED] = self._core  # type: ignore[index]
            if not (runs and result.requires_grad) or carries_scale(result):
                return result
            fault = "was scaled a second time" if carries_scale(tensor) else None
            return marked(result, Origin(self._runs.backward, factor, fault))

        for run in runs:
            run.note_scaling()
        if factor is None:
            return map_nested(scaled, outputs) if runs else outputs
        if isinstance(outputs, Tensor | list | tuple | dict):
            return map_nested(scaled, outputs)
        if isinstance(outputs, Iterable) and not isinstance(outputs, str):
            return map(self.scale, outputs)
        raise TypeError(f"Only tensors and collections of them can be scaled, not {outputs!r}.")

    @while_tracing
    def _has_runs(self) -> bool:
        return bool(self._runs.alive())

    @internals.outside_graphs
    def _scale_for_runs(self, outputs: Any) -> Any:
        """No graph can return a loss whose `backward` goes to a run."""
        return self.scale(outputs)

    @internals.outside_graphs
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, once in a step."""
        run = self._runs.owner(optimizer) if self._core.enabled else self._runs.find(optimizer)
        if run is not None:
            return run.unscale(optimizer)
        if not self._core.enabled:
            return
        if optimizer in self._checked:
            raise RuntimeError(
                "These gradients are already unscaled. Call unscale_() once, before step(), and "
                "then update()."
            )
        self._unscale(optimizer)

    @internals.outside_graphs
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale, and step if all is finite. Returns what the optimizer does, or else None.

        A closure must call `scaler.scale(loss).backward()`.
        """
        run = self._runs.owner(optimizer)
        if run is None and not self._core.enabled:
            return optimizer.step(*args, **kwargs)
        if optimizer in self._stepped:
            raise RuntimeError("This optimizer has already stepped. Call update() first.")
        closure = kwargs.pop("closure", None)
        if args and (callable(args[0]) or (run is not None and args[0] is None)):
            closure, args = args[0], args[1:]
        if run is not None:
            if args or kwargs:
                raise TypeError(
                    "A halfstep run passes only a closure on to the optimizer's step(). Give the "
                    "optimizer its other arguments as attributes or in its param_groups."
                )
            return run.step(optimizer, closure)
        if closure is not None:
            result = self._step_with(closure, optimizer, *args, **kwargs)
        else:
            if optimizer not in self._checked:
                self._unscale(optimizer)
            finite = self._checked[optimizer][1].isfinite().all()
            result = optimizer.step(*args, **kwargs) if finite else None
        self._stepped.add(optimizer)
        return result

    @internals.outside_graphs
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the step: adapt the scale, or set it to `new_scale`."""
        if runs := [run for run in self._runs.alive() if run.awaits_update()]:
            return self._update_runs(runs, new_scale if self._core.enabled else None)
        if not self._core.enabled:
            return
        if new_scale is not None:
            self._change(scale=new_scale)
        elif not self._checked:
            raise RuntimeError(
                "update() found no step to learn from. Call step(optimizer) first. After "
                "run.step(), which updates the scaler itself, leave this call out."
            )
        checked, self._checked, self._stepped = list(self._checked.values()), {}, set()
        if new_scale is None:
            squares = torch.cat([sums.to(checked[0][1].device) for _, sums in checked])
            names = [name for some, _ in checked for name in some]
            self._core.record(squares.isfinite().all(), squares, lambda: names)

    def get_scale(self) -> float:
        """The scale as a number. This waits for the device."""
        return self._core.value.item() if self._core.enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether losses are scaled at all."""
        return self._core.enabled

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by when it grows."""
        return self._core.schedule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """Change that factor, which is at least 1."""
        self._change(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by when it backs off."""
        return self._core.schedule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """Change that factor, which is at most 1."""
        self._change(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        """How many finite steps in a row make the scale grow."""
        return self._core.schedule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """Change that number."""
        self._change(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Every setting and counter. `GradScaler` can load it, and the other way round."""
        return self._core.state_dict() if self._core.enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load its own state or a `GradScaler`'s. If that is refused, nothing changes."""
        if not self._core.enabled:
            return
        if "scale" not in state_dict:
            raise ValueError(
                "This is not the state of an enabled scaler: it has no 'scale'. Load it into a "
                "scaler with enabled=False, or start with a new one."
            )
        state = self._core.state_dict()
        if "min_scale" not in state_dict:  # GradScaler's, which has no bounds
            scale = errors.number("scale", state_dict["scale"], 0)
            bounded = min(max(scale, state["min_scale"]), state["max_scale"])
            state_dict = {**state_dict, "scale": bounded, "_backoff_tracker": 0, "_skips": 0}
        self._core.set(**{key: state_dict.get(key, value) for key, value in state.items()})

    def _change(self, **settings: Any) -> None:
        self._core.set(**{**self._core.state_dict(), **settings})

    def _update_runs(self, runs: list[Driven], new_scale: float | Tensor | None) -> None:
        with uninterrupted():
            if new_scale is not None:
                self._change(scale=new_scale)
            try:
                findings = [found for run in runs if (found := run.finding()) is not None]
                if findings and new_scale is None:
                    self._core.record(*combined(findings))
            finally:
                for run in runs:
                    run.end()

    def _unscale(self, optimizer: Optimizer) -> Tensor:
        """Returns each gradient's sum of squares, and keeps it for `update`."""
        named = {
            weight: group["param_names"][i]
            if "param_names" in group
            else f"params[{i}] of group {g}"
            for g, group in enumerate(optimizer.param_groups)
            for i, weight in enumerate(group["params"])
            if weight.grad is not None
        }
        if any(map(is_watched, named)):
            raise RuntimeError(
                "This optimizer belongs to a halfstep run, which would unscale a second time. "
                "Use that run's scaler, `scaler = run.scaler`, or run.unscale() and run.step()."
            )
        if not named:
            raise RuntimeError(
                "The optimizer's parameters have no gradients. Call "
                "`scaler.scale(loss).backward()` first."
            )
        inverse = inverse_of(self._core.value)
        with torch.no_grad(), uninterrupted():
            for weight in named:
                grad = weight.grad
                multiply = times if grad.layout is torch.strided else true_gradient
                weight.grad = multiply(grad, inverse, reuse=True).to(grad.dtype)
            squares = self._kernels.sum_squares([real_values(weight.grad) for weight in named])
            self._checked[optimizer] = (list(named.values()), squares)
        return squares

    def _step_with(
        self, closure: Callable[[], Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        def evaluate() -> Any:
            if optimizer in self._checked:  # scaled gradients must not land on unscaled ones
                optimizer.zero_grad()
            loss = closure()
            if not self._unscale(optimizer).isfinite().all():
                raise Overflow
            return loss

        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        try:
            with undone_on_error(optimizer, weights):
                return optimizer.step(evaluate, *args, **kwargs)
        except Overflow:
            return None


def scale_of(scaler: LossScaler) -> Scale:
    """For the run that moves it. A function, because every member of the class is public."""
    return scaler._core


def runs_of(scaler: LossScaler) -> Runs:
    return scaler._runs
