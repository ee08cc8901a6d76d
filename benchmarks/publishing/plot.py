"""The plot of step time against peak memory, from the runs of the gpt workload."""

from pathlib import Path
from statistics import median

from publishing.sections import AUTOCAST, BUDGETS, SET_UPS
from publishing.tables import Figures


def draw(figures: Figures, path: Path) -> None:
    """Each point is a median, and its bar the range of the runs. It needs matplotlib."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "halfstep"})  # the same file each time
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    stock = [each for each in SET_UPS["gpt"] if each.startswith(AUTOCAST)]
    narrow = [each for each in SET_UPS["gpt"] if each.startswith("halfstep")]
    for name, set_ups, style, side in (
        ("stock PyTorch", stock, "sk", -1),
        ("halfstep with a budget", BUDGETS, "oC0", 1),
        ("halfstep", narrow, "DC1", 1),
    ):
        peaks = [median(figures.peaks("gpt", each)) for each in set_ups]
        runs = [figures.times("gpt", each) for each in set_ups]
        times = [median(each) for each in runs]
        bars = [[abs(end(each) - median(each)) for each in runs] for end in (min, max)]
        axes.errorbar(peaks, times, bars, fmt=style, label=name, elinewidth=0.7, capsize=2)
        for each, *place in zip(set_ups, peaks, times, strict=True):
            options = each.partition(":")[2].split(",")
            label = ", ".join(word for word in options if not word.endswith("=bf16"))
            # Stock's labels go to the left, since its points lie beside halfstep's.
            where = {"xytext": (7 * side, 3), "ha": "left" if side > 0 else "right"}
            axes.annotate(label, place, textcoords="offset points", fontsize=8, **where)
    axes.set(xlabel="Peak memory, MiB", ylabel="Step time over stock autocast's")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})
