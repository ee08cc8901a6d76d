"""Time the update alone, clipping included, on parameters shaped like distilgpt2's.

The optimizers take turns in one process, and a ratio is the median over the rounds. For halfstep's
rows, the bytes that the two passes must move are set against the bandwidth of a plain loop. On
the CPU, a second table counts the vector instructions in the Numba kernels.

With --muon it times Muon on the four matrices of one block.
"""

import argparse
import importlib
import importlib.metadata
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from reporting import print_table
from torch import nn

import halfstep

Update = Callable[[], object]
Kind = Callable[..., torch.optim.Optimizer]


class Contender(NamedTuple):
    """One optimizer to time, and the dtype of the weights that it is given."""

    name: str
    dtype: torch.dtype
    build: Callable[[nn.ParameterList], Update]
    traffic: float | None = None  # bytes read and written for each parameter


def ours(state: str, weights: nn.ParameterList, kind: Kind = torch.optim.AdamW) -> Update:
    optimizer = kind(weights, lr=1e-4)
    return halfstep.prepare(weights, optimizer, precision="bf16", state=state, clip_norm=1.0).step


def theirs(kind: Kind, weights: nn.ParameterList) -> Update:
    optimizer = kind(list(weights), lr=1e-4)

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def contenders(libraries: bool = True) -> list[Contender]:
    fused = partial(theirs, partial(torch.optim.AdamW, fused=True))
    found = [
        Contender("torch fused AdamW, fp32", torch.float32, fused),
        # The gradient is read twice, and all else is read and written.
        Contender("halfstep exact", torch.bfloat16, partial(ours, "exact"), 4 + 2 * 12),
        Contender("halfstep compact", torch.bfloat16, partial(ours, "compact"), 4 + 2 * 5.125),
    ]
    if not libraries:
        return found
    for module, name, package, options in (
        ("optimi", "AdamW", "torch-optimi", {"kahan_sum": True}),
        ("bitsandbytes.optim", "AdamW8bit", "bitsandbytes", {}),
        ("torchao.optim", "AdamW8bit", "torchao", {"bf16_stochastic_round": True}),
    ):
        try:
            kind = partial(getattr(importlib.import_module(module), name), **options)
        except ImportError:
            print(f"Skipping {module}. To add it: pip install {package}", file=sys.stderr)
        else:
            label = f"{package} {importlib.metadata.version(package)} {name}"
            found.append(Contender(label, torch.bfloat16, partial(theirs, kind)))
    return found


def muon_in_fp32(weights: nn.ParameterList) -> Update:
    """Torch's default Muon without its cast to bf16, as one would write it for a CPU."""
    means = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        for weight, mean in zip(weights, means, strict=True):
            rows, columns = weight.shape
            x = weight.grad.lerp(mean.lerp_(weight.grad, 0.05), 0.95)
            x = (x.T if rows > columns else x) / x.norm()
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            rate = 1e-4 * max(1, rows / columns) ** 0.5
            weight.mul_(1 - 1e-5).sub_(x.T if rows > columns else x, alpha=rate)
        weights.zero_grad()

    return update


def muon_contenders() -> list[Contender]:
    muon = torch.optim.Muon
    return [
        Contender("torch Muon, fp32", torch.float32, partial(theirs, muon)),
        Contender("the same with fp32 products", torch.float32, muon_in_fp32),
        Contender("halfstep exact", torch.bfloat16, partial(ours, "exact", kind=muon)),
        Contender("halfstep compact", torch.bfloat16, partial(ours, "compact", kind=muon)),
    ]


def matrices(width: int) -> list[tuple[int, ...]]:
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]


def shapes(width: int) -> list[tuple[int, ...]]:
    block = [*matrices(width), *[(rows,) for rows, _ in matrices(width)], *[(width,)] * 4]
    return [(50257, width), (1024, width), *block * 6, (width,), (width,)]


def seconds(work: Update, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = perf_counter()
    work()
    wait()
    return perf_counter() - started


def bandwidth(device: torch.device) -> float:
    """Bytes a second of `a += b` on 512 MiB: like the update, it reads more than it writes."""
    first, second = torch.ones(2, 1 << 26, device=device)
    return 3 * first.nbytes / min(seconds(partial(first.add_, second), device) for _ in range(7))


def measure(
    everyone: list[Contender],
    sizes: list[tuple[int, ...]],
    rounds: int,
    device: torch.device,
    untimed: int = 2,
) -> dict:
    torch.manual_seed(0)
    values = [torch.randn(shape, device=device) / 50 for shape in sizes]
    count = sum(value.numel() for value in values)
    times = []
    models = [nn.ParameterList(v.to(each.dtype, copy=True) for v in values) for each in everyone]
    updates = [each.build(model) for each, model in zip(everyone, models, strict=True)]
    grads = [torch.empty_like(value) for value in values]
    kept = {torch.float32: grads, torch.bfloat16: [grad.bfloat16() for grad in grads]}
    for _ in range(untimed + rounds):
        times.append([])
        for model, update in zip(models, updates, strict=True):
            for weight, grad, value in zip(model, kept[model[0].dtype], values, strict=True):
                weight.grad = grad.copy_(value)  # `kept` keeps freeing them out of the times
            times[-1].append(seconds(update, device))
    times, limit, found = times[untimed:], bandwidth(device), {}
    for index, each in enumerate(everyone):
        taken = median(turn[index] for turn in times)
        ratio = median(turn[index] / turn[0] for turn in times)
        share = each.traffic * count / taken / limit if each.traffic else None
        found[each.name] = {"seconds": taken, "ratio": ratio, "share": share}
    return {"parameters": count, "bandwidth": limit, "optimizers": found}


def figures(kind: str, width: int, rounds: int, untimed: int) -> dict:
    """On the CPU. `kind` is "halfstep", "libraries" or "muon"."""
    everyone, sizes = contenders(libraries=kind == "libraries"), shapes(width)
    if kind == "libraries":
        everyone = [each for each in everyone if not each.name.startswith("halfstep")]
    elif kind == "muon":
        everyone, sizes = muon_contenders(), matrices(width)
    return measure(everyone, sizes, rounds, torch.device("cpu"), untimed)


def time_updates(
    everyone: list[Contender], sizes: list[tuple[int, ...]], rounds: int, device: torch.device
) -> None:
    found, rows = measure(everyone, sizes, rounds, device), []
    count, limit = found["parameters"], found["bandwidth"]
    for name, each in found["optimizers"].items():
        share = f"{each['share']:.0%}" if each["share"] else ""
        rows.append((name, f"{each['seconds'] * 1e3:.1f}", f"{each['ratio']:.3f}", share))
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{count / 1e6:.3g}M parameters on {where}, which moves {limit / 1e9:.0f} GB/s")
    print_table(("Optimizer", "ms", "To torch", "Share of bandwidth"), rows)


def check_assembly() -> bool:
    """Whether each kernel does its arithmetic in vector registers, on x86 or ARM."""
    from halfstep.kernels.cpu import update_loops as loops
    from halfstep.kernels.cpu.compiler import span_of
    from halfstep.kernels.formats import BF16, FP16
    from halfstep.kernels.rules import adam, sgd, trace

    rows = []
    for name, kind in (("bf16", BF16), ("fp16", FP16)):
        of_adam, _ = trace(adam.Adam(1e-3, (0.9, 0.999), 1e-8, 0.1, True))
        of_sgd, _ = trace(sgd.SGD(1e-3, 0.9, 0.0, 0.1, False))
        kernels = {
            "norm": span_of(loops.sum_squares, kind),
            "exact Adam": span_of(loops.exact, of_adam, kind, kind),
            "exact SGD": span_of(loops.exact, of_sgd, kind, kind),
            "compact Adam": span_of(loops.compact, of_adam, kind, kind),
            "compact SGD": span_of(loops.compact, of_sgd, kind, kind),
        }
        for label, kernel in kernels.items():
            text = kernel._library.get_asm_str()
            products = re.findall(
                r"(?:mul|fmadd\d+)p[sd]\b.*%([xyz]mm)|fm(?:ul|la).*\.(4s|2d)", text
            )
            widest = max(map("".join, products), default="none")
            rows.append((f"{label}, {name}", str(len(products)), widest))
    print_table(("Kernel", "Vector multiplications", "Widest register"), rows)
    return all(count != "0" for _, count, _ in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--width", type=int, default=768, help="of the model (default: 768)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--muon", action="store_true", help="time Muon in place of AdamW")
    options = parser.parse_args()
    if min(options.width, options.rounds) < 1:
        parser.error("--width and --rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here; leave out --device")
    device = torch.device(options.device)
    if options.muon:
        return time_updates(muon_contenders(), matrices(options.width), options.rounds, device)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder  # a kernel from the cache has no assembly
        time_updates(contenders(), shapes(options.width), options.rounds, device)
        print()
        if options.device == "cpu" and not check_assembly():
            sys.exit("A kernel is not vectorised.")


if __name__ == "__main__":
    main()
