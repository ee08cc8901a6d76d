"""The one state machine that moves a loss scale. It never reads a value back from the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import errors
from halfstep.devices.late import moved_to
from halfstep.scaling.skips import SkipWatch

_FP32 = torch.finfo(torch.float32)


class Schedule(NamedTuple):
    """When a loss scale grows and backs off, and within what bounds. Pickles name this class."""

    growth_factor: float
    backoff_factor: float
    growth_interval: int
    backoff_interval: int
    min_scale: float
    max_scale: float


def advance(
    schedule: Schedule, scale: Tensor, good: Tensor, bad: Tensor, finite: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The scale, and the counts of consecutive good and bad steps, after one more step."""
    good, bad = (good + 1) * finite, (bad + 1) * ~finite
    grows = finite & (good == schedule.growth_interval)
    backs_off = ~finite & (bad == schedule.backoff_interval)
    grown = scale * schedule.growth_factor
    grown = torch.where(grown.isfinite(), grown.clamp(max=schedule.max_scale), scale)
    lowered = (scale * schedule.backoff_factor).clamp(min=schedule.min_scale)
    scale = torch.where(grows, grown, torch.where(backs_off, lowered, scale))
    return scale, good * ~grows, bad * ~backs_off


class Scale:
    """A loss scale and its counters, on the device. A `LossScaler` or a run moves it."""

    def __init__(self, device: torch.device, enabled: bool, state: dict[str, Any]) -> None:
        self.device, self.enabled = device, enabled
        self.set(**state)

    def in_force(self) -> Tensor | None:
        """What losses are multiplied by, if they are. A new scale is a new tensor."""
        return self.value if self.enabled else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.value.item(),
            **self.schedule._asdict(),
            "max_skips": self._max_skips,
            "_growth_tracker": int(self._good),
            "_backoff_tracker": int(self._bad),
            "_skips": int(self._skips),
        }

    def set(self, **state: Any) -> None:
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
        self.schedule, self._max_skips = schedule, max_skips
        self.value = torch.full((), scale, dtype=torch.float32, device=self.device)
        self._good, self._bad, self._skips = (
            torch.full((), value, dtype=torch.int32, device=self.device) for value in counters
        )
        self._watch = SkipWatch(counters[2])

    def record(self, finite: Tensor, squares: Tensor, names: Callable[[], Sequence[str]]) -> None:
        """Learn from one step, given the sums of squares of the gradients that `names` lists."""
        if finite.device != self.device:
            self.device, held = finite.device, (self.value, self._good, self._bad, self._skips)
            self.value, self._good, self._bad, self._skips = (
                moved_to(self.device, each) for each in held
            )
        if self.enabled:
            self.value, self._good, self._bad = advance(
                self.schedule, self.value, self._good, self._bad, finite
            )
        self._skips = torch.where(finite, 0, self._skips + 1)
        if self._watch.reached(self._skips, self._max_skips):
            raise FloatingPointError(self._hopeless(names(), squares))

    def _hopeless(self, names: Sequence[str], squares: Tensor) -> str:
        sums = squares.tolist()
        bad = [name for name, total in zip(names, sums, strict=True) if not math.isfinite(total)]
        where = f"of {errors.listing(bad or names)} are not finite"
        cure = "Look for NaN or inf in the data and the loss, and try a lower learning rate."
        if self.enabled:
            where += f" at a loss scale of {self.value.item():g}"
            if self.value.item() > _as_fp32(self.schedule.min_scale):
                cure += " The scale had not reached its floor: lower init_scale or raise max_skips."
            cure += " If fp32 trains well, use bf16 or keep the module at fault in fp32."
        return (
            f"{int(self._skips)} steps in a row were skipped: the gradients {where}. The weights "
            f"are as the last good step left them. {cure} To find the cause and a cure, print "
            "halfstep.diagnose(model, closure), with a closure that returns this batch's loss."
        )


def _as_fp32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()
