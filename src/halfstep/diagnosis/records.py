"""What `diagnose` returns. It holds numbers and names, and no tensor."""

from dataclasses import dataclass

from halfstep.diagnosis import sections
from halfstep.precision import Policy
from halfstep.report.document import Block, Presentable


@dataclass(frozen=True)
class Finding:
    kind: str
    module: str | None  # None: outside the model
    operation: str | None
    message: str


@dataclass(frozen=True)
class Range:
    """Magnitudes in fp32, without the loss scale, and what 16 bits make of them."""

    low: float  # the first percentile of those that are not zero
    median: float
    high: float
    headroom: float | None  # by what factor they could grow before they overflow
    underflow: float  # the share that becomes zero
    error: float | None  # relative to fp32; None if the 16-bit pass did not get here


@dataclass(frozen=True)
class ModuleRanges:
    name: str
    dtype: str  # of its output
    activations: Range | None
    gradients: Range | None  # of its output
    weight_gradients: Range | None


@dataclass(frozen=True, repr=False)
class Diagnosis(Presentable):
    """How one step fares in 16 bits. Only `halfstep.diagnose` makes one.

    Print it, show it in a notebook, `save` it as a page, or log its `to_dict()`.

    Attributes:
        findings: What is wrong; empty for a healthy step.
        first_overflow: The name of the module that overflows first in 16 bits, or None.
        policy: One under which the step has run soundly, if `verified`; else the one examined.
        matrix_share: The share of matrix work that a cure leaves in 16 bits; None without one.
    """

    findings: tuple[Finding, ...]
    first_overflow: str | None
    policy: Policy
    verified: bool
    matrix_share: float | None
    examined: Policy
    loss_scale: float
    fp32_loss: float
    examined_loss: float
    policy_loss: float
    modules: tuple[ModuleRanges, ...]

    def _blocks(self) -> list[Block]:
        return sections.of_diagnosis(self)
