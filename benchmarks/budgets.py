"""Plot step time against peak memory, for budgets and for stock checkpointing, all in fp32.

    python benchmarks/budgets.py gpt 450MiB 525MiB 600MiB 750MiB --plot docs/budgets.svg

The figures are measured as in step.py. The plot needs matplotlib.
"""

import argparse
import importlib.util

import workloads
from reporting import machine, print_table
from step import peak_bytes, ratio, time_steps

Point = tuple[str, float, float]  # label, peak in MiB, time over stock's


def measure(workload: str, budgets: list[str], rounds: int) -> list[Point]:
    set_ups = {"stock": "stock", "stock, checkpoint on each block": "stock:checkpoint"}
    set_ups |= {each: f"halfstep:precision=fp32,memory={each}" for each in ("min", *budgets)}
    times = time_steps(workload, list(set_ups.values()), rounds)
    return [
        (label, (peak_bytes(workload, set_up) or 0) / 2**20, ratio(each.steps, times[0].steps))
        for (label, set_up), each in zip(set_ups.items(), times, strict=True)
    ]


def plot(points: list[Point], title: str, path: str) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for part, style, name, offset in (
        (points[:2], "sk", "stock PyTorch", (7, -11)),
        (points[2:], "o-C0", "halfstep, by memory=", (5, 6)),
    ):
        axes.plot([point[1] for point in part], [point[2] for point in part], style, label=name)
        for label, *place in part:
            axes.annotate(label, place, xytext=offset, textcoords="offset points", fontsize=9)
    axes.set(xlabel="Peak memory, MiB", ylabel="Step time over stock's")
    axes.set_title(title, fontsize=10)
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("budgets", nargs="+", metavar="BUDGET")
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds (default: 7)")
    parser.add_argument("--plot", metavar="FILE", help="an .svg or .png to write")
    options = parser.parse_args()
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")
    points = measure(options.workload, options.budgets, options.rounds)
    rows = [(label, f"{peak:.0f}", f"{time:.2f}") for label, peak, time in points]
    print_table([options.workload, "Peak, MiB", "Step ratio"], rows)
    if options.plot:
        plot(points, f"{options.workload} in fp32 on {machine()}", options.plot)


if __name__ == "__main__":
    main()
