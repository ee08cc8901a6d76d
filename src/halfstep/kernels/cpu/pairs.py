"""Two rows of output from three rows of taps, in four products and not six: Winograd's F(2, 3).

Each output still depends only on its own window, so zeros, infinities and outliers reach no further
than in the plain sum. But a tap's term is now a difference of others, whose fp32 rounding stays
even if the tap is zero. So a filter with a zero, such as a causal one, must not come here.
"""

from halfstep.kernels.cpu.loops import LANES, Array, loop, sweep
from halfstep.kernels.cpu.values import Value

PRODUCTS = 4
SHARED = 1  # the product that both rows add, and so the place for a bias


def spread_image(rows: Array, pairs: Value, length: Value) -> None:
    """In place, from `2 * pairs + 2` rows of that length to four for each pair."""
    for done in loop(0, pairs):
        pair = pairs - 1 - done  # last first, so that no row is written before it is read
        source, target = rows + 2 * pair * length, rows + PRODUCTS * pair * length
        for i, lanes in sweep(0, length):
            a, b, c, d = (source[i + row * length, lanes] for row in range(4))
            for row, value in enumerate((a - c, b + c, d - b, c - b)):
                target[i + row * length] = value


def spread_filter(rows: Array, length: Value) -> None:
    """In place, from three rows of whole vectors to four."""
    for i in loop(0, length, LANES):
        top, middle, bottom = (rows[i + row * length, LANES] for row in range(3))
        rows[i + length] = (top + bottom + middle) * 0.5
        rows[i + 3 * length] = (top + bottom - middle) * 0.5


def gather_sums(sums: Array, length: Value) -> None:
    """In place, from the four products of whole vectors to the upper rows and the lower."""
    for i in loop(0, length, LANES):
        upper, shared, lower, opposed = (sums[i + each * length, LANES] for each in range(PRODUCTS))
        sums[i], sums[i + length] = upper + (shared + opposed), lower + (shared - opposed)
