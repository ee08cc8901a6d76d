"""`LossScaler`: `torch.amp.GradScaler` with a floor, a ceiling, closures and an end to hoping."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import errors
from halfstep._nested import map_nested
from halfstep.kernels import Kernels
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.scaling.schedule import Schedule, advance
from halfstep.scaling.skips import SkipWatch
from halfstep.weights.gradients import SCALED, is_watched, real_values, true_gradient
from halfstep.weights.rollback import Overflow, undone_on_error

_FP32 = torch.finfo(torch.float32)


class LossScaler:
    """Scales losses up, so that fp16 gradients do not underflow, and adapts the factor.

    Pass one to `halfstep.prepare`, or use it alone exactly like `torch.amp.GradScaler`.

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
        self._device = torch.device(device if device is not None and usable else "cpu")
        self._enabled = bool(enabled)
        self._kernels = Kernels()
        self._checked: dict[Optimizer, tuple[list[str], Tensor]] = {}
        self._stepped: set[Optimizer] = set()
        self._set_state(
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

    def scale(self, outputs: Any) -> Any:
        """A tensor, or a collection of them, times the scale; in at least fp32."""

        def scaled(tensor: Tensor) -> Tensor:
            wide = tensor.float() if tensor.dtype in HALF_DTYPES else tensor
            result = wide * self._scale.to(tensor.device)
            if not torch.compiler.is_compiling() and result.grad_fn is not None:
                result.grad_fn.metadata[SCALED] = True  # type: ignore[index]
            return result

        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor | list | tuple | dict):
            return map_nested(scaled, outputs)
        if isinstance(outputs, Iterable) and not isinstance(outputs, str):
            return map(self.scale, outputs)
        raise TypeError(f"Only tensors and collections of them can be scaled, not {outputs!r}.")

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, once in a step."""
        if not self._enabled:
            return
        if optimizer in self._checked:
            raise RuntimeError(
                "These gradients are already unscaled. Call unscale_() once, before step(), and "
                "then update()."
            )
        self._unscale(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale, and step if all is finite. Returns what the optimizer does, or else None.

        A closure must call `scaler.scale(loss).backward()`.
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if optimizer in self._stepped:
            raise RuntimeError("This optimizer has already stepped. Call update() first.")
        closure = kwargs.pop("closure", None)
        if args and callable(args[0]):
            closure, args = args[0], args[1:]
        if closure is not None:
            result = self._step_with(closure, optimizer, *args, **kwargs)
        else:
            if optimizer not in self._checked:
                self._unscale(optimizer)
            finite = self._checked[optimizer][1].isfinite().all()
            result = optimizer.step(*args, **kwargs) if finite else None
        self._stepped.add(optimizer)
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the step: adapt the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._set_state(**{**self._state(), "scale": new_scale})
        elif not self._checked:
            raise RuntimeError(
                "update() found no step to learn from. Call step(optimizer) first. The scaler of "
                "a halfstep run is updated by run.step(), and needs no such call."
            )
        checked, self._checked, self._stepped = list(self._checked.values()), {}, set()
        if new_scale is None:
            squares = torch.cat([sums.to(checked[0][1].device) for _, sums in checked])
            names = [name for some, _ in checked for name in some]
            self._record(squares.isfinite().all(), squares, lambda: names)

    def get_scale(self) -> float:
        return self._scale.item() if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def get_growth_factor(self) -> float:
        return self._schedule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._set_state(**{**self._state(), "growth_factor": new_factor})

    def get_backoff_factor(self) -> float:
        return self._schedule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set_state(**{**self._state(), "backoff_factor": new_factor})

    def get_growth_interval(self) -> int:
        return self._schedule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._set_state(**{**self._state(), "growth_interval": new_interval})

    def state_dict(self) -> dict[str, Any]:
        """Every setting and counter. `GradScaler` can load it, and the other way round."""
        return self._state() if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if "scale" not in state_dict:
            raise ValueError(
                "This is not the state of an enabled scaler: it has no 'scale'. Load it into a "
                "scaler with enabled=False, or start with a new one."
            )
        state = self._state()
        if "min_scale" not in state_dict:  # GradScaler's, which has no bounds
            scale = errors.number("scale", state_dict["scale"], 0)
            bounded = min(max(scale, state["min_scale"]), state["max_scale"])
            state_dict = {**state_dict, "scale": bounded, "_backoff_tracker": 0, "_skips": 0}
        self._set_state(**{key: state_dict.get(key, value) for key, value in state.items()})

    def _state(self) -> dict[str, Any]:
        return {
            "scale": self._scale.item(),
            **self._schedule._asdict(),
            "max_skips": self._max_skips,
            "_growth_tracker": int(self._good),
            "_backoff_tracker": int(self._bad),
            "_skips": int(self._skips),
        }

    def _set_state(self, **state: Any) -> None:
        """Checks everything before it changes anything."""
        floor = errors.number("min_scale", state["min_scale"], _FP32.tiny, _FP32.max)
        schedule = Schedule(
            errors.number("growth_factor", state["growth_factor"], 1, _FP32.max),
            errors.number("backoff_factor", state["backoff_factor"], _FP32.tiny, 1),
            errors.count("growth_interval", state["growth_interval"]),
            errors.count("backoff_interval", state["backoff_interval"]),
            floor,
            errors.number("max_scale", state["max_scale"], floor),
        )
        if schedule.max_scale > _FP32.max:
            schedule = schedule._replace(max_scale=math.inf)
        scale = _as_fp32(errors.number("The scale", state["scale"], 0, _FP32.max))
        if not _as_fp32(floor) <= scale <= _as_fp32(schedule.max_scale):
            raise ValueError(
                f"The scale {scale:g} lies outside min_scale={floor:g} and "
                f"max_scale={schedule.max_scale:g}. Move the scale (init_scale) or the bounds."
            )
        max_skips = errors.count("max_skips", state["max_skips"])
        counters = (
            # A count at or past a shortened interval would never meet it.
            min(int(state["_growth_tracker"]), schedule.growth_interval - 1),
            min(int(state["_backoff_tracker"]), schedule.backoff_interval - 1),
            int(state["_skips"]),
        )
        self._schedule, self._max_skips = schedule, max_skips
        self._scale = torch.tensor(scale, dtype=torch.float32, device=self._device)
        self._good, self._bad, self._skips = (
            torch.tensor(value, dtype=torch.int32, device=self._device) for value in counters
        )
        self._watch = SkipWatch(counters[2])

    def _record(self, finite: Tensor, squares: Tensor, names: Callable[[], Sequence[str]]) -> None:
        """Learn from one step, given the sums of squares of the gradients that `names` lists."""
        if finite.device != self._device:
            self._device = finite.device
            self._set_state(**self._state())
        if self._enabled:
            self._scale, self._good, self._bad = advance(
                self._schedule, self._scale, self._good, self._bad, finite
            )
        self._skips = torch.where(finite, 0, self._skips + 1)
        if self._watch.reached(self._skips, self._max_skips):
            raise FloatingPointError(self._hopeless(names(), squares))

    def _hopeless(self, names: Sequence[str], squares: Tensor) -> str:
        sums = squares.tolist()
        bad = [name for name, total in zip(names, sums, strict=True) if not math.isfinite(total)]
        where = f"of {errors.listing(bad or names)} are not finite"
        cure = "Look for NaN or inf in the data and the loss, and try a lower learning rate."
        if self._enabled:
            where += f" at a loss scale of {self.get_scale():g}"
            if self.get_scale() > _as_fp32(self._schedule.min_scale):
                cure += " The scale had not reached its floor: lower init_scale or raise max_skips."
            cure += " If fp32 trains well, use bf16 or keep the module at fault in fp32."
        return (
            f"{int(self._skips)} steps in a row were skipped: the gradients {where}. The weights "
            f"are as the last good step left them. {cure} To find the cause and a cure, print "
            "halfstep.diagnose(model, closure), with a closure that returns this batch's loss."
        )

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
                "Call run.unscale() and run.step() in place of the scaler's methods."
            )
        if not named:
            raise RuntimeError(
                "The optimizer's parameters have no gradients. Call "
                "`scaler.scale(loss).backward()` first."
            )
        inverse = self._scale.double().reciprocal().float()
        with torch.no_grad():
            for weight in named:
                if weight.grad.layout is torch.strided and weight.grad.dtype not in HALF_DTYPES:
                    weight.grad.mul_(inverse.to(weight.device))
                else:
                    weight.grad = true_gradient(weight.grad, inverse).to(weight.grad.dtype)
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


def _as_fp32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32).item()
