"""The record that `halfstep.plan` returns, and its layout. It holds no tensor.

Pickles name this class, so it must stay in this module.
"""

from dataclasses import dataclass
from functools import partial

from halfstep.report.document import Block, Heading, Paragraph, Plot, Presentable, Table
from halfstep.report.offloads import Offloaded
from halfstep.report.records import (
    Bytes,
    Level,
    in_memory,
    kinds_in,
    memory_plot,
    offload_blocks,
    size_text,
)


@dataclass(frozen=True, repr=False)
class Plan(Presentable):
    """The memory that a step will take. Only `halfstep.plan` makes one.

    Print it, show it in a notebook, `save` it as a page, or log its `to_dict()`. Sizes are in
    bytes, on the device that computes.

    Attributes:
        peak: The most bytes at any moment of a step.
        bytes: By kind, as in a report. They do not add up to the peak.
        fits: False if `memory` is a budget that cannot be met. `peak` is then the least that can.
        assumptions: What was taken for granted, in sentences.
        offloaded: With `offload=`, the part of `bytes` that is not in memory, and a step's traffic.
    """

    peak: int
    bytes: Bytes
    fits: bool
    assumptions: tuple[str, ...]
    precision: str
    state: str
    memory: str | int | None
    device: str
    micro_batches: int
    timeline: tuple[Level, ...]
    offloaded: Offloaded | None = None

    def _blocks(self) -> list[Block]:
        set_up = [
            ("Precision", self.precision),
            ("State", self.state),
            (
                "Memory",
                size_text(self.memory) if isinstance(self.memory, int) else str(self.memory),
            ),
            ("Device", self.device),
            ("Micro-batches", f"{self.micro_batches} in a step"),
        ]
        kinds = [(kind, size_text(getattr(self.bytes, kind))) for kind in kinds_in(self.bytes)]
        verdict, tone = f"Peak of a step: {size_text(self.peak)}.", ""
        if isinstance(self.memory, int):
            verdict += " The budget can be met." if self.fits else " No smaller budget can be met."
            tone = "good" if self.fits else "bad"
        note = (
            "Activations are what waits for backward as it begins. The peak is not the sum: "
            "gradients grow as activations are freed, and temporaries come on top."
        )
        held = in_memory(self.bytes, self.offloaded)
        return [
            Heading("halfstep plan", 1),
            Table(("", ""), set_up, left=(0, 1)),
            Heading("Memory"),
            Table(("", ""), kinds),
            Paragraph(verdict, tone),
            Plot(partial(memory_plot, self.timeline, held, self.peak, self.memory)),
            Paragraph(note, "note"),
            *offload_blocks(self.bytes, self.offloaded),
            *([Heading("Assumptions")] if self.assumptions else []),
            *map(Paragraph, self.assumptions),
        ]
