"""Markdown tables that say where their figures come from."""

import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch


def proc_field(file: str, name: str) -> str | None:
    """A value from one of Linux's `name: value` files."""
    path = Path("/proc", file)
    for line in path.read_text().splitlines() if path.exists() else ():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return None


def status_bytes(name: str) -> int:
    """Of this process: `VmRSS` is its resident memory, and `VmHWM` the peak of that."""
    return 1024 * int(proc_field("self/status", name).removesuffix("kB"))


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")  # see proc(5)


def machine(threads: int | None = None) -> str:
    cpu = proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    flags = (proc_field("cpuinfo", "flags") or proc_field("cpuinfo", "Features") or "").split()
    units = [flag for flag in flags if "bf16" in flag or "fp16" in flag]
    features = f" ({', '.join(units) or 'no 16-bit instructions'})" if flags else ""
    threads = threads or torch.get_num_threads()
    return f"{cpu}{features}, threads: {threads}, torch {torch.__version__}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(machine(), end="\n\n")
    for cells in (headings, ["---", *["---:"] * (len(headings) - 1)], *rows):
        print("|", " | ".join(cells), "|")
