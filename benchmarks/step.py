"""Measure a training step on the CPU, in several set-ups. Ratios are to the first.

    python benchmarks/step.py gpt stock stock:autocast=bf16 halfstep:precision=bf16

Set-ups:
    stock[:OPTION,...]         PyTorch in fp32 with fused AdamW. Options: autocast=bf16|fp16,
                               checkpoint, compile, chunked (the loss), adam8, nf4 (QLoRA)
    halfstep[:KEY=VALUE,...]   any keyword arguments of halfstep.prepare, and compile

Times come from rounds, in which the set-ups take turns, with glibc set to keep freed memory. The
update is all that follows backward. Memory (Linux only) comes from a new process for each set-up:
how far the model and two steps raise the resident memory at its peak.
"""

import argparse
import ctypes
import functools
import gc
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from statistics import median
from time import perf_counter, sleep

import setups
import workloads
from processes import in_new_process, new_process
from reporting import forget_peak, print_table, status_bytes

import halfstep

_STEPS_TO_PEAK = 2  # the second has the optimizer's state, and a budget's plan
_UNTIMED_ROUNDS = 3  # the first steps grow the heap, and halfstep measures them for its report
_TURN_SECONDS = 0.25  # a turn has at least this long, so that a short step finds its caches warm
_SPIN_SECONDS = 0.05  # for the threads of the last turn to fall asleep
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


@dataclass
class Times:
    """Seconds for each round, and the loss of its first step."""

    steps: list[float] = field(default_factory=list)
    updates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def time_steps(
    workload: str, set_ups: Sequence[str], rounds: int = 9, small: bool = False
) -> list[Times]:
    """Call it under `if __name__ == "__main__"`."""
    results = [Times() for _ in set_ups]
    with ExitStack() as stack:

        def start() -> ProcessPoolExecutor:
            return stack.enter_context(new_process(_keep_freed_memory))

        shared = start()
        processes = [start() if _trims_the_heap(each) else shared for each in set_ups]

        def round_of(seconds: float) -> Iterator[Times]:
            for process, set_up in zip(processes, set_ups, strict=True):
                sleep(_SPIN_SECONDS)
                yield process.submit(_take_turn, workload, set_up, small, seconds).result()

        for _ in range(_UNTIMED_ROUNDS):
            list(round_of(0))
        for _ in range(rounds):
            for times, turn in zip(results, round_of(_TURN_SECONDS), strict=True):
                times.steps.append(median(turn.steps))
                times.updates.append(median(turn.updates))
                times.losses.append(turn.losses[0])
    return results


def _trims_the_heap(set_up: str) -> bool:
    """As a budget in bytes does, at the cost of any other set-up in its process."""
    return setups.parse(set_up).keywords.get("memory") not in (None, "min")


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None


def _keep_freed_memory() -> None:
    """Or the set-up that allocates most pays for page faults, whose price varies widely."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)


@functools.cache
def _trainer(workload: str, set_up: str, small: bool) -> setups.Trainer:
    """It stays in its process from one turn to the next."""
    return setups.parse(set_up)(workloads.build(workload, small))


def _take_turn(workload: str, set_up: str, small: bool, seconds: float) -> Times:
    trainer, turn = _trainer(workload, set_up, small), Times()
    while sum(turn.steps) <= seconds:
        started = perf_counter()
        loss = trainer.forward_and_backward()
        update_started = perf_counter()
        trainer.update()
        finished = perf_counter()
        turn.steps.append(finished - started)
        turn.updates.append(finished - update_started)
        turn.losses.append(loss.item())
    return turn


def timings(workload: str, set_ups: Sequence[str], **sizes: int) -> dict[str, dict]:
    return dict(zip(set_ups, map(asdict, time_steps(workload, set_ups, **sizes)), strict=True))


def ratio(seconds: Sequence[float], baseline: Sequence[float]) -> float:
    """Taken round by round, so that a change in the machine's load cancels."""
    return median(ours / theirs for ours, theirs in zip(seconds, baseline, strict=True))


def peak_bytes(workload: str, set_up: str) -> int | None:
    """None on systems other than Linux. Call it under `if __name__ == "__main__"`."""
    if sys.platform != "linux":
        return None
    return in_new_process(peaks, workload, set_up)["resident"]


def peaks(workload: str, set_up: str, plan: bool = False, small: bool = False) -> dict[str, int]:
    """Bytes, in a process that has done nothing else. With `plan`, also halfstep's own counts."""
    # Left alone, glibc keeps a varying amount of freed memory, which would count as used.
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, 2**16)

    def settle() -> int:
        gc.collect()
        if glibc:
            glibc.malloc_trim(0)
        return status_bytes("VmRSS")

    start = setups.parse(set_up)
    # Load the libraries and the kernels first: their size does not grow with the model.
    if "compile" in set_up:  # nor does the compiler's, which needs the real shapes
        _train(start(workloads.build(workload, small)), 1)
    else:
        _train(start(workloads.build(workload, small=True)), _STEPS_TO_PEAK)
    idle = settle()
    trainer = start(work := workloads.build(workload, small))
    settle()
    forget_peak()
    _train(trainer, _STEPS_TO_PEAK)
    found = {"resident": status_bytes("VmHWM") - idle}
    if plan:
        found["report"] = trainer.run.report().measured_peak
        planned = halfstep.plan(work.model, work.forward, trainer.optimizer, **trainer.options)
        found["plan"] = planned.peak
    return found


def _train(trainer: setups.Trainer, steps: int) -> None:
    for _ in range(steps):
        trainer.forward_and_backward()
        trainer.update()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("set_ups", nargs="+", metavar="SETUP")
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds (default: 9)")
    parser.add_argument("--only", choices=["time", "memory"], help="leave the other out")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for each in options.set_ups:
        try:
            setups.parse(each)(workloads.build(options.workload, small=True))
        except (TypeError, ValueError) as error:
            parser.error(f"{each!r}: {error}")

    columns = {options.workload: [f"`{each}`" for each in options.set_ups]}
    if options.only != "memory":
        results = time_steps(options.workload, options.set_ups, options.rounds)
        base = results[0]
        columns["Step, ms"] = [f"{median(each.steps) * 1e3:.1f}" for each in results]
        columns["Step ratio"] = [f"{ratio(each.steps, base.steps):.2f}" for each in results]
        columns["Update ratio"] = [f"{ratio(each.updates, base.updates):.2f}" for each in results]
        columns["First timed loss"] = [f"{each.losses[0]:.3f}" for each in results]
    if options.only != "time":
        sizes = [peak_bytes(options.workload, each) for each in options.set_ups]
        columns["Peak, MiB"] = [f"{peak / 2**20:.0f}" if peak else "n/a" for peak in sizes]
        columns["Peak ratio"] = [f"{peak / sizes[0]:.2f}" if peak else "n/a" for peak in sizes]
    print_table(list(columns), zip(*columns.values(), strict=True))


if __name__ == "__main__":
    main()
