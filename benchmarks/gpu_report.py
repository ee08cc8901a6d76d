"""What gpu_check.py measures, the targets that it holds halfstep to, and its report."""

from dataclasses import dataclass, field
from typing import Any

UPDATE_TARGET, STEP_TARGET = 0.8, 1.0  # as shares of stock torch's times

# Set-ups as in step.py. A GPU without bf16 gets fp16, and a budget is a share of the free memory.
_STOCK, _CHECKPOINTED = "stock:autocast=bf16", "stock:autocast=bf16,checkpoint"
_COMPILED, _OURS = "stock:autocast=bf16,compile", "halfstep:precision=bf16"
SET_UPS = {
    "full": [
        *(_STOCK, _CHECKPOINTED, _COMPILED, f"{_OURS}-mixed", _OURS),
        *(f"{_OURS},state=compact", f"{_OURS},memory=min"),
    ],
    "overfull": [_STOCK, _CHECKPOINTED, f"{_OURS},memory=85%", f"{_OURS},memory=min"],
    "small": [_STOCK, _COMPILED, f"{_OURS}-mixed", _OURS],
}
_TITLES = {
    "full": "A batch that fills the memory under stock autocast",
    "overfull": "Three times that batch",
    "small": "A small model, where the host's time counts",
}
# Compiling may use up the time, so it comes last.
JOBS = sorted(
    (f"{size} {set_up}" for size, set_ups in SET_UPS.items() for set_up in set_ups),
    key=lambda job: job.endswith("compile"),
)
_HEADINGS = "Set-up", "Step, ms", "Step ratio", "Update, ms", "Update ratio", "Peak, MiB", "Loss"


@dataclass
class Findings:
    """All that a check has found so far."""

    machine: dict[str, Any]
    tests_passed: bool = False
    test_log: str = "The tests did not finish."
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)  # by job

    def row(self, job: str) -> dict[str, Any]:
        return self.rows.get(job, {"outcome": "not reached"})

    def unmeasured(self) -> list[str]:
        """halfstep's own jobs that have no result. Running out of memory is one."""
        ours = [job for job in JOBS if " halfstep" in job]
        return [job for job in ours if self.row(job).get("outcome") not in (None, "out of memory")]

    def is_sound(self) -> bool:
        return self.tests_passed and not self.unmeasured()

    def markdown(self, seconds: float) -> str:
        lines = ["# halfstep on a GPU", ""]
        if self.machine["simulated"]:
            lines = [
                "# halfstep on a SIMULATED GPU",
                "",
                "**No GPU was used.** The CPU ran every kernel, so these times say nothing about a "
                "GPU, and no target is judged.",
                "",
            ]
        unmeasured = ", ".join(f"`{job}`" for job in self.unmeasured())
        lines += [
            *(f"- {name}: {value}" for name, value in self.machine["facts"].items()),
            f"- Tests: {'passed' if self.tests_passed else '**did not pass**'}",
            f"- Benchmarks: {f'**no figures** for {unmeasured}' if unmeasured else 'measured'}",
            f"- The check took {seconds:.0f} s.",
            "",
            "Every set-up trains with AdamW and clips the gradients' norm. The update is all that "
            "follows backward; stock torch's is `clip_grad_norm_` and fused AdamW. The targets are "
            f"an update ratio of at most {UPDATE_TARGET} and, without recomputation, a step ratio "
            f"of at most {STEP_TARGET}. The peak is of allocated memory. Losses should agree.",
        ]
        for size in SET_UPS:
            lines += ["", f"## {_TITLES[size]}", "", *self._table(size)]
        lines += ["", "## Tests", "", *_verbatim(self.test_log)]
        for job in JOBS:
            if notes := self.row(job).get("notes"):
                lines += ["", f"## Messages from `{job}`", "", *_verbatim("\n".join(notes))]
        return "\n".join(lines) + "\n"

    def _table(self, size: str) -> list[str]:
        rows = {set_up: self.row(f"{size} {set_up}") for set_up in SET_UPS[size]}
        name = next(
            (each for each in (_STOCK, _CHECKPOINTED) if "step" in rows.get(each, ())), None
        )
        caption = next((row["workload"] for row in rows.values() if "workload" in row), "")
        table = [_HEADINGS, ("---", *["---:"] * 6)]
        for set_up, row in rows.items():
            cells = [row.get("outcome", ""), *[""] * 5]
            if "step" in row:
                judged = set_up.startswith("halfstep") and not self.machine["simulated"]
                whole = judged and name == _STOCK and "memory" not in set_up
                cells = [
                    *_timed(row, rows.get(name), "step", STEP_TARGET if whole else None),
                    *_timed(row, rows.get(name), "update", UPDATE_TARGET if judged else None),
                    f"{row['peak'] / 2**20:,.1f}",
                    f"{row['loss']:.3f}",
                ]
            table.append((f"`{set_up}`", *cells))
        caption += f" Ratios are to `{name}`." if name else ""
        return [caption.strip(), "", *(f"| {' | '.join(cells)} |" for cells in table)]


def _timed(
    row: dict[str, Any], base: dict[str, Any] | None, part: str, target: float | None
) -> tuple[str, str]:
    milliseconds = f"{row[part] * 1e3:.1f}"
    if base is None:
        return milliseconds, ""
    ratio = row[part] / base[part]
    verdict = "" if target is None else " (met)" if ratio <= target else " (**missed**)"
    return milliseconds, f"{ratio:.2f}{verdict}"


def _verbatim(text: str, most: int = 20_000) -> list[str]:
    if len(text) > most:
        text = f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
    return ["````text", text.strip(), "````"]
