"""What `Run.report` returns. It holds numbers and names, and no tensor."""

from dataclasses import dataclass

from halfstep.precision import Policy
from halfstep.report import sections
from halfstep.report.document import Block, Presentable


@dataclass(frozen=True)
class Bytes:
    weights: int  # with buffers
    masters: int
    moments: int  # all the optimizer's state
    gradients: int
    activations: int | None  # as backward begins; None before the first


@dataclass(frozen=True)
class RegionBytes:
    name: str | None  # None stands for all that is outside the regions
    kept: int
    recomputed: int
    offloaded: int
    reasons: dict[str, int]  # the kept bytes, by why they are kept


@dataclass(frozen=True)
class Level:
    phase: str
    activations: int  # with temporaries
    gradients: int


@dataclass(frozen=True)
class ScaleBin:
    first: int  # steps, counted from 1
    last: int
    lowest: float
    highest: float
    skipped: int


@dataclass(frozen=True, repr=False)
class Report(Presentable):
    """What a run does and what it costs. Only `Run.report` makes one.

    Print it, show it in a notebook, `save` it as a page, or log its `to_dict()`. Sizes are in
    bytes, on the device that holds most of the weights.
    """

    policy: Policy
    state: str
    memory: str | int | None
    device: str
    arithmetic: dict[str, str]
    operations: tuple[str, ...]
    kernels: tuple[tuple[str, str], ...]
    bytes: Bytes
    stock_bytes: Bytes
    regions: tuple[RegionBytes, ...]
    planned_peak: int | None
    measured_peak: int | None
    peak_is_partial: bool
    timeline: tuple[Level, ...]
    steps: int
    skipped_steps: int
    loss_scale: float
    scale_history: tuple[ScaleBin, ...]

    def _blocks(self) -> list[Block]:
        return sections.of_report(self)
