"""How the planner's time and the tape's own memory grow with depth, and with the number of steps.

    python benchmarks/planning.py

The blocks are narrow, so that bookkeeping is all there is to see. The tape's memory is what Python
has allocated once a forward pass is over; tensors' data is not among it.
"""

import cProfile
import gc
import pstats
import tracemalloc

import torch
from reporting import print_table
from torch import nn

import halfstep

_WIDTH, _ROWS = 16, 256


def start(depth: int):
    layers = [nn.TransformerEncoderLayer(_WIDTH, 2, 4 * _WIDTH, 0.0) for _ in range(depth)]
    model, batch = nn.Sequential(*layers), torch.randn(8, _ROWS // 8, _WIDTH)
    budget = 500_000 + depth * 160_000  # about half of the activations
    optimizer = torch.optim.AdamW(model.parameters())
    run = halfstep.prepare(model, optimizer, precision="fp32", memory=budget)

    def step() -> int:
        loss = model(batch)[..., 0].mean()
        traced = tracemalloc.get_traced_memory()[0]
        run.backward(loss)
        run.step()
        return traced

    return step


def planning_seconds(depth: int) -> float:
    step, profile = start(depth), cProfile.Profile()
    profile.runcall(lambda: [step(), step()])
    return sum(
        timing[3]
        for (file, _, name), timing in pstats.Stats(profile).stats.items()
        if file.endswith("planner.py") and name in ("rank_options", "plan")
    )


def python_bytes(depth: int, steps: int) -> list[int]:
    step = start(depth)
    tracemalloc.start()
    traced = []
    for index in range(steps):
        if index in (4, steps - 1):
            gc.collect()  # empties Python's free lists, which would look like growth
            traced.append(step())
        else:
            step()
    tracemalloc.stop()
    return traced


def measure(depths: list[int]) -> dict[int, tuple[float, int]]:
    """For each depth, the seconds of planning and Python's bytes after a forward pass."""
    start(2)()  # loads the kernels
    return {depth: (planning_seconds(depth), python_bytes(depth, 5)[0]) for depth in depths}


def main() -> None:
    start(2)()  # loads the kernels
    rows = []
    for depth, steps in ((12, 6), (120, 6), (2, 1000)):
        traced = python_bytes(depth, steps)
        kibibytes = (f"{size / 1024:.0f}" for size in traced)
        rows.append((str(depth), f"{planning_seconds(depth) * 1e3:.1f}", str(steps), *kibibytes))
    print_table(["Layers", "Planning, ms", "Steps", "KiB at step 5", "KiB at the last"], rows)


if __name__ == "__main__":
    main()
