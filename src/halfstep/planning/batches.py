"""Find the largest micro-batch that fits, in few plans."""

from collections.abc import Callable

from halfstep.report import Plan

_GROWTH = 8  # times at most, from one try to the next, since a plan's cost grows with its tokens


def largest_batch(plan_for: Callable[[int], Plan], limit: int, most: int = 1 << 16) -> int:
    """The largest size up to `most` whose plan has a peak within `limit`, or 0.

    The peak is nearly linear in the size, so each try is aimed by the two before it.
    """
    fits, fails, size = 0, most + 1, 1
    before: tuple[int, int] | None = None
    while fails - fits > 1:
        found = plan_for(size)
        fits, fails = (size, fails) if found.fits and found.peak <= limit else (fits, size)
        slope = 0.0 if before is None else (found.peak - before[1]) / (size - before[0])
        if slope > 0:
            aim = size + int((limit - found.peak) // slope)
        else:
            aim = (fits + fails) // 2 if before else 2
        before, size = (size, found.peak), max(fits + 1, min(aim, fails - 1, _GROWTH * size))
    return fits
