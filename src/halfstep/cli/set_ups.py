"""The set-ups that `halfstep plan` compares, and the table that shows them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from halfstep.report.document import Block, Code, Heading, Paragraph, Presentable, Table
from halfstep.report.offloads import Offloaded
from halfstep.report.records import Bytes, in_memory, size_text


class SetUp(NamedTuple):
    """One way to train. Without `options`, which go to `prepare`, it is stock PyTorch."""

    name: str
    options: Mapping[str, Any] | None = None
    autocast: torch.dtype | None = None
    checkpointed: bool = False

    @property
    def adds(self) -> bool:
        """Whether it is the set-up before it, and one more saving."""
        return self.name.lstrip().startswith("+")


def set_ups(device: torch.device) -> list[SetUp]:
    """Each needs less memory than the one before it of its kind, and takes more time or bits."""
    plain = {"precision": "bf16"}
    recomputed = {**plain, "memory": "min"}
    compact = {**plain, "state": "compact", "memory": "min"}
    return [
        SetUp("PyTorch fp32"),
        SetUp("PyTorch autocast bf16", autocast=torch.bfloat16),
        SetUp("  + checkpointing", autocast=torch.bfloat16, checkpointed=True),
        SetUp("halfstep bf16", plain),
        SetUp("  + recomputing", recomputed),
        SetUp("  + compact state", compact),
        SetUp(
            "  + offloading", compact | {"offload": "offload" if device.type == "cpu" else "cpu"}
        ),
    ]


@dataclass(frozen=True)
class Row:
    """The plan of one set-up. `fits` and `largest_batch` are None unless a memory was given."""

    name: str
    options: dict[str, Any] | None
    peak: int
    bytes: Bytes
    offloaded: Offloaded | None
    fits: bool | None
    largest_batch: int | None


@dataclass(frozen=True, repr=False)
class Comparison(Presentable):
    """All that `halfstep plan` prints. Sizes are in bytes.

    Attributes:
        budget: What `memory` leaves for tensors.
        most_batch: The search for the largest micro-batch ends there.
        options: Those of `prepare` that are recommended; `code` is the program with them.
    """

    model: str
    architecture: str
    parameters: int
    trained: int
    lora: int | None
    tokens: int
    batch: int
    micro_batches: int
    device: str
    memory: int | None
    budget: int | None
    most_batch: int
    set_ups: tuple[Row, ...]
    options: dict[str, Any] | None
    code: tuple[str, ...]
    assumptions: tuple[str, ...]

    def _blocks(self) -> list[Block]:
        trained = f"LoRA of rank {self.lora}, {_count(self.trained)}" if self.lora else "all"
        step = f"{self.batch:,} x {self.tokens:,} tokens"
        if self.micro_batches > 1:
            step = f"{self.micro_batches:,} micro-batches of {step}"
        job = [
            ("Model", f"{self.model}: {self.architecture}, {_count(self.parameters)}"),
            ("Trained", f"{trained}, with AdamW"),
            ("Step", step),
            ("Device", self.device),
        ]
        if self.memory is not None:
            job.append(
                ("Memory", f"{size_text(self.memory)}; {size_text(self.budget)} for tensors")
            )
        offloads = [row.offloaded for row in self.set_ups]
        return [
            Heading("halfstep plan", 1),
            Table(("", ""), job, left=(0, 1)),
            self._table(),
            *(Paragraph(self._traffic(each)) for each in offloads if each and each.read),
            *self._verdict(),
            Heading("Assumptions"),
            *(Paragraph(each, "note") for each in self.assumptions),
        ]

    def _table(self) -> Table:
        headings = ["Set-up", "Weights", "State", "Gradients", "Activations", "Peak"]
        rows = []
        for row in self.set_ups:
            kinds = in_memory(row.bytes, row.offloaded)
            sizes = kinds.weights, kinds.masters + kinds.moments, kinds.gradients, kinds.activations
            rows.append([row.name, *map(size_text, (*sizes, row.peak))])
            if row.largest_batch is not None:
                more = "+" * (row.largest_batch == self.most_batch)
                largest = f"{row.largest_batch:,}{more}" if row.largest_batch else "-"
                rows[-1] += ["yes" if row.fits else "no", largest]
        return Table(headings + ["Fits", "Max batch"] * (self.memory is not None), rows)

    def _traffic(self, away: Offloaded) -> str:
        place = "on the disk" if self.device == "cpu" else "in host memory"
        return (
            f"Offloading keeps up to {size_text(away.stored)} {place}. A step reads up to "
            f"{size_text(away.read)} there and writes {size_text(away.written)}, and less if there "
            "is memory to spare."
        )

    def _verdict(self) -> list[Block]:
        if self.memory is None:
            return [Paragraph("Add --memory SIZE to see what fits, and the call to paste.")]
        if self.options is not None:
            return [
                Paragraph(f"This trains within {size_text(self.memory)}:", "good"),
                Code(self.code),
            ]
        largest = max(row.largest_batch or 0 for row in self.set_ups if row.options)
        cures = [f"--batch {largest}"] if 0 < largest < self.batch else ["fewer --tokens"]
        cures += ["--lora 16"] * (not self.lora)
        words = (
            f"No set-up of halfstep fits in {size_text(self.memory)}. Try {', or '.join(cures)}."
        )
        return [Paragraph(words, "bad")]


def _count(parameters: int) -> str:
    scale, letter = next(
        each
        for each in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))
        if max(parameters, 1) >= each[0]
    )
    return f"{parameters / scale:.1f}{letter} parameters"
