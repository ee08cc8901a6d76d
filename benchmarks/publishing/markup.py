"""Figures as Markdown, and the marked blocks of a page that hold them."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from publishing.results import Measured, Origin

_OPENING, _CLOSING = "<!-- publish.py: ", "<!-- /publish.py -->"
_BLOCK = re.compile(rf"{re.escape(_OPENING)}(\S+) -->\n(.*?){re.escape(_CLOSING)}", re.DOTALL)


def middle(values: Iterable[float], form: str = ".2f") -> str:
    """The median. Without values, the cell is empty."""
    values = list(values)
    return _number(median(values), form) if values else ""


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median, and the range unless its ends read the same."""
    values = sorted(values)
    if not values:
        return ""
    low, high = _number(values[0], form), _number(values[-1], form)
    return low if low == high else f"{middle(values, form)} ({low} to {high})"


def _number(value: float, form: str) -> str:
    text = format(value, form)
    return text.lstrip("+-") if not text.strip("+-0.%") else text  # zero has no sign


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns hold words, and the others figures."""
    rule = ["---"] * labels + ["---:"] * (len(headings) - labels)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))


def rows_of(text: str) -> list[list[str]]:
    """The cells of the table in a text, below its headings."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines[2:]]


def provenance(runs: int, origin: Origin) -> str:
    return f"{runs} run{'s' * (runs != 1)} of source {origin.source} on {origin.machine}"


def caption(sections: dict[str, Measured | None]) -> str:
    """Where each section's figures come from. Those of one origin share a sentence."""
    groups: dict[str, list[str]] = {}
    for name, found in sections.items():
        words = provenance(len(found.runs), found.origin) if found else "not measured"
        groups.setdefault(words, []).append(f"`{name}`")
    text = " ".join(f"{', '.join(names)}: {words}." for words, names in groups.items())
    return textwrap.fill(f"<sub>{text}</sub>", 100, break_on_hyphens=False)


def rewrite(page: str, fill: Callable[[str, str], str | None]) -> str:
    """`fill` gets the name and the text of each block, and returns its new text or None."""
    blocks = len(_BLOCK.findall(page))
    if page.count(_OPENING) != blocks or page.count(_CLOSING) != blocks:
        raise ValueError(f"each line '{_OPENING}NAME -->' needs one '{_CLOSING}' after it")

    def replace(block: re.Match[str]) -> str:
        text = fill(*block.groups())
        return block[0] if text is None else f"{_OPENING}{block[1]} -->\n\n{text}\n\n{_CLOSING}"

    return _BLOCK.sub(replace, page)
