"""Charts with two linear axes, as inline SVG. For a logarithmic axis, pass logarithms."""

import math
from collections.abc import Iterable, Sequence

from halfstep.report.document import markup

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, SKY, GREEN, ORANGE, PINK = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7"
RED, GREY = "#d9480f", "#888"

Point = tuple[float, float]

_WIDTH, _HEIGHT = 940, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 930, 52, 272


class Chart:
    """Collects shapes in data coordinates. `across` and `up` are the ranges of the two axes."""

    def __init__(self, title: str, across: Point, up: Point) -> None:
        self._title, self._across, self._up = title, across, up
        self._parts: list[str] = []
        self._keys: dict[str, str] = {}

    def _x(self, value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * _fraction(value, self._across), 1)

    def _y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * _fraction(value, self._up), 1)

    def _path(self, points: Iterable[Point]) -> str:
        return " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)

    def _write(self, x: float, y: float, words: str, anchor: str) -> None:
        kind = "over" if _TOP <= y <= _BOTTOM and x > _LEFT else ""  # it may lie on the data
        self._parts.append(
            f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{kind}">{markup(words)}</text>'
        )

    def grid(self, levels: Iterable[tuple[float, str]]) -> None:
        """Labelled horizontal lines."""
        for level, words in levels:
            y = self._y(level)
            self._parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#8883"/>')
            self._write(_LEFT - 6, y + 4, words, "end")

    def labels(self, places: Iterable[tuple[float, str]]) -> None:
        """Labels along the horizontal axis."""
        for place, words in places:
            x = self._x(place)
            anchor = "start" if x < _LEFT + 25 else "end" if x > _RIGHT - 25 else "middle"
            self._write(x, _BOTTOM + 18, words, anchor)

    def aside(self, words: str) -> None:
        """A remark at the top right."""
        self._write(_RIGHT, 33, words, "end")

    def limit(self, level: float, words: str, colour: str) -> None:
        """A dashed horizontal line."""
        y = self._y(level)
        self._parts.append(
            f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{colour}" stroke-dasharray="6 4"/>'
        )
        self._write(_RIGHT - 4, y - 4, words, "end")

    def flag(self, place: float, words: str) -> None:
        """A vertical line that points out one place."""
        x = self._x(place)
        self._parts.append(f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="{RED}"/>')
        gap, anchor = (-5, "end") if x > _WIDTH / 2 else (5, "start")
        self._write(x + gap, _BOTTOM - 4, words, anchor)

    def area(self, lower: Sequence[Point], upper: Sequence[Point], colour: str, key: str) -> None:
        """Fill between two curves. `key` is its name in the legend."""
        self._keys[key] = colour
        outline = self._path([*upper, *reversed(lower)])
        self._parts.append(f'<polygon points="{outline}" fill="{colour}" fill-opacity=".85"/>')

    def line(self, points: Iterable[Point], colour: str, key: str = "") -> None:
        """A curve, which is thin and left out of the legend if it has no `key`."""
        self._keys[key] = colour
        self._parts.append(
            f'<polyline points="{self._path(points)}" fill="none" stroke="{colour}" '
            f'stroke-width="{2 if key else 1}"/>'
        )

    def bar(self, place: float, span: Point, colour: str, key: str, hint: str) -> None:
        """One unit wide at most. `hint` shows under the pointer."""
        self._keys[key] = colour
        unit = (_RIGHT - _LEFT) / ((self._across[1] - self._across[0]) or 1)
        width = round(min(18, max(2 if colour == RED else 0.8, 0.75 * unit)), 1)
        top, bottom = self._y(span[1]), self._y(span[0])
        self._parts.append(
            f'<rect x="{self._x(place) - width / 2:.1f}" y="{top}" width="{width}" '
            f'height="{max(2, bottom - top):.1f}" fill="{colour}">'
            f"<title>{markup(hint)}</title></rect>"
        )

    def svg(self) -> str:
        """The finished element, with its title and legend."""
        parts = [f'<text x="{_LEFT}" y="14" font-weight="600">{markup(self._title)}</text>']
        x = _LEFT
        for key in filter(None, self._keys):
            parts.append(f'<rect x="{x}" y="24" width="10" height="10" fill="{self._keys[key]}"/>')
            parts.append(f'<text x="{x + 14}" y="33">{markup(key)}</text>')
            x += 34 + round(6.4 * len(key))
        return (
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{markup(self._title)}">'
            f"{''.join((*parts, *self._parts))}</svg>"
        )


def _fraction(value: float, bounds: Point) -> float:
    return min(1, max(0, (value - bounds[0]) / ((bounds[1] - bounds[0]) or 1)))


def ticks(low: float, high: float, least: float = 0) -> list[float]:
    """About five round numbers between the two, at least `least` apart."""
    rough = max((high - low) / 6, least) or 1
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
