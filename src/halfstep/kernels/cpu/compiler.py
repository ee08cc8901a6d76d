"""Compile kernels with Numba, through its disk cache where one can be written.

A span is a compiled C function that does one thread's share of a kernel. It takes four integers,
whose meaning `launch` and `threads.Plan` define, and returns an fp64.
"""

import functools
import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import cfunc, types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from halfstep import errors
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
    kernel = None
    try:
        files = _CachedFiles(function)
        files.remove_if_damaged()
        kernel = jit(signature, cache=True, error_model="numpy", **options)(function)
        files.record()
    except Exception:  # nowhere to write, or a full disk; an error of the kernel's comes again
        kernel = kernel or jit(signature, cache=False, error_model="numpy", **options)(function)
        _warn_of_no_cache()
    return kernel


@functools.cache
def _warn_of_no_cache() -> None:
    errors.warn(
        "halfstep cannot cache its compiled kernels, so every process compiles them again. "
        "Set NUMBA_CACHE_DIR to a folder that it can write to, and that has room."
    )


class _CachedFiles:
    """Numba's files for one kernel, and one with their checksums: Numba runs whatever it finds.

    Processes that compile at the same time may remove each other's files, which costs only time.
    """

    def __init__(self, function: Any) -> None:
        self._folder, self._name = Path(FunctionCache(function).cache_path), function.__qualname__
        self._record = self._folder / f"{self._name}.crc32"

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob(f"*.{self._name}-*.nb[ic]"))

    def _checksums(self) -> bytes:
        return " ".join(str(zlib.crc32(path.read_bytes())) for path in self._paths()).encode()

    def _match(self) -> bool:
        with suppress(FileNotFoundError):
            return self._record.read_bytes() == self._checksums()
        return False

    def remove_if_damaged(self) -> None:
        """Numba then compiles the kernel again."""
        for path in () if self._match() else self._paths():
            path.unlink(missing_ok=True)

    def record(self) -> None:
        """Note the checksums of what Numba has written."""
        if not self._match():
            with suppress(FileNotFoundError):
                self._record.write_bytes(self._checksums())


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
