"""A few kinds of block, each with a text form and an HTML form. All their content is plain text."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Callable, Collection, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len

from halfstep.precision import Policy
from halfstep.report.style import STYLE
from halfstep.report.wording import visible

_TEXT_WIDTH = 100
_ROWS_IN_A_TERMINAL = 25


def markup(text: str) -> str:
    """Text that stays text in a page. Notebooks would read dollar signs as mathematics."""
    return escape(visible(text)).replace("$", "&#36;")


class Heading(NamedTuple):
    words: str
    level: int = 2

    def text(self) -> str:
        return f"{self.words}\n{'=-'[self.level - 1] * len(self.words)}"

    def html(self) -> str:
        return f"<h{self.level}>{markup(self.words)}</h{self.level}>"


class Paragraph(NamedTuple):
    words: str
    tone: str = ""  # "note", "good" or "bad"

    def text(self) -> str:
        return textwrap.fill(
            visible(self.words), _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False
        )

    def html(self) -> str:
        return f'<p class="{self.tone}">{markup(self.words)}</p>'


class Code(NamedTuple):
    lines: Sequence[str]

    def text(self) -> str:
        return "\n".join(f"    {visible(line)}" for line in self.lines)

    def html(self) -> str:
        return "<pre>" + "\n".join(map(markup, self.lines)) + "</pre>"


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Collection[int] = (0,)  # the columns of words; the others are figures
    marked: Collection[int] = ()  # rows at fault
    ranking: Sequence[int] = ()  # rows by interest, for a terminal, which shows only so many

    def text(self) -> str:
        order = dict.fromkeys([*self.marked, *self.ranking, *range(len(self.rows))])
        shown = sorted(list(order)[:_ROWS_IN_A_TERMINAL])
        grid = [[*map(visible, row)] for row in (self.headings, *(self.rows[i] for i in shown))]
        widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        lines = []
        for row, index in zip(grid, [None, None, *shown], strict=True):
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            cells = [c + gaps[i] if i in self.left else gaps[i] + c for i, c in enumerate(row)]
            lines.append(("! " if index in self.marked else "  ") + "  ".join(cells).rstrip())
        if hidden := len(self.rows) - len(shown):
            lines.append(f"  ... and {hidden} rows of less interest, in save(path) and to_dict()")
        return "\n".join(lines if any(self.headings) else lines[2:])

    def html(self) -> str:
        def line(tag: str, row: Sequence[str], marked: bool = False) -> str:
            cells = (
                f'<{tag} class="{"word" if i in self.left else ""}">{markup(cell)}</{tag}>'
                for i, cell in enumerate(row)
            )
            return f'<tr class="{"bad" if marked else ""}">{"".join(cells)}</tr>'

        head = f"<thead>{line('th', self.headings)}</thead>" if any(self.headings) else ""
        # Rows at fault also lead a long table, where nobody has to scroll for them.
        leading = self.marked if len(self.rows) > _ROWS_IN_A_TERMINAL else ()
        order = [*leading, *range(len(self.rows))]
        body = "\n".join(line("td", self.rows[i], i in self.marked) for i in order)
        return f'<div class="table"><table>{head}<tbody>{body}</tbody></table></div>'


class Plot(NamedTuple):
    draw: Callable[[], str]  # SVG

    def html(self) -> str:
        return self.draw()


Block = Heading | Paragraph | Code | Table | Plot


class Presentable:
    """A dataclass that shows itself in a terminal, a notebook, a page and a logger."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        blocks = [block for block in self._blocks() if not isinstance(block, Plot)]
        return "\n\n".join(
            block.text()
            for block, following in zip(blocks, [*blocks[1:], None], strict=True)
            if not (isinstance(block, Heading) and isinstance(following, Heading))  # only of plots
        )

    def _repr_html_(self) -> str:
        return f"<style>{STYLE}</style>{self._section()}"

    def _section(self) -> str:
        body = "\n".join(block.html() for block in self._blocks())
        return f'<div class="halfstep tex2jax_ignore mathjax_ignore">\n{body}\n</div>'

    def to_dict(self) -> dict[str, Any]:
        """Every field, as strict JSON can hold it: a number that is not finite becomes None."""
        return _plain(self)

    def save(self, path: str | os.PathLike[str], *others: "Presentable") -> None:
        """Write one HTML page that needs no other file. `others` follow on the same page."""
        for other in others:
            if not isinstance(other, Presentable):
                raise TypeError(
                    f"Only a Report or a Diagnosis can share the page, not {type(other).__name__}."
                )
        page = (
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>halfstep {type(self).__name__.lower()}</title>\n"
            f"<style>:root{{color-scheme:light dark}}body>.halfstep{{margin:2em auto}}{STYLE}"
            f"</style></head><body>\n{''.join(each._section() for each in (self, *others))}\n"
            "</body></html>\n"
        )
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, Policy):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return value if isinstance(value, str | int | None) else repr(value)
