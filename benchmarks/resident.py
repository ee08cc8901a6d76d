"""Resident memory under a budget, with the C library's default settings and varying batch shapes.

    python benchmarks/resident.py 100MiB 200MiB --steps 200

Each budget runs in a process of its own, twice: as it is, and with the heap never trimmed, which
shows what trimming gains and what it costs. The peak is the rise over the process after a small
model has been trained. It needs Linux, and exits with 1 if a peak is over 1.15 times the budget
and 32 MiB.
"""

import argparse
import gc
import os
import random
import sys
import time

import torch
from byte_model import ByteTransformer, next_byte_loss
from processes import in_new_process
from reporting import forget_peak, print_table, status_bytes

import halfstep
from halfstep.memory import heap

MIB = 2**20


def train(options: argparse.Namespace, budget: str, trimmed: bool) -> tuple[int, int, float]:
    """The budget and the peak in bytes, and the processor's seconds for a step."""

    def start(width: int, depth: int, memory: str) -> tuple[ByteTransformer, halfstep.Run]:
        model = ByteTransformer(width, depth, options.tokens)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, halfstep.prepare(model, optimizer, precision=options.precision, memory=memory)

    def step(batch: int, tokens: int) -> None:
        run.backward(next_byte_loss(model, torch.randint(256, (batch, tokens + 1))))
        run.step()

    torch.manual_seed(0)
    model, run = start(64, 2, "1GiB")  # libraries and kernels do not grow with the model
    for _ in range(3):
        step(2, options.tokens)
    del model, run
    gc.collect()
    heap.trim()
    if not trimmed:
        heap.trim = lambda: None
    idle, shapes, begun = status_bytes("VmRSS"), random.Random(0), time.process_time()
    forget_peak()
    model, run = start(options.width, options.depth, budget)
    for _ in range(options.steps):
        batch = shapes.randint(-(-options.batch // 2), options.batch)
        step(batch, shapes.randint(-(-options.tokens // 4), options.tokens))
    seconds = (time.process_time() - begun) / options.steps
    return run.report().memory, status_bytes("VmHWM") - idle, seconds


def measure(arguments: list[str], trimmed: bool) -> tuple[int, int, float]:
    """What `train` returns for a command line with one budget."""
    options = parse(arguments)
    return train(options, options.budgets[0], trimmed)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("budgets", nargs="+", metavar="BUDGET")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--batch", type=int, default=16, help="the largest")
    parser.add_argument("--tokens", type=int, default=192, help="the most")
    options = parser.parse_args(arguments)
    if sys.platform != "linux":
        parser.error("resident memory is read from Linux's /proc")
    if tuned := [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        parser.error(f"this measures the default settings, so unset {', '.join(tuned)}")
    return options


def main() -> int:
    options, rows, missed = parse(sys.argv[1:]), [], False
    for budget in options.budgets:
        results = [in_new_process(train, options, budget, trimmed) for trimmed in (True, False)]
        (limit, peak, seconds), (_, untrimmed, plain_seconds) = results
        allowed = 1.15 * limit + 32 * MIB
        missed |= peak > allowed
        sizes = (f"{size / MIB:.0f}" for size in (peak, allowed, untrimmed))
        rows.append((budget, *sizes, f"{seconds / plain_seconds:.2f}"))
    print_table(["Budget", "Peak, MiB", "Allowed", "Never trimmed", "CPU time ratio"], rows)
    return missed


if __name__ == "__main__":
    sys.exit(main())
