"""The command line. Each subcommand is a module with a `register` function."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from halfstep import __version__
from halfstep.cli import demo, plan, script
from halfstep.cli.terminal import CommandError, printable

__all__ = ["main"]

_COMMANDS = (demo, plan, script)
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's. Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="halfstep", description="Train a PyTorch model in less memory and time."
    )
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    try:
        try:
            options = parser.parse_args(arguments)
            return options.execute(options)
        finally:
            if isinstance(sys.stdout, io.TextIOBase):
                sys.stdout.flush()
    except CommandError as error:
        print(f"halfstep: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("halfstep: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
