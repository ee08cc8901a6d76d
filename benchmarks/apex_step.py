"""Time a training step under apex's opt levels, as a ratio to stock fp32, on the CPU.

    python benchmarks/apex_step.py gpt O1 O2

Every set-up uses torch's fused AdamW, and takes one step in each round of one process. O1 patches
torch for the whole process, so amp is started before each of its steps and stopped after it.
"""

import argparse
import warnings
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
import workloads
from reporting import print_table

from halfstep.compat.apex import amp


def stepper(workload: workloads.Workload, level: str | None) -> Callable[[], tuple[float, float]]:
    """A function that takes a step, and returns its seconds and its loss."""
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-4, fused=True)
    if level:
        amp.initialize(workload.model, optimizer, opt_level=level, verbosity=0)
    if level == "O1":
        amp._amp_state.handle._deactivate()

    def step() -> tuple[float, float]:
        if level:  # the options and the scaler are process-wide too; this scale skips no step
            amp.initialize([], opt_level=level, max_loss_scale=1024, verbosity=0)
        started = perf_counter()
        optimizer.zero_grad()
        loss = workload.forward()
        if level:
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            assert not optimizer._amp_stash.already_patched, "a skipped step would look fast"
        else:
            loss.backward()
        optimizer.step()
        seconds = perf_counter() - started
        if level == "O1":
            amp._amp_state.handle._deactivate()
        return seconds, loss.item()

    return step


def measure(
    workload: str, levels: list[str], rounds: int, untimed: int = 2, small: bool = False
) -> list[list[tuple[float, float]]]:
    """For each round, the seconds and the loss of stock fp32, and then of each level."""
    warnings.filterwarnings("ignore", "apex.amp is deprecated")
    steps = [stepper(workloads.build(workload, small), level) for level in (None, *levels)]
    return [[step() for step in steps] for _ in range(untimed + rounds)][untimed:]


def compare(workload: str, levels: list[str], rounds: int) -> None:
    timed = measure(workload, levels, rounds)
    rows = [
        (
            name,
            f"{median(row[index][0] for row in timed):.3f}",
            f"{median(row[index][0] / row[0][0] for row in timed):.2f}",
            f"{timed[-1][index][1]:.4f}",
        )
        for index, name in enumerate(("stock fp32", *levels))
    ]
    print_table(("Set-up", "Seconds", "Ratio", "Last loss"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("levels", nargs="*", default=["O1", "O2"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    compare(options.workload, options.levels, options.rounds)


if __name__ == "__main__":
    main()
