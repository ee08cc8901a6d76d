"""Compile a kernel, through Numba's disk cache where one can be written."""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any


@functools.cache
def _source_digest() -> str:
    """Numba notices edits only to a kernel's own file, not to the helpers that it inlines."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def compiled(compiler: Callable[..., Any], function: Any, *variant: object, **options: Any) -> Any:
    # One cache file a variant: two processes that add to a shared one can swap their entries.
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _source_digest())))
    try:
        return compiler(cache=True, error_model="numpy", **options)(function)
    except (RuntimeError, OSError):  # nowhere to write, or the disk is full
        kernel = compiler(cache=False, error_model="numpy", **options)(function)
        warnings.warn(
            "halfstep cannot cache its compiled kernels, so every process compiles them again. "
            "Set NUMBA_CACHE_DIR to a folder that it can write to.",
            stacklevel=1,
        )
        return kernel
