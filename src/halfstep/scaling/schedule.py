"""The one state machine that moves a loss scale. It never reads a value back from the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Schedule(NamedTuple):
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
