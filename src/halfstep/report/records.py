"""The records that `Run.report` returns, and their layout. They hold no tensor.

Pickles name these classes, so they must stay in this module.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from halfstep.precision import Policy
from halfstep.report import charts
from halfstep.report.document import (
    Block,
    Heading,
    Paragraph,
    Plot,
    Presentable,
    Table,
    module_label,
)
from halfstep.report.offloads import Offloaded
from halfstep.tensors import size_name

_KINDS = ("weights", "masters", "moments", "averages", "gradients", "activations")
_ARITHMETIC = {"native": "native", "wide": "wide (stored in 16 bits, multiplied in fp32)"}


@dataclass(frozen=True)
class Bytes:
    """The memory of a run, by kind of tensor."""

    weights: int  # with buffers
    masters: int
    moments: int  # all the optimizer's state
    gradients: int
    activations: int | None  # as backward begins; None before the first
    averages: int = 0  # of `Run.average`; also for pickles that lack it


@dataclass(frozen=True)
class RegionBytes:
    """What becomes of the activations that one checkpointed region saves."""

    name: str | None  # None stands for all that is outside the regions
    kept: int
    recomputed: int
    offloaded: int
    reasons: dict[str, int]  # the kept bytes, by why they are kept


@dataclass(frozen=True)
class Level:
    """The bytes in use at one moment of a step."""

    phase: str
    activations: int  # with temporaries
    gradients: int


@dataclass(frozen=True)
class ScaleBin:
    """The loss scale over consecutive steps."""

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
    offloaded: Offloaded | None = None

    def _blocks(self) -> list[Block]:
        away = offload_blocks(self.bytes, self.offloaded)
        return [*_set_up(self), *_memory(self), *away, *_regions(self), *_scale(self)]


def _set_up(report: Report) -> list[Block]:
    memory = size_text(report.memory) if isinstance(report.memory, int) else str(report.memory)
    rows = [
        ("Precision", repr(report.policy)),
        ("State", report.state),
        ("Memory", memory),
        ("Device", report.device),
        ("Arithmetic", ", ".join(f"{k}: {_ARITHMETIC[v]}" for k, v in report.arithmetic.items())),
        *[("Operation", each) for each in report.operations],
        ("Update", ", ".join(f"{name}: {how}" for name, how in report.kernels) or "no optimizer"),
    ]
    return [Heading("halfstep report", 1), Table(("", ""), rows, left=(0, 1))]


def kinds_in(sizes: Bytes) -> list[str]:
    """The rows of a table. Few runs have averages."""
    return [kind for kind in _KINDS if kind != "averages" or sizes.averages]


def _memory(report: Report) -> list[Block]:
    kinds = kinds_in(report.bytes)
    ours, stock = ([getattr(b, kind) for kind in kinds] for b in (report.bytes, report.stock_bytes))
    pairs = [*zip(kinds, ours, stock, strict=True)]
    pairs.append(("sum", sum(filter(None, ours)), sum(filter(None, stock))))
    rows = [(k, size_text(a), size_text(b), f"{a / b:.2f}x" if b else "-") for k, a, b in pairs]
    blocks: list[Block] = [Heading("Memory"), Table(("", "This run", "Stock fp32", "Ratio"), rows)]
    if report.measured_peak is None:
        return [*blocks, Paragraph("Activations and the peak are known after a run.backward().")]
    peak = f"Peak of a step: {size_text(report.measured_peak)} measured"
    if report.planned_peak is not None:
        peak += f", {size_text(report.planned_peak)} planned"
    if isinstance(report.memory, int):
        peak += f", with a budget of {size_text(report.memory)}"
    note = (
        "Activations are what waits for backward as it begins; stock's are an estimate. The peak "
        "is not the sum: gradients grow as activations are freed, and temporaries come on top."
    )
    if report.peak_is_partial:
        note += (
            " Compiled graphs or other saved-tensor hooks, such as a stock checkpoint's, hide some "
            "tensors, so the true figures are higher."
        )
    held = in_memory(report.bytes, report.offloaded)
    plot = Plot(partial(memory_plot, report.timeline, held, report.measured_peak, report.memory))
    return [*blocks, Paragraph(peak + "."), plot, Paragraph(note, "note")]


def in_memory(sizes: Bytes, away: Offloaded | None) -> Bytes:
    """What is not offloaded. The window counts among the weights."""
    if away is None:
        return sizes
    whole = sizes.masters + sizes.moments + sizes.averages
    state = max(0, whole - away.state)
    masters, averages = (state * part // max(whole, 1) for part in (sizes.masters, sizes.averages))
    weights = sizes.weights - away.weights + away.window
    gradients = max(0, sizes.gradients - away.gradients)
    return Bytes(
        weights, masters, state - masters - averages, gradients, sizes.activations, averages
    )


def offload_blocks(sizes: Bytes, away: Offloaded | None) -> list[Block]:
    if away is None:
        return []
    held = in_memory(sizes, away)
    state = "masters, moments and averages" if sizes.averages else "masters and moments"
    rows = [
        ("weights", held.weights - away.window, away.weights),
        (state, held.masters + held.moments + held.averages, away.state),
        ("gradients", held.gradients, away.gradients),
        ("blocks in use", away.window, 0),
    ]
    words = (
        f"The target, {away.target}, holds {size_text(away.stored)}. A step reads at most "
        f"{size_text(away.read)}, and writes at most {size_text(away.written)}."
    )
    cells = [(kind, size_text(here), size_text(there)) for kind, here, there in rows]
    return [Heading("Offloading"), Table(("", "In memory", "Offloaded"), cells), Paragraph(words)]


def memory_plot(timeline: Sequence[Level], fixed: Bytes, peak: int, memory: object) -> str:
    spans = {"forward": (0.0, 0.36), "backward": (0.36, 0.92), "update": (0.92, 1.0)}
    places, levels = [], []
    for phase, (start, end) in spans.items():
        part = [level for level in timeline if level.phase == phase]
        for index, level in enumerate(part):
            places += [start + (end - start) * (index + edge) / len(part) for edge in (0, 1)]
            levels += [level, level]
    peak = peak or 1
    # A budget far above the peak would squash the curve.
    budget = memory if isinstance(memory, int) and memory < 2 * peak else 0
    top = 1.1 * max(peak, budget)
    chart = charts.Chart("Memory through the step", (0, 1), (0, top))
    unit = 1024 ** int(math.log(max(top / 4, 1), 1024))
    chart.grid((tick * unit, size_text(tick * unit)) for tick in charts.ticks(0, top / unit))
    layers = (
        ("weights", charts.BLUE, [fixed.weights] * len(levels)),
        ("masters", charts.SKY, [fixed.masters] * len(levels)),
        ("moments", charts.GREEN, [fixed.moments] * len(levels)),
        ("averages", charts.GREY, [fixed.averages] * len(levels)),
        ("gradients", charts.PINK, [level.gradients for level in levels]),
        ("activations and temporaries", charts.ORANGE, [level.activations for level in levels]),
    )
    floor = [(place, 0.0) for place in places]
    for key, colour, sizes in layers:
        roof = [(place, height + more) for (place, height), more in zip(floor, sizes, strict=True)]
        if any(sizes):
            chart.area(floor, roof, colour, key)
        floor = roof
    for start, _ in list(spans.values())[1:]:
        chart.line([(start, 0), (start, top)], charts.GREY)
    chart.labels(((start + end) / 2, phase) for phase, (start, end) in spans.items())
    if budget:
        chart.limit(budget, f"budget {size_text(budget)}", charts.RED)
    else:
        chart.limit(peak, f"peak {size_text(peak)}", charts.GREY)
    return chart.svg()


def _regions(report: Report) -> list[Block]:
    regions = report.regions
    if all(region.name is None for region in regions):
        words = "No region was recorded, so all that autograd saves is kept."
        if report.memory is None:
            words += " memory='min', or a budget, recomputes activations."
        return [Heading("Regions"), Paragraph(words)] if regions else []
    rows = [
        (
            "(outside regions)" if region.name is None else module_label(region.name),
            *map(size_text, (region.kept, region.recomputed, region.offloaded)),
            ", ".join(f"{why} {size_text(count)}" for why, count in region.reasons.items()),
        )
        for region in regions
    ]
    ranking = sorted(range(len(regions)), key=lambda index: -regions[index].kept)
    headings = ("Region", "Kept", "Recomputed", "Offloaded", "Why kept")
    return [Heading("Regions"), Table(headings, rows, left=(0, 4), ranking=ranking)]


def _scale(report: Report) -> list[Block]:
    history = report.scale_history
    if not history:
        return [Heading("Loss scale"), Paragraph("No step has been taken yet.")]
    lowest, highest = min(b.lowest for b in history), max(b.highest for b in history)
    words = f"{report.skipped_steps:,} of {report.steps:,} steps were skipped"
    if skips := [each for each in history if each.skipped]:
        latest = [f"{b.first}" if b.first == b.last else f"{b.first}-{b.last}" for b in skips[-8:]]
        words += f" ({'most recently ' if len(skips) > 8 else ''}at {', '.join(latest)})"
    if lowest == highest == report.loss_scale == 1:
        words += ". The loss scale has been 1 throughout."
    else:
        words += f". The scale is now {_factor(report.loss_scale)}"
        words += f"; steps used {_factor(lowest)} to {_factor(highest)}."
    plot = Plot(partial(_scale_plot, report, math.log2(lowest), math.log2(highest)))
    return [Heading("Loss scale"), Paragraph(words), plot]


def _scale_plot(report: Report, lowest: float, highest: float) -> str:
    low, high = lowest - 1.5, highest + 1
    chart = charts.Chart("Loss scale by step", (0.5, report.steps + 0.5), (low, high))
    chart.grid((tick, _factor(2.0**tick)) for tick in charts.ticks(low, high, 1))
    chart.labels((tick, f"{tick:,.0f}") for tick in charts.ticks(1, report.steps, 1))
    points = []
    for each in report.scale_history:
        points += [
            (each.first - 0.5, math.log2(each.highest)),
            (each.last + 0.5, math.log2(each.lowest)),
        ]
    chart.line(points, charts.BLUE, "loss scale")
    for each in report.scale_history:
        if each.skipped:
            hint = f"{each.skipped} skipped in steps {each.first} to {each.last}"
            span = (low, low + (high - low) / 14)
            chart.bar((each.first + each.last) / 2, span, charts.RED, "skipped steps", hint)
    return chart.svg()


def size_text(count: float | None) -> str:
    return "-" if count is None else size_name(count) if count else "0"


def _factor(scale: float) -> str:
    """A loss scale, which is usually a power of two."""
    power = math.log2(scale)
    return f"2^{power:.0f}" if power.is_integer() and not 0 <= power <= 16 else f"{scale:g}"
