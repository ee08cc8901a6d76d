"""Two simulated CUDA devices for a CPU build of torch, so that the CUDA branches run in CI.

They have torch's real "cuda" device type, so autocast and autograd's device threads are real too.
Their memory is the host's and their kernels are the CPU's. They count bytes, launches and waits.

Work on a side stream and copies through pinned memory are put off until something orders them, and
uses of memory that nothing orders give NaNs. So a missing event is a wrong value in every run.

Not simulated: speed, the rounding of CUDA's kernels, cuDNN, fused attention with dropout, NCCL,
CUDA graphs, compiled kernels, nested tensors, and the allocator's cache and fragmentation.
"""

import contextlib
import dataclasses
import os
import sys
import warnings

from simulated import library
from simulated.library import Unavailable, obstacle

__all__ = [
    "Unavailable",
    "counting",
    "is_running",
    "lagging",
    "limited_to",
    "never_waiting",
    "obstacle",
    "start",
    "triton",
    "without_fp64",
]


def start():
    """Make the devices appear. Call it before anything imports torch."""
    if is_running():
        return
    library.load()
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # transformers would fetch kernels
    from simulated import bindings, kernels, sparse

    for part in (bindings, kernels, sparse):
        part.install()


def is_running():
    return "simulated.bindings" in sys.modules


def _panel():
    if not is_running():
        import pytest

        pytest.skip("needs the counters or switches of the simulated device")
    return library.panel()


@dataclasses.dataclass
class Counts:
    """What happened within `counting`. It is filled in when that ends."""

    launches: int = 0  # kernels and copies
    waits: int = 0  # of the host, for a device
    races: int = 0  # tasks that used memory in no fixed order with another stream
    across: int = 0  # bytes of device tensors in pinned memory that torch's operators have used
    peak: int = 0  # bytes on both devices, above those held at the start
    pinned: int = 0  # the same for pinned memory
    synchronized: list[int] = dataclasses.field(default_factory=list)  # by torch.cuda.synchronize


class _RealCounts:
    """A real GPU counts only its bytes. There a race shows as a wrong value, if at all."""

    races = peak = 0

    def __getattr__(self, name):
        _panel()


@contextlib.contextmanager
def _counting_on_a_gpu():
    import torch

    counts, before = _RealCounts(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    try:
        yield counts
    finally:
        counts.peak = torch.cuda.max_memory_allocated() - before


def counting():
    return _counting() if is_running() else _counting_on_a_gpu()


@contextlib.contextmanager
def _counting():
    panel, counts = _panel(), Counts()
    from simulated.bindings import synchronized

    before, first = library.Panel.from_buffer_copy(panel), len(synchronized)
    panel.peak, panel.pinned_peak = panel.held, panel.pinned
    try:
        yield counts
    finally:
        for name in ("launches", "waits", "races", "across"):
            setattr(counts, name, getattr(panel, name) - getattr(before, name))
        counts.peak, counts.pinned = panel.peak - before.held, panel.pinned_peak - before.pinned
        counts.synchronized = synchronized[first:]
        for name in ("peak", "pinned_peak"):  # for an enclosing count
            setattr(panel, name, max(getattr(panel, name), getattr(before, name)))


@contextlib.contextmanager
def _switched(name, value):
    panel = _panel()
    before = getattr(panel, name)
    setattr(panel, name, value)
    try:
        yield
    finally:
        setattr(panel, name, before)


def without_fp64():
    """Making an fp64 tensor on a device raises TypeError, as on Apple's MPS."""
    return _switched("without_fp64", True)


def lagging():
    """No query finds work finished until the host has waited for it. Otherwise the second does."""
    return _switched("lagging", True)


def limited_to(size):
    """Each device has this many bytes, and raises `torch.OutOfMemoryError` beyond them."""
    return _switched("capacity", size)


def triton():
    """halfstep's Triton back end, in Triton's interpreter. Otherwise the CPU's stands in for it."""
    if not is_running():
        return contextlib.nullcontext()
    from simulated import kernels

    return kernels.interpreted_triton()


@contextlib.contextmanager
def never_waiting():
    """A wait for the device raises where it happens. This works on a real GPU too."""
    import torch

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
