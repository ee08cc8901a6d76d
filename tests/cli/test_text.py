import codecs
import gzip
import random
import struct
import unicodedata

import pytest

from halfstep.cli.terminal import CommandError
from halfstep.cli.text import MOST_BYTES, default_text, read_text

LATIN = "Où est la façade? Grüße aus Köln, señor.\nA second line.\n" * 30
WINDOWS = LATIN + "\u201cQuoted\u201d \u2013 for 5 \u20ac\u2026\n"
CHINESE = "一天天地玄黄宇宙洪荒日月盈昃辰宿列张寒来暑往秋收冬藏。\n" * 50
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(data):
        (tmp_path / "text").write_bytes(data)
        return read_text(str(tmp_path / "text"))

    return write_and_read


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["bare", "bom"])
@pytest.mark.parametrize("text", [WINDOWS + "\U0001f600", CHINESE], ids=["western", "chinese"])
def test_unicode_files_give_the_same_text(read, text, bom, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        assert read((bom + text.replace("\n", line_end)).encode(encoding)) == text


def test_western_code_pages_give_the_same_text(read):
    assert read(LATIN.encode("latin-1")) == LATIN
    assert read(WINDOWS.encode("cp1252")) == WINDOWS


def test_a_stray_zero_does_not_make_a_file_binary(read):
    assert read(f"a \0b{LATIN}".encode()) == f"a \0b{LATIN}"


def test_decomposed_accents_give_the_same_text(read):
    assert read(unicodedata.normalize("NFD", LATIN).encode()) == LATIN


UNUSABLE = {
    "nothing": (b"", "is empty"),
    "only a BOM": (codecs.BOM_UTF16_LE, "is empty"),
    "only spaces": (b" \r\n" * 1000, "is empty"),
    "short": (b"A few words.", "too short"),
    "noise": (random.Random(0).randbytes(5000), "not plain text"),
    "noise without zeros": (random.Random(0).randbytes(5000).replace(b"\0", b""), "not plain text"),
    "zeros": (bytes(5000), "not plain text"),
    "packed": (gzip.compress(LATIN.encode(), mtime=0), "not plain text"),
    "cut UTF-16": (LATIN.encode("utf-16")[:-1], "not plain text"),
    "small integers": (struct.pack("<2000i", *range(2000)), "not plain text"),
    "another code page": (("\u043c\u0438\u0440 " * 400).encode("cp1251"), "saved as UTF-8"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_unusable_files_are_refused_with_the_cause(read, kind):
    data, cause = UNUSABLE[kind]
    with pytest.raises(CommandError, match=cause):
        read(data)


def test_the_size_limit_is_exact(read):
    assert len(read(b"a" * MOST_BYTES)) == MOST_BYTES
    with pytest.raises(CommandError, match="larger than 32 MiB"):
        read(b"a" * (MOST_BYTES + 1))


def test_the_default_text_is_long_and_repeats_no_paragraph():
    paragraphs = [part for part in default_text().split("\n\n") if len(part) > 200]
    assert len(set(paragraphs)) == len(paragraphs) > 300
