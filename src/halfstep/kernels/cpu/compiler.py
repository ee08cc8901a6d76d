"""Compile kernels with Numba, through its disk cache where one can be written.

A span is a compiled C function that does one thread's share of a kernel. It takes four integers,
whose meaning `launch` and `threads.Plan` define, and returns an fp64.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import cfunc, types
from numba.extending import intrinsic

from halfstep.kernels.cpu.values import F64, Value

SPAN_SIGNATURE = types.float64(types.int64, types.int64, types.int64, types.int64)


@functools.cache
def _source_digest() -> str:
    """Numba notices edits only to a kernel's own file, not to the helpers that it inlines."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def compiled(jit: Any, signature: Any, function: Any, *variant: object, **options: Any) -> Any:
    """`jit` is `njit` or `cfunc`. `variant` tells apart the forms of one function."""
    # One cache file a variant: two processes that add to a shared one can swap their entries.
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _source_digest())))
    try:
        return jit(signature, cache=True, error_model="numpy", **options)(function)
    except (RuntimeError, OSError):  # nowhere to write, or the disk is full
        kernel = jit(signature, cache=False, error_model="numpy", **options)(function)
        warnings.warn(
            "halfstep cannot cache its compiled kernels, so every process compiles them again. "
            "Set NUMBA_CACHE_DIR to a folder that it can write to.",
            stacklevel=1,
        )
        return kernel


@functools.cache
def span_of(body: Callable[..., Value | None], *variant: object) -> Any:
    """Compile `body` to a span. It gets `variant`, and then the span's arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = body(*variant, *(Value(builder, raw) for raw in args))
        return F64(0) if result is None else result.raw

    written = intrinsic(lambda typing_context, row, start, stop, scalars: (SPAN_SIGNATURE, emit))
    # As a global: in a closure it would give Numba's cache a new key in every process.
    span = FunctionType(_span.__code__, {"__name__": __name__, "_written": written})
    return compiled(cfunc, SPAN_SIGNATURE, span, body.__name__, *variant)


_written: Any


def _span(row: int, start: int, stop: int, scalars: int) -> Any:
    return _written(row, start, stop, scalars)  # noqa: F821
