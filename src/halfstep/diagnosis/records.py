"""The records that `diagnose` returns, and their layout. They hold no tensor.

Pickles name these classes, so they must stay in this module.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from halfstep.precision.policy import Policy, overrides_as_code
from halfstep.report import charts
from halfstep.report.document import (
    Block,
    Code,
    Heading,
    Paragraph,
    Plot,
    Presentable,
    Table,
    module_label,
)
from halfstep.tensors import dtype_name

_LIMITS = {"fp16": (2.0**-24, 65504.0), "bf16": (2.0**-133, torch.finfo(torch.bfloat16).max)}
_TIGHT = 2.0
_MOST_MEDIANS = 150  # with more, their line would hide the ranges
_WIDEST_LINE = 88


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with the step, and where."""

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
    """The ranges of one module's tensors."""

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
        return [*_verdict(self), *_cure(self), *_ranges(self)]


def _verdict(diagnosis: Diagnosis) -> list[Block]:
    scale = f" at a loss scale of {diagnosis.loss_scale:g}" * (diagnosis.loss_scale != 1)
    blocks: list[Block] = [
        Heading("halfstep diagnosis", 1),
        Paragraph(
            f"Examined {diagnosis.examined!r}{scale}. Loss: {diagnosis.examined_loss:.5g}, against "
            f"{diagnosis.fp32_loss:.5g} in fp32."
        ),
    ]
    blocks += [Paragraph(finding.message, "bad") for finding in diagnosis.findings]
    if not diagnosis.findings:
        blocks.append(Paragraph("Healthy: no overflow, no harmful underflow, no drift.", "good"))
    return blocks


def _cure(diagnosis: Diagnosis) -> list[Block]:
    if diagnosis.policy == diagnosis.examined:
        tried = not diagnosis.verified and math.isfinite(diagnosis.fp32_loss)
        kinds = [finding.kind for finding in diagnosis.findings]
        if tried and kinds[0].endswith(("flow", "rounding")):
            words = "No policy cures it. Look for .half() or an autocast in the code itself."
            return [Paragraph(words)]
        return []
    words = f"This policy has been run, and gives a loss of {diagnosis.policy_loss:.5g}."
    if diagnosis.matrix_share is not None:
        words += f" It leaves {diagnosis.matrix_share:.1%} of the matrix work in 16 bits."
    use = "run = halfstep.prepare(model, optimizer, precision=policy)"
    return [Heading("Cure"), Paragraph(words), Code([*_as_code(diagnosis.policy), use])]


def _as_code(policy: Policy) -> list[str]:
    line = f"policy = halfstep.{policy!r}"
    if len(line) <= _WIDEST_LINE:
        return [line]
    lines = [f"{field}={dtype_name(getattr(policy, field))!r}," for field in ("compute", "weights")]
    for field, entries in overrides_as_code(policy).items():
        each = 1 if len(entries) < 12 else max(1, 88 // (2 + max(map(len, entries))))  # to a line
        rows = (", ".join(entries[start : start + each]) for start in range(0, len(entries), each))
        lines += [f"{field}={{", *(f"    {row}," for row in rows), "},"]
    lines += [] if policy.defer_logits else ["defer_logits=False,"]
    return ["policy = halfstep.Policy(", *(f"    {each}" for each in lines), ")"]


def _ranges(diagnosis: Diagnosis) -> list[Block]:
    modules = diagnosis.modules
    at_fault = {finding.module for finding in diagnosis.findings}
    marked = [index for index, each in enumerate(modules) if each.name in at_fault]
    blocks: list[Block] = [Heading("Ranges")]
    tight = [m.name for m in modules if 1 <= _headroom(m.activations) < _TIGHT]
    if tight:
        more = f" and {len(tight) - 4} more" if len(tight) > 4 else ""
        words = ", ".join(map(module_label, tight[:4])) + more
        blocks.append(Paragraph(f"Another batch may overflow where headroom is below 2x: {words}."))
    for field, scale in (("activations", 1.0), ("gradients", diagnosis.loss_scale)):
        if any(getattr(each, field) for each in modules):
            blocks.append(Plot(partial(_plot, modules, field, scale, marked)))
    columns = ["Module", "Dtype", "Low", "High", "Headroom", "Underflow", "Error"]
    for title, field in (("Outputs", "activations"), ("Gradients", "gradients")):
        present = [(m, r) for m in modules if (r := getattr(m, field)) is not None]
        rows = [[module_label(m.name), m.dtype, *_cells(r)] for m, r in present]
        if field == "gradients":
            columns.append("Weights' error")
            for row, (m, _) in zip(rows, present, strict=True):
                row.append(_percent(m.weight_gradients.error if m.weight_gradients else None))
        ranking = sorted(range(len(rows)), key=lambda i: _headroom(present[i][1]))
        faulty = [i for i, (m, _) in enumerate(present) if m.name in at_fault]
        if rows:
            blocks += [Heading(title), Table(tuple(columns), rows, (0,), faulty, ranking)]
    note = (
        "Low (first percentile) and High are magnitudes in fp32, without the loss scale. Headroom: "
        "by what factor High could grow before it overflows. Underflow: the share that becomes "
        "zero. Error: against fp32, relative."
    )
    return [*blocks, Paragraph(note, "note")]


def _headroom(found: Range | None) -> float:
    return math.inf if found is None or found.headroom is None else found.headroom


def _cells(found: Range) -> tuple[str, ...]:
    if math.isnan(found.high):  # already in fp32, so no figure would mean anything
        return "-", "nan", "-", "-", "-"
    room = _headroom(found)
    headroom = ">1e6x" if room > 1e6 else f"{room:.0f}x" if room >= 10 else f"{room:.2g}x"
    sizes = f"{found.low:.3g}", f"{found.high:.3g}"
    return *sizes, headroom, _percent(found.underflow), _percent(found.error)


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if share < 10 else ">1000%" if math.isfinite(share) else "not finite"


def _plot(modules: Sequence[ModuleRanges], field: str, scale: float, marked: list[int]) -> str:
    drawn = [
        (index, module, found)
        for index, module in enumerate(modules)
        if (found := getattr(module, field)) is not None and 0 < found.high < math.inf
    ]
    spans = [(math.log10(r.low * scale), math.log10(r.high * scale)) for _, _, r in drawn]
    low = max(-46, min([-9, *(span[0] - 1 for span in spans)]))
    high = max([7, *(span[1] + 1 for span in spans)])
    title = field.capitalize() + f" times the loss scale of {scale:g}" * (scale != 1)
    chart = charts.Chart(
        f"{title}, by module in forward order", (-0.7, len(modules) - 0.3), (low, high)
    )
    chart.grid((tick, f"1e{tick:.0f}") for tick in charts.ticks(low, high, 1))
    for (index, module, found), span in zip(drawn, spans, strict=True):
        colour, key = charts.SKY, "first percentile to largest"
        if _headroom(found) < 1 or found.underflow > 0.5:
            colour, key = charts.ORANGE, "out of range"
        if index in marked:
            colour, key = charts.RED, "at fault"
        hint = f"{module_label(module.name)}: {found.low * scale:.3g} to {found.high * scale:.3g}"
        chart.bar(index, span, colour, key, hint)
    medians = [(index, math.log10(found.median * scale)) for index, _, found in drawn]
    if len(modules) <= _MOST_MEDIANS:
        chart.line(medians, charts.BLUE, "median")
    for index in marked:
        chart.flag(index, module_label(modules[index].name))
    beyond = []
    for name, limits in _LIMITS.items():
        for word, limit in zip(("smallest", "largest"), limits, strict=True):
            if low < math.log10(limit) < high:
                chart.limit(math.log10(limit), f"{name} {word}: {limit:.5g}", charts.RED)
            else:
                beyond.append(f"{name} {word}: {limit:.2g}")
    chart.aside(f"Off the chart: {', '.join(beyond)}" if beyond else "")
    labels = [module_label(module.name) for module in modules]
    longest = min(28, max(map(len, labels)))
    every = math.ceil(len(labels) / (100 // (longest + 3)))
    chart.labels((i, labels[i][-longest:]) for i in range(every // 2, len(labels), every))
    return chart.svg()
