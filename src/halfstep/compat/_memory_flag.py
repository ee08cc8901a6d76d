"""Carry `halfstep run --memory` to every process of a program, and say if none of them used it.

This file imports only the standard library, as `_imports.py` does and for the same reason.
"""

import atexit
import contextlib
import os
import sys

SETTING = "HALFSTEP_RUN_MEMORY"
# The id of the program's first process, and a file that exists until any process uses the setting.
_UNUSED = "HALFSTEP_RUN_MEMORY_UNUSED"


def watch() -> None:
    """Called as each Python of the program starts. The first one reports as it exits."""
    if not os.environ.get(SETTING):
        return
    if _UNUSED not in os.environ:
        import tempfile  # slow, and only the first process needs it

        file, path = tempfile.mkstemp(prefix="halfstep-run-")
        os.close(file)
        os.environ[_UNUSED] = f"{os.getpid()}:{path}"
    atexit.register(_report, os.environ[SETTING], *os.environ[_UNUSED].split(":", 1))


def take() -> str | None:
    """The setting, for a caller that is about to apply it."""
    if _UNUSED in os.environ:
        _remove(os.environ[_UNUSED].partition(":")[2])
    return os.environ.get(SETTING) or None


def _report(setting: str, first_process: str, path: str) -> None:
    if first_process == str(os.getpid()) and _remove(path):
        print(
            f"halfstep: --memory {setting} did nothing, because the program gave no model to "
            "apex's amp.initialize. Without apex, call halfstep.prepare(model, optimizer, "
            f"memory={setting!r}) in the program.",
            file=sys.stderr,
        )


def _remove(path: str) -> bool:
    with contextlib.suppress(OSError):
        os.remove(path)
        return True
    return False
