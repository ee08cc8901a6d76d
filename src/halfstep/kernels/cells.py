"""One step of an LSTM and of a GRU, apart from its two products.

The formulas serve tensors and the CPU kernel's vectors alike: `using` has their `sigmoid` and
`tanh`. `driven` is the product with the input and `fed` that with the hidden state, a value for
each gate, in torch's order. A step keeps `KEPT` values. The next state follows from those and the
last state without a product, so backward can make the states again.
"""

from collections.abc import Sequence
from typing import Any, Protocol

KEPT = 4
Values = Sequence[Any]


class Cell(Protocol):
    """The hidden state is the first of a state's `parts`."""

    gates: int
    parts: int
    sums_alike: bool  # whether `driven` and `fed` have the same gradient

    def activate(self, driven: Values, fed: Values, using: Any) -> Values:
        """The values to keep."""

    def advance(self, kept: Values, state: Values, using: Any) -> Values:
        """The next state."""

    def differentiate(
        self, kept: Values, state: Values, d_next: Values, using: Any
    ) -> tuple[Values, Values, Values]:
        """The gradients of `driven`, of `fed`, and of the state except through `fed`."""


class _Lstm:
    """Keeps the input, forget, cell and output gates."""

    gates, parts, sums_alike = 4, 2, True

    def activate(self, driven: Values, fed: Values, using: Any) -> Values:
        i, f, g, o = (a + b for a, b in zip(driven, fed, strict=True))
        return using.sigmoid(i), using.sigmoid(f), using.tanh(g), using.sigmoid(o)

    def advance(self, kept: Values, state: Values, using: Any) -> Values:
        i, f, g, o = kept
        cell = f * state[1] + i * g
        return o * using.tanh(cell), cell

    def differentiate(
        self, kept: Values, state: Values, d_next: Values, using: Any
    ) -> tuple[Values, Values, Values]:
        (i, f, g, o), (d_hidden, d_cell) = kept, d_next
        squashed = using.tanh(f * state[1] + i * g)
        d_cell = d_cell + d_hidden * o * (1 - squashed * squashed)
        slopes = (
            d_cell * g * (i * (1 - i)),
            d_cell * state[1] * (f * (1 - f)),
            d_cell * i * (1 - g * g),
            d_hidden * squashed * (o * (1 - o)),
        )
        return slopes, slopes, (0, d_cell * f)


class _Gru:
    """Keeps the reset, update and new gates, and what the hidden state fed to the last."""

    gates, parts, sums_alike = 3, 1, False

    def activate(self, driven: Values, fed: Values, using: Any) -> Values:
        r, z = using.sigmoid(driven[0] + fed[0]), using.sigmoid(driven[1] + fed[1])
        return r, z, using.tanh(driven[2] + r * fed[2]), fed[2]

    def advance(self, kept: Values, state: Values, using: Any) -> Values:
        _, z, n, _ = kept
        return ((state[0] - n) * z + n,)

    def differentiate(
        self, kept: Values, state: Values, d_next: Values, using: Any
    ) -> tuple[Values, Values, Values]:
        (r, z, n, fed), (d_hidden,) = kept, d_next
        d_n = d_hidden * (1 - z) * (1 - n * n)
        d_r, d_z = d_n * fed * (r * (1 - r)), d_hidden * (state[0] - n) * (z * (1 - z))
        return (d_r, d_z, d_n), (d_r, d_z, d_n * r), (d_hidden * z,)


CELLS: dict[str, Cell] = {"lstm": _Lstm(), "gru": _Gru()}  # by the names of torch's functions
