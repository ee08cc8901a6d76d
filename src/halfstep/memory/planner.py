"""Choose what to keep, from one pass that was measured while keeping nothing.

Keeping a value adds its bytes from the end of its region's forward to the start of its backward,
and saves the operations that only it needed. The most seconds for each byte go first.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from halfstep.memory.program import Program

_MOST_GROUPS = 32  # a region's choices, beyond which neighbours are chosen together

Plan = dict[Hashable, set[int]]  # the values that each call keeps


class Option(NamedTuple):
    """Values that are kept or dropped together."""

    values: tuple[int, ...]
    size: int
    worth: float  # seconds saved for each byte


@dataclass
class Call:
    """One call of one region in the measured pass."""

    key: Hashable
    structure: int
    sizes: dict[int, int]
    program: Program | None
    start: int  # the stretches of the pass through which what it keeps is extra
    end: int | None = None
    options: Sequence[Option] = ()
    saved: Sequence[int] | None = None  # the size of each saved tensor, if it could run untaped

    def covers(self, structure: int, sizes: dict[int, int]) -> bool:
        """Whether another call ran the same operations, on tensors that are no larger."""
        fits = all(size <= self.sizes.get(value, 0) for value, size in sizes.items())
        return fits and structure == self.structure

    def covers_untaped(self, saved: Sequence[int]) -> bool:
        """Whether another call saved as many tensors, and none that is larger."""
        mine = self.saved
        return mine is not None and len(saved) == len(mine) and all(map(operator.le, saved, mine))


def rank_options(calls: Sequence[Call]) -> None:
    """Fill in `options`. Alike calls share the work, and their best timings."""
    alike: dict[Hashable, list[Call]] = defaultdict(list)
    for call in calls:
        alike[call.structure, *call.sizes.values()].append(call)
    for group in alike.values():
        programs = [call.program for call in group if call.program is not None]
        seconds = [min(each) for each in zip(*(each.seconds for each in programs), strict=True)]
        options = _options(programs[0], group[0].sizes, seconds)
        for call in group:
            call.options, call.program = options, None


def _options(program: Program, sizes: dict[int, int], seconds: list[float]) -> list[Option]:
    """In the order in which to keep them, found by dropping the cheapest first."""
    by_producer = defaultdict(list)
    for value in sorted(sizes):  # an operation is spared only if all its results are kept
        by_producer[program.producers[value]].append(value)
    parts = list(by_producer.values())
    width = max(1, math.ceil(len(parts) / _MOST_GROUPS))
    joined = [tuple(chain(*parts[i : i + width])) for i in range(0, len(parts), width)]
    groups = {group: sum(sizes[value] for value in group) for group in joined}
    dropped: set[int] = set()
    spent = 0.0
    order: list[tuple[tuple[int, ...], int, float]] = []
    while groups:
        costs = {}
        for group in groups:
            targets = dropped.union(group)
            operations, _ = program.needed(targets, sizes.keys() - targets)
            costs[group] = sum(seconds[index] for index in operations) - spent
        cheapest = min(groups, key=lambda group: costs[group] / groups[group])
        order.append((cheapest, groups.pop(cheapest), costs[cheapest]))
        dropped.update(cheapest)
        spent += costs[cheapest]
    return _pooled(order[::-1])


def _pooled(order: list[tuple[tuple[int, ...], int, float]]) -> list[Option]:
    """Give a choice that pays off only with later ones their common worth."""
    pools: list[tuple[int, int, float]] = []  # members, bytes, seconds
    for _, size, gain in order:
        members = 1
        while pools and pools[-1][2] / pools[-1][1] < gain / size:
            before = pools.pop()
            members, size, gain = members + before[0], size + before[1], gain + before[2]
        pools.append((members, size, gain))
    worths = [gain / size for members, size, gain in pools for _ in range(members)]
    return [Option(values, size, w) for (values, size, _), w in zip(order, worths, strict=True)]


def plan(calls: Sequence[Call], peaks: Sequence[int], limit: int) -> Plan:
    """What each call keeps, so that no stretch's peak passes `limit`."""
    room = limit - np.array(peaks, dtype=np.int64)
    kept: Plan = {call.key: set() for call in calls}
    # Among equals, later regions go first: they hold their bytes for less of the pass.
    queue = sorted(
        (-option.worth, rank, -position)
        for position, call in enumerate(calls)
        for rank, option in enumerate(call.options)
    )
    for _, rank, position in queue:
        call = calls[-position]
        option, span = call.options[rank], room[call.start : call.end]
        if not len(span) or span.min() >= option.size:
            span -= option.size
            kept[call.key].update(option.values)
    return kept


def peak(calls: Sequence[Call], peaks: Sequence[int], kept: Plan) -> int:
    """The highest stretch under a plan."""
    levels = np.array(peaks, dtype=np.int64)
    for call in calls:
        levels[call.start : call.end] += sum(call.sizes[value] for value in kept.get(call.key, ()))
    return int(levels.max())
