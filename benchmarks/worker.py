"""The process in which publish.py has one thing measured.

    python benchmarks/worker.py MODULE.FUNCTION KEYWORDS_AS_JSON RESULT_FILE

It imports nothing of torch itself, since the simulated device must start first.
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path


def apex_peak(flags: list[str], set_up: str) -> float:
    """MiB. That program imports apex, so it runs only under `halfstep run`."""
    script = Path(__file__).with_name("apex_memory.py")
    command = [sys.executable, "-m", "halfstep", "run", *flags, script, set_up]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(table.splitlines()[-1].split("|")[2])


if __name__ == "__main__":
    name, keywords, result = sys.argv[1:]
    module, _, function = name.partition(".")
    found = getattr(importlib.import_module(module), function)(**json.loads(keywords))
    Path(result).write_text(json.dumps(found))
