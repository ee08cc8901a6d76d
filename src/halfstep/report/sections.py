"""Lay a `Report` out."""

import math
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING

from halfstep.report import charts
from halfstep.report.charts import Chart
from halfstep.report.document import Block, Heading, Paragraph, Plot, Table
from halfstep.report.wording import factor, module_label, size

if TYPE_CHECKING:
    from halfstep.report.records import Report

_KINDS = ("weights", "masters", "moments", "gradients", "activations")
_ARITHMETIC = {"native": "native", "wide": "wide (stored in 16 bits, multiplied in fp32)"}


def of_report(report: "Report") -> list[Block]:
    return [*_set_up(report), *_memory(report), *_regions(report), *_scale(report)]


def _set_up(report: "Report") -> list[Block]:
    memory = size(report.memory) if isinstance(report.memory, int) else str(report.memory)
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


def _memory(report: "Report") -> list[Block]:
    ours, stock = astuple(report.bytes), astuple(report.stock_bytes)
    pairs = [*zip(_KINDS, ours, stock, strict=True)]
    pairs.append(("sum", sum(filter(None, ours)), sum(filter(None, stock))))
    rows = [(k, size(a), size(b), f"{a / b:.2f}x" if b else "-") for k, a, b in pairs]
    blocks: list[Block] = [Heading("Memory"), Table(("", "This run", "Stock fp32", "Ratio"), rows)]
    if report.measured_peak is None:
        return [*blocks, Paragraph("Activations and the peak are known after a run.backward().")]
    peak = f"Peak of a step: {size(report.measured_peak)} measured"
    if report.planned_peak is not None:
        peak += f", {size(report.planned_peak)} planned"
    if isinstance(report.memory, int):
        peak += f", with a budget of {size(report.memory)}"
    note = (
        "Activations are what waits for backward as it begins; stock's are an estimate. The peak "
        "is not the sum: gradients grow as activations are freed, and temporaries come on top."
    )
    if report.peak_is_partial:
        note += (
            " Other saved-tensor hooks, such as a stock checkpoint's, hide some tensors, so the "
            "true figures are higher."
        )
    plot = Plot(partial(_memory_plot, report))
    return [*blocks, Paragraph(peak + "."), plot, Paragraph(note, "note")]


def _memory_plot(report: "Report") -> str:
    spans = {"forward": (0.0, 0.36), "backward": (0.36, 0.92), "update": (0.92, 1.0)}
    places, levels = [], []
    for phase, (start, end) in spans.items():
        part = [level for level in report.timeline if level.phase == phase]
        for index, level in enumerate(part):
            places += [start + (end - start) * (index + edge) / len(part) for edge in (0, 1)]
            levels += [level, level]
    peak = report.measured_peak or 1
    # A budget far above the peak would squash the curve.
    budget = report.memory if isinstance(report.memory, int) and report.memory < 2 * peak else 0
    top = 1.1 * max(peak, budget)
    chart = Chart("Memory through the step", (0, 1), (0, top))
    unit = 1024 ** int(math.log(max(top / 4, 1), 1024))
    chart.grid((tick * unit, size(tick * unit)) for tick in charts.ticks(0, top / unit))
    fixed = report.bytes
    layers = (
        ("weights", charts.BLUE, [fixed.weights] * len(levels)),
        ("masters", charts.SKY, [fixed.masters] * len(levels)),
        ("moments", charts.GREEN, [fixed.moments] * len(levels)),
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
        chart.limit(budget, f"budget {size(budget)}", charts.RED)
    else:
        chart.limit(peak, f"peak {size(peak)}", charts.GREY)
    return chart.svg()


def _regions(report: "Report") -> list[Block]:
    regions = report.regions
    if all(region.name is None for region in regions):
        words = "No region was recorded, so all that autograd saves is kept."
        if report.memory is None:
            words += " memory='min', or a budget, recomputes activations."
        return [Heading("Regions"), Paragraph(words)] if regions else []
    rows = [
        (
            "(outside regions)" if region.name is None else module_label(region.name),
            *map(size, (region.kept, region.recomputed, region.offloaded)),
            ", ".join(f"{why} {size(count)}" for why, count in region.reasons.items()),
        )
        for region in regions
    ]
    ranking = sorted(range(len(regions)), key=lambda index: -regions[index].kept)
    headings = ("Region", "Kept", "Recomputed", "Offloaded", "Why kept")
    return [Heading("Regions"), Table(headings, rows, left=(0, 4), ranking=ranking)]


def _scale(report: "Report") -> list[Block]:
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
        words += f". The scale is now {factor(report.loss_scale)}"
        words += f"; steps used {factor(lowest)} to {factor(highest)}."
    plot = Plot(partial(_scale_plot, report, math.log2(lowest), math.log2(highest)))
    return [Heading("Loss scale"), Paragraph(words), plot]


def _scale_plot(report: "Report", lowest: float, highest: float) -> str:
    low, high = lowest - 1.5, highest + 1
    chart = Chart("Loss scale by step", (0.5, report.steps + 0.5), (low, high))
    chart.grid((tick, factor(2.0**tick)) for tick in charts.ticks(low, high, 1))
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
