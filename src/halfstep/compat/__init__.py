"""Run programs written for apex.amp, fairseq, fairscale, Lightning Lite and Paddle's operators."""

import importlib
from types import ModuleType

from halfstep.compat._imports import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    if name in ("apex", "fairscale", "fairseq", "lightning_lite", "paddle"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
