"""What `internals/processor.py` assumes about torch's view of the CPU."""

import ctypes
import platform
import sys
import threading
from pathlib import Path

import pytest
import torch
from memory.watching import allocator_peak

from halfstep import internals
from halfstep.internals.processor import samples_unfolded


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads /proc")
def test_torch_names_the_features_that_we_ask_for_as_we_do(monkeypatch):
    flags, features = set(Path("/proc/cpuinfo").read_text().split()), torch.cpu.get_capabilities()
    assert {"avx2", "fma3", "avx512_bf16", "amx_bf16", "amx_fp16"} <= features.keys()
    suits = {"avx2", "fma"} <= flags and not features["amx_bf16"]
    assert internals.cpu_suits_our_kernels() == suits
    if not flags & {"avx512_bf16", "amx_bf16", "amx_fp16"}:
        assert not any(map(internals.cpu_multiplies_in, (torch.bfloat16, torch.float16)))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    for dtype in (torch.bfloat16, torch.float16):  # oneDNN has the last word
        assert type(internals.cpu_multiplies_in(dtype)) is bool


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may have no such entry")
def test_torchs_library_leads_to_the_entry_of_its_openmp():
    threads, task = set(), ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    internals.openmp_entry()(task(lambda _: threads.add(threading.get_ident())), None, 2, 0)
    assert len(threads) == 2 and threading.get_ident() in threads


@pytest.mark.parametrize(("dilation", "samples"), [(1, 3), (2, 1)])
def test_a_convolution_in_fp64_unfolds_its_input(dilation, samples):
    input, weight = torch.ones(3, 4, 32, 32).double(), torch.ones(1, 4, 3, 3).double()
    args = input, weight, None, [1, 1], [dilation] * 2, [dilation] * 2, False, [0, 0], 1
    assert samples_unfolded(*args) == samples
    peak = allocator_peak(lambda: torch.ops.aten.convolution(*args))
    assert peak == pytest.approx(9 * samples * input[0].nbytes, rel=0.15)
