"""The blocks of a report or a diagnosis, each with a text form and an HTML form.

Blocks hold plain text. They escape it as they draw it, since it includes the user's module names.
"""

import dataclasses
import json
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import rich.table
from rich.box import Box
from rich.console import Console
from rich.text import Text

from halfstep.precision import Policy

_TEXT_WIDTH = 100
_ROWS_IN_A_TERMINAL = 25
# Only a rule under the headings, in ASCII, which every terminal and log file can encode.
_BOX = Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)

# These touch nothing outside our own element, and take the host page's text colour.
_RULES = {
    "": "font:14px/1.5 system-ui,sans-serif;max-width:960px;padding:0 12px",
    "h1": "font-size:24px;margin:0 0 .5em",
    "h2": "font-size:17px;margin:1.8em 0 .5em",
    "p": "margin:.6em 0;overflow-wrap:anywhere",
    "p.note": "opacity:.7;font-size:13px",
    "p.good": "border-left:4px solid #009e73;background:#009e7318;padding:.5em .8em",
    "p.bad": "border-left:4px solid #d9480f;background:#d9480f18;padding:.5em .8em",
    "pre": "background:#8882;padding:.8em;border-radius:4px;overflow:auto;max-height:30em",
    ".table": "overflow:auto;max-height:40em;margin:.8em 0",
    "table": "border-collapse:collapse;font-size:13px;font-variant-numeric:tabular-nums",
    "th": "position:sticky;top:0;background:Canvas;color:CanvasText;text-align:right;"
    "padding:3px 9px;box-shadow:inset 0 -1px #888;vertical-align:bottom",
    "td": "text-align:right;padding:3px 9px;border-bottom:1px solid #8883;white-space:nowrap",
    "th.word": "text-align:left",
    "td.word": "text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:9em",
    "tr.bad": "background:#d9480f28",
    "svg": "display:block;width:100%;height:auto;margin:.8em 0;font-size:12px",
    "svg text": "fill:currentColor",
    "svg .over": "fill:CanvasText;stroke:Canvas;stroke-width:3px;paint-order:stroke",
}
_STYLE = "".join(f".halfstep {selector}{{{rule}}}" for selector, rule in _RULES.items())


def module_label(name: str) -> str:
    """The root module's name is empty."""
    return name or "(the model)"


def visible(text: str) -> str:
    """One line without control characters, whatever a user has called something."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def markup(text: str) -> str:
    """Text that stays text in a page. Notebooks would read dollar signs as mathematics."""
    return escape(visible(text)).replace("$", "&#36;")


class Heading(NamedTuple):
    """A title (level 1) or the heading of a section."""

    words: str
    level: int = 2

    def text(self) -> str:
        return f"{self.words}\n{'=-'[self.level - 1] * len(self.words)}"

    def html(self) -> str:
        return f"<h{self.level}>{markup(self.words)}</h{self.level}>"


class Paragraph(NamedTuple):
    """Running text, wrapped in a terminal."""

    words: str
    tone: str = ""  # "note", "good" or "bad"

    def text(self) -> str:
        return textwrap.fill(
            visible(self.words), _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False
        )

    def html(self) -> str:
        return f'<p class="{self.tone}">{markup(self.words)}</p>'


class Code(NamedTuple):
    """Lines of Python for the user to paste."""

    lines: Sequence[str]

    def text(self) -> str:
        return "\n".join(f"    {visible(line)}" for line in self.lines)

    def html(self) -> str:
        return "<pre>" + "\n".join(map(markup, self.lines)) + "</pre>"


class Table(NamedTuple):
    """Rows of text. A page shows them all, and a terminal those of most interest."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Collection[int] = (0,)  # the columns of words; the others are figures
    marked: Collection[int] = ()  # rows at fault
    ranking: Sequence[int] = ()  # rows by interest, for a terminal, which shows only so many

    def text(self) -> str:
        order = dict.fromkeys([*self.marked, *self.ranking, *range(len(self.rows))])
        shown = sorted(list(order)[:_ROWS_IN_A_TERMINAL])
        table = rich.table.Table(
            box=_BOX, show_header=any(self.headings), show_edge=False, padding=(0, 1, 0, 0)
        )
        for i, heading in enumerate(_cells(self.headings)):
            table.add_column(heading, justify="left" if i in self.left else "right")
        for i in shown:
            table.add_row(*_cells(self.rows[i], i in self.marked))
        console = Console(width=sys.maxsize, force_terminal=False, legacy_windows=False)  # no wraps
        drawn = console.render_lines(table, pad=False)
        lines = ["".join(segment.text for segment in line).rstrip() for line in drawn]
        if hidden := len(self.rows) - len(shown):
            lines.append(f"  ... and {hidden} rows of less interest, in save(path) and to_dict()")
        return "\n".join(lines)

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


def _cells(row: Sequence[str], marked: bool = False) -> list[Text]:
    """Rich reads no markup or emoji codes in a `Text`."""
    return [Text(visible(cell)) for cell in (("! " if marked else "  ") + row[0], *row[1:])]


class Plot(NamedTuple):
    """An SVG chart. It has no text form, so it is drawn only for a page."""

    html: Callable[[], str]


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
        return f"<style>{_STYLE}</style>{self._section()}"

    def _section(self) -> str:
        body = "\n".join(block.html() for block in self._blocks())
        return f'<div class="halfstep tex2jax_ignore mathjax_ignore">\n{body}\n</div>'

    def to_dict(self) -> dict[str, Any]:
        """Every field, as strict JSON can hold it: a number that is not finite becomes None."""
        return json.loads(json.dumps(self, default=_as_json), parse_constant=lambda _: None)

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
            f"<style>:root{{color-scheme:light dark}}body>.halfstep{{margin:2em auto}}{_STYLE}"
            f"</style></head><body>\n{''.join(each._section() for each in (self, *others))}\n"
            "</body></html>\n"
        )
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")


def _as_json(value: Any) -> Any:
    """A policy is given as the code that makes it, since it may hold classes and dtypes."""
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, Policy)
    return vars(value) if is_record else repr(value)
