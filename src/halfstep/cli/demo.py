"""`halfstep demo`: train a small transformer on a text, beside stock PyTorch."""

import argparse
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from rich import box
from rich.table import Table

import halfstep
from halfstep.cli.comparison import (
    BATCH_SIZE,
    HalfstepTrainer,
    Result,
    SetUp,
    StockTrainer,
    compare,
)
from halfstep.cli.language_model import ByteTransformer, Corpus, continuation, next_byte_loss
from halfstep.cli.terminal import CommandError, PlainConsole, count, training_progress
from halfstep.cli.text import default_text, read_text
from halfstep.precision import resolve_precision
from halfstep.tensors import dtype_name

_WIDTH, _DEPTH, _CONTEXT = 192, 3, 64
_SAMPLE_BYTES = 200
_EVERYTHING = "halfstep, everything on"


def register(commands: Any) -> None:
    summary = "train a small transformer on a text, beside stock PyTorch"
    parser = commands.add_parser("demo", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="a text file (default: Python's language reference)"
    )
    parser.add_argument(
        "--steps", type=count, default=300, help="how many to train for (default: 300)"
    )
    parser.add_argument(
        "--precision",
        default="bf16",
        help="bf16, fp16, bf16-mixed, fp16-mixed, fp32 or auto (default: bf16)",
    )
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="min, or a budget such as 34MiB; adds stock checkpointing to the comparison",
    )
    parser.add_argument(
        "--report", metavar="FILE", help="write the run's report and a diagnosis as an HTML page"
    )
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    text = default_text() if options.file is None else read_text(options.file)
    set_ups = _set_ups({"precision": options.precision, "memory": options.memory})
    chosen, (everything, words) = list(set_ups)[-1], _everything()
    set_ups[_EVERYTHING] = partial(HalfstepTrainer, **everything)
    if options.report is not None:
        _check_report_path(options.report, options.file)
    corpus = Corpus(text, _CONTEXT)
    torch.manual_seed(0)
    model = ByteTransformer(_WIDTH, _DEPTH, _CONTEXT)

    console = PlainConsole()
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    source = options.file or "Python's language reference"
    console.say(f"Text: {source}, {len(text):,} characters")
    console.say(f"Model: a transformer with {millions:.1f}M parameters, on the CPU")
    console.say("Measuring memory, then training. The first run also compiles the kernels.")
    try:
        with warnings.catch_warnings(), training_progress(console, options.steps) as on_step:
            warnings.filterwarnings("ignore", "The memory budget")  # the error says more
            results = compare(set_ups, model, corpus, options.steps, on_step)
    except (FloatingPointError, torch.OutOfMemoryError) as error:
        raise CommandError(str(error)) from None

    _show_results(console, results, corpus)
    console.say(f"Everything on: {words}")
    ours = next(each for each in results if each.name == chosen)
    console.say()
    console.say(f"What the model from {ours.name} writes:")
    sample = continuation(ours.trainer.model, corpus.held_out, _SAMPLE_BYTES)
    console.say(" ".join(sample.split()))
    if options.report is not None:
        _write_report(options.report, ours.trainer, corpus)
        console.say()
        console.say(f"The report is in {options.report}")
    return 0


def _set_ups(options: dict[str, Any]) -> dict[str, SetUp]:
    """The table's rows, with ours last. `options` go to `halfstep.prepare`."""
    try:
        policy = resolve_precision(options["precision"], [torch.device("cpu")])
        _try(options)
    except ValueError as error:
        raise CommandError(str(error)) from None
    ours = dtype_name(policy.compute) + ("" if policy.weights is policy.compute else "-mixed")
    half = torch.float16 if policy.compute is torch.float16 else torch.bfloat16
    set_ups: dict[str, SetUp] = {
        "PyTorch fp32": StockTrainer,
        f"PyTorch autocast {dtype_name(half)}": partial(StockTrainer, dtype=half),
    }
    if options["memory"] is not None:
        stock = partial(StockTrainer, dtype=policy.compute, checkpointed=True)
        set_ups[f"PyTorch {dtype_name(policy.compute)}, checkpoints"] = stock
        ours += f", {options['memory'].strip()}"
    return {**set_ups, f"halfstep {ours}": partial(HalfstepTrainer, **options)}


def _everything() -> tuple[dict[str, Any], str]:
    """The options that take least memory on this machine, and their description."""
    options = {"precision": "bf16", "state": "compact", "memory": "min"}
    folder = "/var/tmp" if os.path.isdir("/var/tmp") else tempfile.gettempdir()  # /tmp may be RAM
    try:
        _try(options | {"offload": folder})
    except (OSError, RuntimeError, ValueError) as error:
        return options, f"bf16, compact state and recomputing, but no offloading. {error}"
    return options | {
        "offload": folder
    }, f"bf16, compact state, recomputing, offloading to {folder}."


def _try(options: dict[str, Any]) -> None:
    """On a tiny model, so that a bad option or environment variable is refused at once."""
    tiny = torch.nn.Linear(1, 1)
    halfstep.prepare(tiny, torch.optim.AdamW(tiny.parameters()), **options).detach()


def _show_results(console: PlainConsole, results: list[Result], corpus: Corpus) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("Loss", "Step time", "Memory"):
        table.add_column(heading, justify="right")
    base = results[0]
    for each in results:
        seconds = median(each.step_seconds)
        table.add_row(
            each.name,
            "-" if each.stopped else f"{each.loss_on(corpus.held_out):.3f}",
            f"{seconds * 1e3:.0f} ms  {seconds / median(base.step_seconds):.2f}x",
            f"{each.peak_bytes / 2**20:.1f} MiB  {each.peak_bytes / base.peak_bytes:.2f}x",
        )
    console.print(table)
    for each in results:
        if each.stopped:
            console.say(f"{each.name} was stopped after step {len(each.step_seconds)}: too slow.")
    console.say("All start from the same weights, see the same batches and take turns.")
    console.say("Loss: on held-out text, in nats a byte. Step time: the median.")
    console.say("Memory: the peak of all tensors (weights, optimizer, gradients, activations).")


def _check_report_path(path: str, text_file: str | None) -> None:
    """Before the training, so that nobody waits a minute to be refused."""
    target = Path(path).expanduser()
    try:
        if target.is_dir() or path.endswith(("/", os.sep)):
            raise CommandError(f"--report {path!r} is a folder. Give a file, such as report.html.")
        if text_file and target.exists() and target.samefile(Path(text_file).expanduser()):
            raise CommandError(f"--report {path!r} would overwrite the text. Give another name.")
        nearest = next(each for each in (target, *target.absolute().parents) if each.exists())
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    if nearest != target and not nearest.is_dir():
        raise _unwritable(path, f"{str(nearest)!r} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise _unwritable(path, "permission denied")


def _write_report(path: str, trainer: Any, corpus: Corpus) -> None:
    model, batch = trainer.model, corpus.batch(0, BATCH_SIZE)
    diagnosis = halfstep.diagnose(model, lambda: next_byte_loss(model, batch))
    try:
        trainer.run.report().save(path, diagnosis)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def _unwritable(path: str, reason: str | None) -> CommandError:
    return CommandError(f"The report cannot be written to {path!r}: {reason}. Give another place.")
