"""Install the old import paths in a Python that `halfstep run` starts, and in its children."""

import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str) -> ModuleType:
    """A file of `halfstep.compat` by itself, since importing the package would import torch."""
    source = os.path.join(os.path.dirname(_HERE), f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"_halfstep{name}", source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if importlib.util.find_spec("halfstep") is not None:  # a child may be another installation
        _load("_imports").install()
        _load("_memory_flag").watch()
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)  # the one that this file was hiding


if __name__ == "sitecustomize":
    _start()
