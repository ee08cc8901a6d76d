"""The text to train on: a user's file in any usual encoding, or Python's own manual."""

import codecs
import os
import unicodedata

from halfstep.cli.terminal import CommandError

MOST_BYTES = 32 * 2**20
FEWEST_CHARACTERS = 1000

_SAMPLE = 2**16  # enough characters to tell text from other data
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BOMS = (  # UTF-32's comes first, because it starts with UTF-16's
    *(("\ufeff".encode(encoding), encoding) for encoding in _WIDE_ENCODINGS),
    (codecs.BOM_UTF8, "utf-8"),
)
# cp1252 is Latin-1 with punctuation in place of most of the controls from 0x80 to 0x9f.
_CP1252 = "".join(bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(256))
_NOT_TEXT = "is not plain text. Give a text file, unpacked, in UTF-8 or UTF-16."


class _Unusable(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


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
    try:
        text = _decode(_read(path)).lstrip("\ufeff").rstrip("\x1a")  # DOS's end mark
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
        if not text.strip():
            raise _Unusable("is empty. Give a file with text, or none for the built-in text.")
        if not _looks_like_text(text):
            raise _Unusable(_NOT_TEXT)
        if len(text) < FEWEST_CHARACTERS:
            raise _Unusable(
                f"is too short to train on. Give at least {FEWEST_CHARACTERS:,} characters; "
                f"it has {len(text)}."
            )
    except _Unusable as problem:
        raise CommandError(f"'{path}' {problem}") from None
    return text


def _read(path: str) -> bytes:
    if os.path.isdir(path):
        raise _Unusable("is a folder. Give one text file.")
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)  # a pipe has no size to ask for
    except FileNotFoundError:
        raise _Unusable("does not exist. Check the path.") from None
    except OSError as error:
        raise _Unusable(f"cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise _Unusable(f"is larger than {MOST_BYTES // 2**20} MiB. Give a part of it.")
    return data


def _decode(data: bytes) -> str:
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return _strictly(data, encoding)
    # A stray zero in 8-bit text must not make it pass for UTF-16.
    as_narrow = (data[:_SAMPLE].decode(encoding, "replace") for encoding in ("utf-8", "cp1252"))
    if b"\0" in data and not any(map(_looks_like_text, as_narrow)):
        return _decode_wide(data)
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return _decode_western(data)


def _strictly(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise _Unusable(
            f"is {encoding.upper()}, but damaged in line {line}. Save it again as UTF-8."
        ) from None


def _decode_wide(data: bytes) -> str:
    """Without a BOM: in any script, only the right width and byte order show spaces and lines."""

    def gaps(encoding: str) -> int:
        start = data[:_SAMPLE].decode(encoding, "replace")
        return sum(map(start.count, " \r\n")) if _looks_like_text(start) else 0

    encoding = max(_WIDE_ENCODINGS, key=gaps)
    if not gaps(encoding):
        raise _Unusable(_NOT_TEXT)
    return _strictly(data, encoding)


def _decode_western(data: bytes) -> str:
    """Any bytes pass for Latin-1, so first rule out what it would garble."""
    text = codecs.charmap_decode(data, "strict", _CP1252)[0]  # type: ignore[arg-type]
    if not _looks_like_text(text):
        raise _Unusable(_NOT_TEXT)
    plain = len(data.decode("ascii", "ignore"))
    as_utf8 = data.decode("utf-8", "replace")
    broken = as_utf8.count("\ufffd")
    if len(as_utf8) - plain - broken > broken:
        return _strictly(data, "utf-8")
    if plain < 0.7 * len(data):
        raise _Unusable("is not in UTF-8, UTF-16, UTF-32 or Latin-1. Save it as UTF-8.")
    return text


def _looks_like_text(text: str) -> bool:
    start = text[:_SAMPLE]
    odd = sum(
        c == "\ufffd" or (unicodedata.category(c) in ("Cc", "Cn", "Co") and c not in "\t\n\f\r\x1b")
        for c in start
    )
    return odd <= 0.02 * len(start)
