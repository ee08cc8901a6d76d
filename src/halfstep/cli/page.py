"""The page that `halfstep demo --report` writes."""

import os
from pathlib import Path
from typing import Any

import halfstep
from halfstep.cli.comparison import BATCH_SIZE
from halfstep.cli.language import Corpus, next_byte_loss
from halfstep.cli.terminal import CommandError


def check(path: str, text_file: str | None) -> None:
    """Before the training, so that nobody waits a minute to be refused."""
    target = Path(path).expanduser()
    try:
        if target.is_dir() or path.endswith(("/", os.sep)):
            raise CommandError(f"--report {path!r} is a folder. Give a file, such as report.html.")
        if text_file and target.exists() and target.samefile(Path(text_file).expanduser()):
            raise CommandError(f"--report {path!r} would overwrite the text. Give another name.")
        nearest = next(each for each in (target, *target.absolute().parents) if each.exists())
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    if nearest != target and not nearest.is_dir():
        raise _unwritable(path, f"{str(nearest)!r} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise _unwritable(path, "permission denied")


def write(path: str, trainer: Any, corpus: Corpus) -> None:
    model, batch = trainer.model, corpus.batch(0, BATCH_SIZE)
    diagnosis = halfstep.diagnose(model, lambda: next_byte_loss(model, batch))
    try:
        trainer.run.report().save(path, diagnosis)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def _unwritable(path: str, reason: str | None) -> CommandError:
    return CommandError(f"The report cannot be written to {path!r}: {reason}. Give another place.")
