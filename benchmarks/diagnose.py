"""What `halfstep.diagnose` costs on healthy models, in plain steps.

    python benchmarks/diagnose.py gpt resnet lstm tiny --precision fp16

A plain step is stock PyTorch in fp32 with fused AdamW. The two take turns, and the time is the
median ratio. Memory is the most that torch's allocator holds beyond what it held before; for the
step, that leaves out the optimizer's state.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import timeit

import torch
import workloads
from reporting import print_table

import halfstep


def added_peak(work: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as recording:
        work()
    with tempfile.TemporaryDirectory() as folder:
        recording.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    now = peak = 0
    for event in sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"]):
        now += event["args"]["Bytes"]
        peak = max(peak, now)
    return peak


def measure(name: str, precision: str, rounds: int, small: bool = False) -> dict:
    model, forward, *_ = workloads.build(name, small)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    def diagnose() -> halfstep.Diagnosis:
        return halfstep.diagnose(model, forward, precision, optimizer=optimizer)

    step()
    verdict = ", ".join(finding.kind for finding in diagnose().findings) or "healthy"
    ratio = median(timeit(diagnose, number=1) / timeit(step, number=1) for _ in range(rounds))
    peaks = [added_peak(work) for work in (step, diagnose)]
    return {"verdict": verdict, "ratio": ratio, "peaks": peaks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="+", choices=workloads.WORKLOADS)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = []
    for name in options.workloads:
        found = measure(name, options.precision, options.rounds)
        peaks = (f"{peak / 2**20:.1f}" for peak in found["peaks"])
        rows.append([name, found["verdict"], f"{found['ratio']:.1f}", *peaks])
    print_table(("Model", "Result", "Plain steps", "Step MiB", "Diagnose MiB"), rows)


if __name__ == "__main__":
    main()
