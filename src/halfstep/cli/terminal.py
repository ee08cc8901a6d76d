"""Output for a terminal, or for a pipe or a file in its place."""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from halfstep.report.document import Presentable, visible

_LINES_IN_A_LOG = 10


class CommandError(Exception):
    """A mistake that the user can mend: shown as one line, without a traceback."""


class PlainConsole(Console):
    """Reads no markup in what it prints, and leaves a closed pipe to `main`."""

    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        """Rich would exit here, with its own status."""
        self.quiet = True
        raise BrokenPipeError

    def say(self, text: str = "") -> None:
        """Print one line, which may hold the user's file names."""
        self.print(printable(text))


def count(given: str) -> int:
    """The type of a flag that counts something."""
    if not given.strip().isdecimal() or int(given) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {given!r}")
    return int(given)


def show(found: Presentable) -> None:
    """As HTML in a notebook, and as text anywhere else."""
    if Console().is_jupyter:
        importlib.import_module("IPython.display").display(found)
    else:
        print("\n".join(map(printable, str(found).splitlines())))


@contextmanager
def working(first: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is being done, in a line that only a terminal shows."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda _: None
        return
    with console.status(first) as status:
        yield status.update


def printable(text: str) -> str:
    """One line without control characters, which standard output can encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible(text).encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def training_progress(console: PlainConsole, steps: int) -> Iterator[Callable[[int, float], None]]:
    """Yields a function of steps done and loss. It draws a bar, or else prints a few lines."""

    def log(done: int, loss: float) -> None:
        if done * _LINES_IN_A_LOG % steps < _LINES_IN_A_LOG:
            console.say(f"step {done}/{steps}  loss {loss:.3f}")

    if not console.is_interactive:
        yield log
        return
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    # No thread that redraws: it would take time from the steps that are being measured.
    with Progress(*columns, TimeRemainingColumn(), console=console, auto_refresh=False) as bar:
        task = bar.add_task("", total=steps)
        yield lambda done, loss: bar.update(
            task, completed=done, description=f"loss {loss:.3f}", refresh=True
        )
