"""The measurements of gpu_check.py. Each argument is a job, and gets one line of JSON."""

import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import json
import math
import os
import sys
import traceback
import warnings
from statistics import median
from typing import Any

SIMULATED, PLAIN = "--simulate" in sys.argv, "--plain" in sys.argv
if SIMULATED:  # before torch is imported
    import simulated

    try:
        simulated.start()
    except simulated.Unavailable as reason:
        sys.exit(f"--simulate: {reason}")

import setups  # noqa: E402
import torch  # noqa: E402
import workloads  # noqa: E402
from reporting import machine  # noqa: E402
from update import seconds  # noqa: E402

GPU = torch.device("cuda")
_WARM_UP, _ROUNDS, _DEPTH, _CONTEXT = (1, 1, 4, 32) if SIMULATED else (4, 5, 24, 1024)
_SIMULATED_MEMORY = 8 << 20
_FULL, _STATE = 0.8, 0.3  # shares of the free memory: stock's peak, and its weights and state
_STOCK_BYTES = 18  # a parameter: weight, gradient and two moments in fp32, and autocast's copy
_TOKENS_PER_WIDTH = _DEPTH * 2 // 3  # of the vocabulary: 32,768 for a width of 2,048


@functools.cache
def free_memory() -> int:
    return torch.cuda.mem_get_info()[0]


def has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def describe_machine() -> dict[str, Any]:
    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} in {sys.executable} finds no GPU. Name a Python with a "
            "CUDA build of torch in PYTHON, or try the script with --simulate."
        )
    gpu = torch.cuda.get_device_properties(GPU)
    facts = {
        "GPU": f"{gpu.name} (sm_{gpu.major}{gpu.minor}), the first of {torch.cuda.device_count()}",
        "Memory": f"{free_memory() >> 20:,} MiB free of {gpu.total_memory >> 20:,}",
        "16-bit format": "bf16" if has_bf16() else "fp16, wherever a set-up below says bf16",
        "Host": machine(),
        "Versions": f"CUDA {torch.version.cuda}, Python {sys.version.split()[0]}, "
        + ", ".join(f"{name} {version(name)}" for name in ("triton", "transformers")),
    }
    return {"simulated": SIMULATED, "facts": facts}


def language_model(batch: int) -> workloads.Workload:
    """Random weights, as many as leave stock autocast most of the memory for activations."""
    parameters = _STATE * free_memory() / _STOCK_BYTES
    width = math.sqrt(parameters / (12 * _DEPTH + 2 * _TOKENS_PER_WIDTH))
    multiple = 128 if width > 512 else 64
    width = max(1, int(width / multiple)) * multiple
    plain = PLAIN or not importlib.util.find_spec("transformers")
    build = workloads.random_transformer if plain else workloads.random_llama
    torch.manual_seed(0)
    with GPU:
        return build(width, _DEPTH, _CONTEXT, _TOKENS_PER_WIDTH * width, batch)


def trainer_for(set_up: str, workload: workloads.Workload) -> setups.Trainer:
    if "%" in set_up:  # of what is free, where halfstep would take a share of all
        start, _, percent = set_up.removesuffix("%").rpartition("=")
        set_up = f"{start}={free_memory() * int(percent) // 100}"
    return setups.parse(set_up if has_bf16() else set_up.replace("bf16", "fp16"))(workload)


def train(trainer: setups.Trainer, steps: int) -> torch.Tensor:
    for _ in range(steps):
        loss = trainer.forward_and_backward()
        trainer.update()
    return loss


def release_memory() -> int:
    """Returns what is still held, such as the workspaces of cuBLAS."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@functools.cache
def full_batch() -> int:
    """From stock autocast's memory at the start of backward, which is linear in the batch."""

    def peak(batch: int) -> int:
        release_memory()
        workload = language_model(batch)
        weights = list(workload.model.parameters())
        with torch.autocast("cuda", torch.bfloat16 if has_bf16() else torch.float16):
            loss = workload.forward()
        torch.autograd.grad(loss, weights[-1])  # only through the loss and the head
        moments = 2 * sum(weight.nbytes for weight in weights)
        return torch.cuda.max_memory_allocated() + moments

    room = _FULL * free_memory()
    two, four = peak(2), peak(4)
    return max(1, 2 + int(2 * (room - two) / (four - two)))


def measure(size: str, set_up: str) -> dict[str, Any]:
    if SIMULATED and "compile" in set_up:
        return {"outcome": "not simulated"}
    batch = 4 if size == "small" else full_batch() * (3 if size == "overfull" else 1)
    held = release_memory()
    if size == "small":
        with GPU:
            workload = workloads.build("tiny" if SIMULATED else "gpt")
    else:
        workload = language_model(batch)
    count = sum(weight.numel() for weight in workload.model.parameters())
    about = f"{type(workload.model).__name__} of {count / 1e6:,.1f}M parameters, batch {batch}"
    about += "." if size == "small" else f" of {_CONTEXT} tokens."
    try:
        trainer = trainer_for(set_up, workload)
        train(trainer, _WARM_UP)
        # No wait within these steps: in real training the host runs ahead of the device.
        step = seconds(functools.partial(train, trainer, _ROUNDS), GPU) / _ROUNDS
        updates = []
        for _ in range(_ROUNDS):
            loss = trainer.forward_and_backward()
            updates.append(seconds(trainer.update, GPU))
    except torch.OutOfMemoryError:
        return {"workload": about, "outcome": "out of memory"}
    if not loss.isfinite():
        raise FloatingPointError(f"The loss is {float(loss)}.")
    figures = {"step": step, "update": median(updates), "loss": float(loss)}
    return {"workload": about, "peak": torch.cuda.max_memory_allocated() - held, **figures}


def outcome_of(job: str) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as said:
        try:
            result = describe_machine() if job == "machine" else measure(*job.split())
        except Exception:
            result = {"outcome": "failed", "notes": [traceback.format_exc()]}
    # Among them would be halfstep's, if it could not use its Triton kernels.
    notes = [str(each.message) for each in said if each.category is UserWarning]
    return {**result, "notes": [*result.get("notes", []), *dict.fromkeys(notes)]}


def main() -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the results
    with simulated.limited_to(_SIMULATED_MEMORY) if SIMULATED else contextlib.nullcontext():
        if torch.cuda.is_available():
            free_memory()  # before any job takes some
        for job in sys.argv[1:]:
            if not job.startswith("--"):
                print(json.dumps(outcome_of(job)), file=results, flush=True)


if __name__ == "__main__":
    main()
