"""What `from apex.amp import amp` gives: the package's own names."""

import sys
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(sys.modules[__name__.rpartition(".")[0]], name)
