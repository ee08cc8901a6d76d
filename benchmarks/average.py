"""Hold `run.average` against an average in fp64, and time what it adds to an update.

The error is the distance between the two averages, as a share of the distance that the fp64 one has
moved. "Plain" is `lerp_` in fp32 on the same masters.
"""

import argparse
from statistics import median
from time import perf_counter

import torch
from reporting import print_table
from torch import nn

import halfstep

DECAY = 0.9999
# The weights' first value, the learning rate, the size of the gradients' drift, and the steps.
CASES = [(0.02, 1e-5, 0, 1000), (1, 1e-4, 0, 1000), (1, 1e-5, 1, 1000)]
CASES += [(1, 1e-5, 0, 1000), (1, 1e-5, 0, 10_000), (1, 1e-6, 1, 10_000)]


def prepared(weights: list[torch.Tensor], rate: float, precision: str) -> tuple:
    model = nn.ParameterList(weights)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    return halfstep.prepare(model, optimizer, precision=precision), model


def errors(size: float, rate: float, drift: float, steps: int, seed: int) -> list[float]:
    torch.manual_seed(seed)
    start, mean = torch.full((4096,), size), drift * torch.randn(4096)
    run, model = prepared([start.clone()], rate, "bf16")
    average, plain, exact = run.average(DECAY), start.clone(), start.double()
    for _ in range(steps):
        run.backward((model[0] * (mean + torch.randn(4096))).sum())
        run.step()
        master = run.export()["0"]
        plain.lerp_(master, 1 - DECAY)
        exact.lerp_(master.double(), 1 - DECAY)
    return [float((each - exact).norm() / (exact - start).norm()) for each in (average[0], plain)]


def measure(seed: int = 0, most_steps: int = 10_000) -> list[tuple[list[str], list[float]]]:
    """Each case in words, with the errors of `run.average` and of the plain average."""
    rows = []
    for size, rate, drift, steps in CASES:
        steps = min(steps, most_steps)
        gradients = "Noise and a drift" if drift else "Noise"
        words = [f"{size:g}", f"{rate:.0e}".replace("e-0", "e-"), gradients, f"{steps:,}"]
        rows.append((words, errors(float(size), rate, drift, steps, seed)))
    return rows


def milliseconds(precision: str, averages: int) -> str:
    run, model = prepared([torch.randn(1024, 1024) for _ in range(24)], 1e-4, precision)
    for _ in range(averages):
        run.average(DECAY)
    times = []
    for _ in range(9):
        run.backward(sum(weight.sum() for weight in model))
        began = perf_counter()
        run.step()
        times.append(perf_counter() - began)
    return f"{1000 * median(times[2:]):.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true", help="time the update of 25M parameters")
    if parser.parse_args().time:
        rows = [(p, milliseconds(p, 0), milliseconds(p, 1)) for p in ("bf16-mixed", "bf16")]
        print_table(("Precision", "Update, ms", "With an average, ms"), rows)
    else:
        rows = [(*words, *(f"{each:.2%}" for each in found)) for words, found in measure()]
        print_table(("Weights", "Rate", "Gradients", "Steps", "`run.average`", "Plain"), rows)
