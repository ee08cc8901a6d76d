"""Compare `halfstep.plan` and `run.report()` with the measured peak, or time large plans.

    python benchmarks/plan_accuracy.py [WORKLOAD ...] [--device cuda]
    python benchmarks/plan_accuracy.py --large [--device cuda]

Each figure comes from a new process. On the CPU (Linux with glibc) the peak is how far the model
and two steps raise the resident memory. On a GPU it is the allocator's peak. --large plans
Llama 3 70B and Qwen3 30B-A3B from their sizes alone, with a quarter of their layers and with all.
"""

import argparse
import ctypes
import gc
import time
from typing import Any

import setups
import torch
import workloads
from processes import in_new_process
from reporting import forget_peak, print_table, status_bytes

import halfstep

_ALL_ON = {"precision": "bf16", "state": "compact", "memory": "min"}
_SET_UPS = {"fp32": {"precision": "fp32"}, "bf16": {"precision": "bf16"}, "all on": _ALL_ON}
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_TOKENS = 2048
_LARGE: dict[str, dict[str, Any]] = {
    "llama": {
        "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    },
    "qwen3_moe": {
        "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936,
    },
}  # fmt: skip


def peaks(workload: str, options: dict[str, str], device: str) -> tuple[int, int, int]:
    """Measured, planned and reported."""
    # Left alone, glibc keeps a varying amount of freed memory, which would count as used.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)

    def build(name: str) -> workloads.Workload:
        with torch.device(device):
            return workloads.build(name)

    def train(trainer: setups.Halfstep) -> None:
        for _ in range(2):  # the second has the optimizer's state
            trainer.forward_and_backward()
            trainer.update()

    # Load the libraries and the kernels first: their size does not grow with the model.
    train(setups.Halfstep(build("tiny"), **options))
    build(workload)
    gc.collect()
    idle = status_bytes("VmRSS") if device == "cpu" else torch.cuda.memory_allocated()
    trainer = setups.Halfstep(work := build(workload), **options)
    gc.collect()
    forget_peak() if device == "cpu" else torch.cuda.reset_peak_memory_stats()
    train(trainer)
    peak = status_bytes("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
    plan = halfstep.plan(work.model, work.forward, trainer.optimizer, clip_norm=1.0, **options)
    return peak - idle, plan.peak, trainer.run.report().measured_peak


def cost(kind: str, share: float, device: str) -> list[str]:
    import transformers

    layers = round(share * _LARGE[kind]["num_hidden_layers"])
    sizes = _LARGE[kind] | {"num_hidden_layers": layers, "use_cache": False}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    tokens, optimizer = torch.zeros(1, _TOKENS).long(), torch.optim.AdamW(model.parameters())
    started = time.process_time()
    plan = halfstep.plan(
        model, lambda: model(tokens, labels=tokens).loss, optimizer, device=device, **_ALL_ON
    )
    return [
        f"{kind}, {model.num_parameters() / 1e9:.1f}B",
        str(layers),
        f"{time.process_time() - started:.1f}",
        f"{status_bytes('VmHWM') / 2**20:.0f}",
        f"{plan.peak / 2**30:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--large", action="store_true")
    given = parser.parse_args()
    for unknown in set(given.workloads) - workloads.WORKLOADS.keys():
        parser.error(f"there is no workload {unknown!r}: use {', '.join(workloads.WORKLOADS)}")
    if given.large:
        cases = [(kind, share, given.device) for kind in _LARGE for share in (0.25, 1)]
        headings = ["Model", "Layers", "CPU seconds", "Process, MiB", "Planned peak, GiB"]
        print_table(headings, [in_new_process(cost, *case) for case in cases])
        return
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU to measure")
    rows = []
    for workload in given.workloads or [each for each in workloads.WORKLOADS if each != "tiny"]:
        for name, options in _SET_UPS.items():
            peak, *others = in_new_process(peaks, workload, options, given.device)
            errors = (f"{each / peak - 1:+.1%}" for each in others)
            rows.append([f"{workload}, {name}", f"{peak / 2**20:.0f}", *errors])
    print_table(["Set-up", "Measured, MiB", "Plan", "Report"], rows)


if __name__ == "__main__":
    main()
