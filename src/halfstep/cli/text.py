"""The text to train on: a user's file, or Python's own manual."""

import os
import unicodedata

import charset_normalizer

from halfstep.cli.terminal import CommandError

MOST_BYTES = 32 * 2**20
FEWEST_CHARACTERS = 1000
# Given every code page to choose from, charset-normalizer reads Western text as Central European.
_ENCODINGS = ["utf_8", "cp1252", *(f"utf_{n}{end}" for n in (16, 32) for end in ("", "_le", "_be"))]


def default_text() -> str:
    """The language reference behind `help()`, which comes with Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise CommandError("This Python lacks its manual (pydoc_data). Give a text file.") from None
    # Topics overlap, and a repeated paragraph could land in the held-out part too.
    paragraphs = (
        part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: str) -> str:
    """The file's text, the same whatever its encoding and line ends."""
    match = charset_normalizer.from_bytes(_read(path), cp_isolation=_ENCODINGS).best()
    if match is None or str(match).count("\0") > len(str(match)) / 50:  # zeros are valid UTF-8
        raise CommandError(
            f"'{path}' is not plain text in UTF-8, UTF-16, UTF-32 or Latin-1. Give a text file, "
            "unpacked and saved as UTF-8."
        )
    text = str(match).lstrip("\ufeff").rstrip("\x1a")  # DOS's end mark
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if not text.strip():
        raise CommandError(f"'{path}' is empty. Give a text, or no file for the built-in one.")
    if len(text) < FEWEST_CHARACTERS:
        raise CommandError(
            f"'{path}' is too short to train on. Give at least {FEWEST_CHARACTERS:,} characters; "
            f"it has {len(text)}."
        )
    return text


def _read(path: str) -> bytes:
    if os.path.isdir(path):
        raise CommandError(f"'{path}' is a folder. Give one text file.")
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)  # a pipe has no size to ask for
    except FileNotFoundError:
        raise CommandError(f"'{path}' does not exist. Check the path.") from None
    except OSError as error:
        raise CommandError(f"'{path}' cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise CommandError(f"'{path}' is larger than {MOST_BYTES // 2**20} MiB. Give a part of it.")
    return data
