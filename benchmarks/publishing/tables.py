"""The manual's tables, made from the runs of sections. A figure without runs is left empty."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from publishing.markup import caption, middle, provenance, rows_of, spread, table
from publishing.results import Measured, Run
from publishing.sections import (
    ALL_ON,
    AUTOCAST,
    BF16,
    BUDGETS,
    CHUNKED,
    COMPACT,
    COMPILED,
    JOBS,
    MIN,
    OVERHEAD,
    QLORA,
    SET_UPS,
    WIDE_SET_UPS,
)

MIB = 2**20
_TIME, _PEAK = "Step time, ratio", "Peak memory, MiB"
_HEADLINE = {
    "gpt": ("Transformer, 22M", [f"{AUTOCAST},compile", f"{COMPILED},adam8", BF16, ALL_ON]),
    "llama": ("SmolLM2-135M", [f"{AUTOCAST},compile", CHUNKED, f"{CHUNKED},adam8", BF16, ALL_ON]),
    "lora": ("SmolLM2-135M, LoRA", [QLORA, ALL_ON]),
    "finetune": ("distilgpt2", [COMPACT]),
}
_WORDS = {
    f"{AUTOCAST},compile": "PyTorch, compiled",
    f"{COMPILED},adam8": "PyTorch, compiled, with checkpoints and 8-bit AdamW",
    CHUNKED: "PyTorch, compiled, with checkpoints and a chunked loss",
    f"{CHUNKED},adam8": "The same, with 8-bit AdamW",
    QLORA: "QLoRA, compiled, with checkpoints, a chunked loss and 8-bit AdamW",
    BF16: 'halfstep, `precision="bf16"`',
    COMPACT: 'halfstep, `state="compact"`',
    ALL_ON: 'halfstep, `state="compact", memory="min"`',
}


class Figures:
    """The runs that one table reads. It notes their sections, so that the caption omits none."""

    def __init__(self, measured: dict[str, Measured | None]) -> None:
        self._measured = measured
        self.used: dict[str, Measured | None] = {}

    def runs(self, section: str) -> list[Run]:
        found = self.used[section] = self._measured[section]
        return found.runs if found else []

    def results(self, section: str, call: str = "all") -> list[Any]:
        return [run[call] for run in self.runs(section)]

    def times(self, section: str, set_up: str) -> list[float]:
        """For each run, the median of the rounds' ratios to its first set-up."""
        rounds = (
            zip(run[set_up]["steps"], next(iter(run.values()))["steps"], strict=True)
            for run in self.results(section)
        )
        return [median(ours / stock for ours, stock in pairs) for pairs in rounds]

    def peaks(self, workload: str, set_up: str, kind: str = "resident") -> list[float]:
        return [each[kind] / MIB for each in self.results(f"{workload}-peaks", set_up)]

    def peak_ratios(self, workload: str, set_up: str) -> list[float]:
        pairs = zip(self.peaks(workload, set_up), self.peaks(workload, AUTOCAST), strict=True)
        return [ours / stock for ours, stock in pairs]


def _across(results: list[dict[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Each key, with its value in every run that has it."""
    for key in dict.fromkeys(key for result in results for key in result):
        yield key, [result[key] for result in results if key in result]


def _time(figures: Figures, section: str, set_up: str) -> str:
    runs = figures.results(section)
    if not runs or set_up != next(iter(runs[0])):
        return spread(figures.times(section, set_up))
    return f"1 = {median(median(run[set_up]['steps']) for run in runs):.3g} s"


def headline(figures: Figures) -> str:
    rows = [
        (
            "" if index else model,
            _WORDS[each],
            _time(figures, workload, each),
            middle(figures.peak_ratios(workload, each)),
        )
        for workload, (model, set_ups) in _HEADLINE.items()
        for index, each in enumerate(set_ups)
    ]
    return table(("Model", "Set-up", "Step time", "Peak memory"), rows, labels=2)


def _rows(set_ups: dict[str, list[str]], cells: Callable[[str, str], list[str]]) -> list[list[str]]:
    return [
        ["" if index else workload, f"`{each}`", *cells(workload, each)]
        for workload, listed in set_ups.items()
        for index, each in enumerate(listed)
    ]


def _time_and_peak(figures: Figures, workload: str, set_up: str) -> list[str]:
    return [_time(figures, workload, set_up), spread(figures.peaks(workload, set_up), ",.0f")]


def steps(figures: Figures) -> str:
    def cells(*case: str) -> list[str]:
        return [*_time_and_peak(figures, *case), middle(figures.peak_ratios(*case))]

    headings = "Workload", "Set-up", _TIME, _PEAK, "Peak memory, ratio"
    return table(headings, _rows(SET_UPS, cells), labels=2)


def wide_steps(figures: Figures) -> str:
    rows = _rows(WIDE_SET_UPS, lambda workload, each: [_time(figures, f"{workload}-wide", each)])
    return table(("Workload", "Set-up", _TIME), rows, labels=2)


def budgets(figures: Figures) -> str:
    rows = [
        (f"`{each}`", *_time_and_peak(figures, "gpt", each))
        for each in (AUTOCAST, f"{AUTOCAST},checkpoint", MIN, *BUDGETS, BF16)
    ]
    return table(("Set-up", _TIME, _PEAK), rows)


def overhead(figures: Figures) -> str:
    rows = [(f"`{each}`", _time(figures, "overhead", each)) for each in OVERHEAD]
    return table(("Set-up", _TIME), rows)


def host_time(figures: Figures) -> str:
    rows = [
        (name, spread(r["ratio"] for r in runs), middle((r["launches"] for r in runs), ",.0f"))
        for name, runs in _across(figures.results("host-time"))
    ]
    return table(("Set-up", "Host time, ratio", "Launches"), rows)


def _optimizers(figures: Figures, section: str) -> list[tuple[str, list[Any]]]:
    return list(_across([run["optimizers"] for run in figures.results(section)]))


def update(figures: Figures) -> str:
    rows = [
        (
            name,
            middle((1000 * each["seconds"] for each in runs), ",.0f"),
            spread(each["ratio"] for each in runs),
            middle((each["share"] for each in runs if each["share"]), ".0%"),
        )
        for name, runs in _optimizers(figures, "update")
        + _optimizers(figures, "update-libraries")[1:]
    ]
    return table(("Optimizer", "Time, ms", "Ratio to torch", "Share of memory bandwidth"), rows)


def update_muon(figures: Figures) -> str:
    rows = [
        (name, spread((each["ratio"] for each in runs), ".3f"))
        for name, runs in _optimizers(figures, "update-muon")
    ]
    return table(("Update", "Time, ratio"), rows)


def resident(figures: Figures) -> str:
    rows = [
        (name, spread((peak / MIB for _, peak, _ in runs), ".0f"), f"{runs[0][0] / MIB:.0f}")
        for name, runs in _across(figures.runs("resident"))
    ]
    return table(("Heap", _PEAK, "Budget, MiB"), rows)


def planning(figures: Figures) -> str:
    rows = [
        (
            depth,
            spread((1000 * seconds for seconds, _ in runs), ".1f"),
            middle((size / MIB for _, size in runs), ".1f"),
        )
        for depth, runs in _across(figures.results("planning"))
    ]
    return table(("Layers", "Planning time, ms", "Python memory after a forward pass, MiB"), rows)


def losses(*sections: str) -> Callable[[Figures], str]:
    """A run is a seed, and a difference is from stock fp32 with the same seed."""

    def make(figures: Figures) -> str:
        rows = []
        for task, seeds in (pair for name in sections for pair in _across(figures.results(name))):
            stock = [seed["stock fp32"] for seed in seeds]
            own = spread((each / median(stock) - 1 for each in stock), "+.2%")
            own = own.partition(" ")[2].strip("()")
            rows.append((task, "stock fp32", middle(stock, ".4f"), own and f"Its seeds: {own}"))
            rows += [
                (
                    "",
                    name,
                    middle(found, ".4f"),
                    spread((a / b - 1 for a, b in zip(found, stock, strict=True)), "+.2%"),
                )
                for name, found in _across(seeds)
                if name != "stock fp32"
            ]
        return table(("Task", "Set-up", "Held-out loss", "Difference"), rows, labels=2)

    return make


def averages(figures: Figures) -> str:
    rows = []
    for runs in zip(*figures.results("averages"), strict=True):
        errors = zip(*(found for _, found in runs), strict=True)
        rows.append((*runs[0][0], *(spread(each, ".2%") for each in errors)))
    headings = "Weights start at", "Learning rate", "Gradients", "Steps", "`run.average`", "Plain"
    return table(headings, rows, labels=3)


def diagnose(figures: Figures) -> str:
    rows = [
        (
            name,
            spread((each["ratio"] for each in runs), ".1f"),
            *(middle((each["peaks"][index] / MIB for each in runs), ".0f") for index in (0, 1)),
        )
        for name, runs in _across(figures.runs("diagnose"))
    ]
    headings = "Time, in stock steps", "Memory of a stock step, MiB", "Memory of `diagnose`, MiB"
    return table(("Workload", *headings), rows)


def plans(figures: Figures) -> str:
    kinds = "resident", "plan", "report"
    rows = [
        (workload, f"`{each}`", *(middle(figures.peaks(workload, each, k), ",.0f") for k in kinds))
        for workload in SET_UPS
        for each, runs in _across(figures.runs(f"{workload}-peaks"))
        if "plan" in runs[0]
    ]
    return table(("Workload", "Set-up", "Resident, MiB", "Plan, MiB", "Report, MiB"), rows, 2)


def large_plans(figures: Figures) -> str:
    rows = [
        (name, runs[0][1], *(spread((float(run[i]) for run in runs), ".0f") for i in (2, 3)))
        for name, runs in _across(figures.runs("large-plans"))
    ]
    return table(("Model", "Layers", "CPU seconds", "Whole process, MiB"), rows)


def apex(figures: Figures) -> str:
    runs = figures.results("apex")
    rows = [
        (level, spread(median(turn[index][0] / turn[0][0] for turn in run) for run in runs))
        for index, level in enumerate(("O1", "O2"), 1)
    ]
    return table(("Opt level", _TIME), rows)


def apex_peaks(figures: Figures) -> str:
    rows = []
    for call, peaks in _across(figures.runs("apex-peaks")):
        *flags, set_up = call.split()
        command = " ".join(["halfstep run", *flags, "benchmarks/apex_memory.py", set_up])
        rows.append((f"`{command}`", spread(peaks, ".1f")))
    return table(("Command", _PEAK), rows)


def jobs(measured: dict[str, Measured | None], before: str) -> str:
    """A job can take an hour, so its row says where it comes from, and stays until it is redone."""

    def seconds(job: dict[str, Any]) -> float:
        return median(job["seconds"][1:-1])  # the first step of each run is measured for its plan

    rows = {row[0]: row for row in rows_of(before)}
    for section, (name, *_) in JOBS.items():
        if found := measured[section]:
            runs = [run["all"] for run in found.runs]
            held, away = (
                f"{max(max(run[side]['peaks'].values()) for run in runs) / MIB:,.0f}"
                for side in ("held", "away")
            )
            ratio = spread(seconds(run["away"]) / seconds(run["held"]) for run in runs)
            ratio = (
                ratio if len(runs) >= 3 else ""
            )  # the two jobs do not take turns, so it is noisy
            note = f"<sub>{provenance(len(runs), found.origin)}</sub>"
            rows[name] = [name, held, f"{runs[0]['budget'] / MIB:,.0f}", away, ratio, note]
    headings = "Peak in memory, MiB", "Budget, MiB", "Peak offloaded, MiB", _TIME, "From"
    return table(("Job", *headings), rows.values())


TABLES: dict[str, Callable[[Figures], str]] = {
    "headline": headline,
    "steps": steps,
    "steps-wide": wide_steps,
    "budgets": budgets,
    "overhead": overhead,
    "host-time": host_time,
    "update": update,
    "update-muon": update_muon,
    "resident": resident,
    "planning": planning,
    "convergence": losses("convergence"),
    "convergence-distilgpt2": losses("convergence-distilgpt2"),
    "convergence-layers": losses("convergence-layers"),
    "convergence-muon": losses("convergence-muon"),
    "averages": averages,
    "diagnose": diagnose,
    "plans": plans,
    "large-plans": large_plans,
    "apex": apex,
    "apex-peaks": apex_peaks,
}


def fill(measured: dict[str, Measured | None], name: str, before: str) -> str | None:
    """The text of a marked block, or None if nothing in it has been measured."""
    if name == "jobs":
        return jobs(measured, before) if any(measured[each] for each in JOBS) else None
    if name not in TABLES:
        raise ValueError(f"there is no table {name!r}: use jobs, {', '.join(TABLES)}")
    text = TABLES[name](figures := Figures(measured))
    return f"{text}\n\n{caption(figures.used)}" if any(figures.used.values()) else None
