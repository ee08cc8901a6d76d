"""The peak memory of each phase of a fine-tuning job, held in memory and offloaded.

    python benchmarks/job.py 200MiB
    python benchmarks/job.py 300MiB --width 1024 --depth 24 --lora 16

A Llama with random bf16 weights is written to a temporary folder. Each set-up then has a process of
its own, which prepares it, trains, evaluates, saves, starts afresh, loads, trains on and exports. A
peak is the rise in resident memory, mapped files included, over the process after a tiny job.

A run moves its bytes through the page cache. So that spare RAM cannot stand in for the disk, the
pages of the job's files are dropped from it once a second.

It needs Linux and transformers, and exits with 1 if the exported weights differ or an offloaded
peak is over 1.15 times the budget and 32 MiB.
"""

import argparse
import gc
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch
from processes import in_new_process, new_process
from reporting import forget_peak, print_table, proc_field, status_bytes

import halfstep
from halfstep.memory import heap, sizes

MIB = 2**20
PHASES = ("prepare", "train", "evaluate", "save", "load", "export")


@dataclass
class Job:
    """What was measured. Traffic is the bytes that a step reads, and those that it writes."""

    idle: int
    peaks: dict[str, int] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)  # of each step
    moved: tuple[int, int] = (0, 0)
    on_disk: list[tuple[int, int]] = field(default_factory=list)
    saved: int = 0
    digest: str = ""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        forget_peak()
        yield
        self.peaks[name] = max(self.peaks.get(name, 0), status_bytes("VmHWM") - self.idle)


def write_model(folder: Path, width: int, inner: int, depth: int, vocabulary: int) -> int:
    """Returns the number of its parameters."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def write_models(options: argparse.Namespace, folder: Path) -> int:
    write_model(folder / "tiny", 128, 384, 2, 1024)
    inner = options.inner or 3 * options.width
    return write_model(folder / "base", options.width, inner, options.depth, options.vocabulary)


def disk_traffic() -> tuple[int, int]:
    return int(proc_field("self/io", "read_bytes")), int(proc_field("self/io", "write_bytes"))


def work(options: argparse.Namespace, base: Path, settings: dict[str, Any]) -> Job:
    import transformers

    transformers.logging.disable_progress_bar()
    checkpoint, exported = base.parent / "run.pt", base.parent / "exported.safetensors"

    def start() -> tuple[Any, halfstep.Run]:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        if options.lora:
            import peft

            adapters = peft.LoraConfig(r=options.lora, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters)
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
        common = {"precision": "bf16", "state": options.state, "clip_norm": 1.0}
        return model, halfstep.prepare(model, optimizer, **common, **settings)

    def step() -> None:
        begun, before = time.perf_counter(), disk_traffic()
        ids = torch.randint(model.config.vocab_size, (1, options.tokens))
        run.backward(model(ids, labels=ids, use_cache=False).loss)
        run.step()
        job.seconds.append(time.perf_counter() - begun)
        job.on_disk.append(tuple(b - a for a, b in zip(before, disk_traffic(), strict=True)))

    gc.collect()
    heap.trim()
    job = Job(status_bytes("VmRSS"))
    with job.phase("prepare"):
        model, run = start()
    with job.phase("train"):
        for _ in range(options.steps):
            step()
    if (away := run.report().offloaded) is not None:
        job.moved = away.read, away.written
    with job.phase("evaluate"), torch.no_grad():
        ids = torch.randint(model.config.vocab_size, (1, options.tokens))
        model.eval()(ids, labels=ids, use_cache=False).loss.item()
    with job.phase("save"):
        run.save(checkpoint, frozen=False)
    del model, run
    gc.collect()
    heap.trim()
    with job.phase("load"):
        model, run = start()
        run.load(checkpoint)
    with job.phase("train"):
        step()
    with job.phase("export"):
        run.export(exported)
    with exported.open("rb") as file:
        job.saved, job.digest = (
            checkpoint.stat().st_size,
            hashlib.file_digest(file, "sha256").hexdigest(),
        )
    return job


def measure(options: argparse.Namespace, folder: Path, settings: dict[str, Any]) -> Job:
    work(options, folder / "tiny", {**settings, "memory": "min"})  # loads libraries and kernels
    return work(options, folder / "base", settings)


def disk_rates(folder: Path, size: int = 256 * MIB) -> tuple[float, float]:
    """Bytes a second, read and written, of a file that is not in the page cache."""
    piece = os.urandom(4 * MIB)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        begun = time.perf_counter()
        for _ in range(size // len(piece)):
            file.write(piece)
        os.fsync(file.fileno())
        writing = time.perf_counter() - begun
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        begun = time.perf_counter()
        while file.read(len(piece)):
            pass
        return size / (time.perf_counter() - begun), size / writing


def without_page_cache(options: argparse.Namespace, folder: Path, settings: dict[str, Any]) -> Job:
    with new_process() as process:
        descriptors = Path(f"/proc/{process.submit(os.getpid).result()}/fd")  # for nameless files
        job = process.submit(measure, options, folder, settings)
        while not wait([job], timeout=1).done:
            for path in (*folder.rglob("*.safetensors"), *descriptors.iterdir()):
                with suppress(OSError):  # it has been closed meanwhile
                    if folder in Path(os.path.realpath(path)).parents:
                        with path.open("rb") as file:
                            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return job.result()


def column(job: Job) -> dict[str, str]:
    def both(pair: Any) -> str:
        return " / ".join(f"{size / MIB:.0f}" for size in pair)

    later = slice(1, -1)  # the first step of each run is measured for its plan
    return {
        **{f"Peak of {name}, MiB": f"{job.peaks[name] / MIB:.0f}" for name in PHASES},
        "Step, s": f"{median(job.seconds[later]):.2f}",
        "Read / written by a step, MiB": both(job.moved),
        "The same, at the disk": both(map(median, zip(*job.on_disk[later], strict=True))),
        "Checkpoint, MiB": f"{job.saved / MIB:.0f}",
        "Exported weights, SHA-256": job.digest[:8],
    }


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("budget", help="of the offloaded job; the other has memory='min'")
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64")
    parser.add_argument("--inner", type=int, help="the MLP's width; by default 3 times --width")
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--lora", type=int, metavar="RANK", help="needs peft")
    parser.add_argument("--state", default="compact", choices=("compact", "exact"))
    parser.add_argument("--steps", type=int, default=4, help="before saving; at least 2")
    parser.add_argument("--folder", default=".", help="on the disk that is to be used")
    options = parser.parse_args(arguments)
    if sys.platform != "linux":
        parser.error("resident memory is read from Linux's /proc")
    if options.steps < 2 or options.width % 64 or not os.path.isdir(options.folder):
        parser.error(
            "give 2 or more --steps, a --width that 64 divides, and a --folder that exists"
        )
    try:
        options.limit = sizes.parse_size(options.budget, torch.device("cpu"))
    except ValueError as error:
        parser.error(str(error))
    return options


def compare(options: argparse.Namespace) -> tuple[Job, Job, int, tuple[float, float]]:
    """The job in memory and offloaded, the number of parameters, and the disk's rates."""
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).resolve()
        parameters, rates = in_new_process(write_models, options, folder), disk_rates(folder)
        away = without_page_cache(options, folder, {"memory": options.limit, "offload": folder})
        held = without_page_cache(options, folder, {"memory": "min"})
    return held, away, parameters, rates


def figures(arguments: list[str]) -> dict[str, Any]:
    options = parse(arguments)
    held, away, _, rates = compare(options)
    if held.digest != away.digest:
        sys.exit("The offloaded job has learned other weights than the one in memory.")
    return {"held": asdict(held), "away": asdict(away), "budget": options.limit, "disk": rates}


def main() -> int:
    options = parse(sys.argv[1:])
    held, away, parameters, rates = compare(options)
    left, right = column(held), column(away)
    rows = [(name, left[name], right[name]) for name in left]
    print_table([f"{parameters / 1e6:.0f}M parameters", "In memory", f"In {options.budget}"], rows)
    floor = sum(size / rate for size, rate in zip(away.moved, rates, strict=True))
    print(f"\nThe disk reads {rates[0] / 1e6:.0f} MB/s and writes {rates[1] / 1e6:.0f} MB/s.")
    print(f"At those rates a step's traffic takes {floor:.2f} s.")
    return held.digest != away.digest or max(away.peaks.values()) > 1.15 * options.limit + 32 * MIB


if __name__ == "__main__":
    sys.exit(main())
