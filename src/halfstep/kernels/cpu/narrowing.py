"""Narrow 32-bit integers for a store.

AVX2 narrows within each half of a register. LLVM puts the halves back in order after every step,
where once at the end is enough.
"""

from typing import Any

from llvmlite import ir

from halfstep.kernels.cpu.emitting import FEATURES, LANES
from halfstep.kernels.cpu.values import I8, I16, Value, call_llvm

BATCH = 32  # lanes that are narrowed together: a register of bytes, which takes fewest shuffles


def narrowed(value: Value, kind: Any, *, signed: bool) -> Value:
    """To `I8` or `I16`. Every lane must fit: one that does not is cut or saturates, by the CPU."""
    if value.lanes != BATCH or LANES != 8 or "+avx2" not in FEATURES:
        return value.to(kind)
    a, b, c, d = (value.pick(range(first, first + LANES)) for first in range(0, BATCH, LANES))
    sign = "ss" if signed else "us"
    if kind == I16:
        low, high = _pack(f"{sign}dw", I16, a, b), _pack(f"{sign}dw", I16, c, d)
        return low.pick(_runs_of_four(0, 2, 1, 3, 4, 6, 5, 7), high)
    low, high = _pack("ssdw", I16, a, b), _pack("ssdw", I16, c, d)
    return _pack(f"{sign}wb", I8, low, high).pick(_runs_of_four(0, 4, 1, 5, 2, 6, 3, 7))


def _pack(form: str, kind: Any, first: Value, second: Value) -> Value:
    return call_llvm(f"x86.avx2.pack{form}", ir.VectorType(kind, 2 * first.lanes), first, second)


def _runs_of_four(*order: int) -> list[int]:
    return [4 * run + lane for run in order for lane in range(4)]
