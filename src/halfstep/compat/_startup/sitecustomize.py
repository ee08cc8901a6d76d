"""Install the old import paths in a Python that `halfstep run` starts, and in its children."""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if importlib.util.find_spec("halfstep") is not None:  # a child may be another installation
        source = os.path.join(os.path.dirname(here), "_imports.py")
        spec = importlib.util.spec_from_file_location("_halfstep_imports", source)
        assert spec is not None and spec.loader is not None
        imports = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(imports)
        imports.install()
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)  # the one that this file was hiding


if __name__ == "sitecustomize":
    _start()
