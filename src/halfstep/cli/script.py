"""`halfstep run`: an unedited program, with the old import paths installed.

This process becomes a plain `python SCRIPT`, so arguments, `__main__`, tracebacks, signals and the
exit status are Python's own. A `sitecustomize` on PYTHONPATH installs the paths there, and in every
Python that it starts.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from halfstep.cli.terminal import CommandError
from halfstep.compat import _memory_flag, _startup
from halfstep.memory.attachment import read_setting


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a program written for apex, fairseq, fairscale or Lightning Lite",
        description="Run a Python program after halfstep.compat.install().",
        usage="halfstep run [-h] [--memory SIZE] (SCRIPT | -m MODULE) [ARGS ...]",
    )
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="recompute activations in the models that amp.initialize is given: 'min', or a budget "
        "for the whole step such as 6GiB or 80%%",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="and its arguments")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise CommandError("name a program: halfstep run SCRIPT, or halfstep run -m MODULE")
    if not options.is_module and not os.path.exists(program[0]):
        raise CommandError(f"cannot run {program[0]!r}: no such file. For a module, use -m.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise CommandError("run needs PYTHONPATH and site: start Python without -E, -I and -S")
    paths = [str(Path(_startup.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if options.memory is not None:
        environment[_memory_flag.SETTING] = _checked_size(options.memory)
    command = [sys.executable, *_python_options(), "-m" if options.is_module else "--", *program]
    if sys.platform == "win32":  # where exec would return to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)


def _checked_size(given: str) -> str:
    """Empty for "none". A share stays one, since only the program knows its device."""
    try:
        return "" if read_setting(given, torch.device("cpu")) is None else given
    except ValueError as error:
        raise CommandError(f"--{str(error).replace('None, ', '')}") from None


def _python_options() -> list[str]:
    """Those before `-m halfstep`, such as the `-u` that torchrun adds."""
    start = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return start[:-2] if start[-2:] == ["-m", "halfstep"] else []
