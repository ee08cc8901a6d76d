"""What the CPU can do, and the threads that torch runs on it."""

import ctypes
from typing import Any

import torch

_C: Any = torch._C


def cpu_multiplies_in(dtype: torch.dtype) -> bool:
    """Whether this CPU has a matrix unit for a 16-bit dtype, and torch will use it."""
    mkldnn: Any = torch.backends.mkldnn
    if not (mkldnn.is_available() and mkldnn.enabled):
        return False
    features = torch.cpu.get_capabilities()
    if dtype is torch.float16:
        return bool(features.get("amx_fp16")) and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    present = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return present and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cpu_suits_our_kernels() -> bool:
    """They multiply in fp32 with AVX. Where there is AMX, torch's own use that."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx2") and features.get("fma3") and not features.get("amx_bf16"))


def samples_unfolded(input: torch.Tensor, *others: Any) -> int:
    """Of how many at once `aten.convolution` copies out every window. oneDNN does so of none."""
    name = _C._select_conv_backend(input, *others).name
    return len(input) if name in ("Slow2d", "Slow3d") else int(name.startswith("Slow"))


def openmp_entry() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch uses. Intel's and LLVM's have it too."""
    if not torch.backends.openmp.is_available():
        return None
    return getattr(ctypes.CDLL(_C.__file__), "GOMP_parallel", None)
