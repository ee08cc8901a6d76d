"""Choose what leaves memory, from sizes alone.

What would move the most bytes for its size stays first. Whatever leaves passes through a *window*:
room for the block that computes, and for those that are on their way.
"""

import enum
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

_LARGEST_TRIED = 3  # blocks; keeping an embedding or a head can shrink the window by its own size
_PLAY, _FOR_SLICES = 8 << 20, 32 << 20  # bytes of a window, at most
_GOLDEN = 0.6180339887  # spreads the blocks that stay, so that the link always has work


class Kind(enum.Enum):
    """A part of a parameter's state. They are listed in the order in which they stay."""

    WEIGHT = "trained weights"
    STATE = "masters and optimizer state"
    GRADIENT = "gradients"
    FROZEN = "frozen weights"


class Item(NamedTuple):
    """Something that may leave."""

    owner: Hashable
    kind: Kind
    size: int
    blocks: tuple[int, ...] = ()  # that use it in a pass
    borrowed: bool = False  # whether it lies in a checkpoint's file already
    shelved: bool = False  # whether it can wait as a CPU tensor, though it is a GPU's
    first: int = 0  # the bytes of a gradient before a second pass widens it, if one does

    @property
    def key(self) -> tuple[Hashable, Kind]:
        return self.owner, self.kind

    def is_written_once(self, passes: int) -> bool:
        return self.kind is Kind.GRADIENT and passes == len(self.blocks) == 1

    def traffic(self, passes: int) -> tuple[int, int]:
        """The bytes that a step reads and writes if it leaves."""
        uses = 2 * passes * len(self.blocks)
        terms = passes * len(self.blocks)
        reads, writes = {
            Kind.WEIGHT: (uses + 1, 1),
            Kind.STATE: (1, 1),
            Kind.GRADIENT: (terms + (terms > 1), terms),  # a sum is read again for its norm
            Kind.FROZEN: (uses, 0),
        }[self.kind]
        return reads * self.size, writes * self.size


class Demand(NamedTuple):
    """All that a placement follows from, but for the room."""

    items: tuple[Item, ...]
    spans: tuple[int, ...]  # for each block: how many in a row its backward needs at once
    passes: int = 1  # of a step
    in_flight: int = 1  # blocks that are on their way, beside the one that computes

    def outline(self) -> tuple[object, ...]:
        """For comparing: `==` on the owners themselves would compare their values."""
        return [(id(item.owner), *item[1:]) for item in self.items], *self[1:]


class Placement(NamedTuple):
    """What leaves, and what follows from that. All figures are bytes.

    Attributes:
        away: The keys of the items that leave.
        sizes: Of those, by kind.
        stored: The same, without what lies in a checkpoint.
        written_once: The owners of the gradients that are complete when they leave.
        final: The size of those gradients.
        shelved: The frozen weights that wait as CPU tensors, each with the bytes that are stored.
        needed: The memory for the items that stay, and for the window.
        read: By one step, at most. So is `written`.
    """

    away: frozenset[tuple[Hashable, Kind]] = frozenset()
    sizes: Mapping[Kind, int] = Counter()
    stored: Mapping[Kind, int] = Counter()
    window: int = 0
    needed: int = 0
    read: int = 0
    written: int = 0
    written_once: frozenset[Hashable] = frozenset()
    final: int = 0
    shelved: Mapping[Hashable, int] = Counter()


def place(demand: Demand, room: int | None) -> Placement:
    """What moves least within `room`. If nothing fits, or with None, what needs least memory."""
    by_size = [block for block, _ in _costs(demand.items).most_common(_LARGEST_TRIED)]
    found = [_placement(demand, [])]
    for count in range(len(by_size) + 1):
        staying = set(by_size[:count])
        leaving = [item for item in demand.items if staying.isdisjoint(item.blocks)]
        found.append(least := _placement(demand, leaving))
        if room is not None and least.needed < room:
            found.append(_placement(demand, _beyond(leaving, room - least.needed)))
    if fitting := [each for each in found if room is not None and each.needed <= room]:
        return min(fitting, key=lambda each: each.read + 2 * each.written)
    return min(found, key=lambda each: (each.needed, each.read))


def _beyond(items: Sequence[Item], spare: int) -> list[Item]:
    """Those for which `spare` bytes have no room."""
    kinds, leaving = list(Kind), []

    def rank(item: Item) -> tuple[int, float]:
        return kinds.index(item.kind), sum(item.blocks[:1]) * _GOLDEN % 1

    for item in sorted(items, key=rank):
        if item.size <= spare:
            spare -= item.size
        else:
            leaving.append(item)
    return leaving


def _placement(demand: Demand, away: Sequence[Item]) -> Placement:
    sizes, stored = Counter[Kind](), Counter[Kind]()
    for item in away:
        sizes[item.kind] += item.size
        stored[item.kind] += 0 if item.borrowed else item.size + item.first
    window, traffic = _window(demand, away), [item.traffic(demand.passes) for item in away]
    needed = sum(item.size for item in demand.items) - sizes.total() + window
    read, written = (sum(each[column] for each in traffic) for column in (0, 1))
    keys = frozenset(item.key for item in away)
    once = {item.owner: item.size for item in away if item.is_written_once(demand.passes)}
    final = frozenset(once), sum(once.values())
    shelved = {item.owner: 0 if item.borrowed else item.size for item in away if item.shelved}
    return Placement(keys, sizes, stored, window, needed, read, written, *final, shelved)


def _costs(away: Iterable[Item]) -> Counter[int]:
    """The bytes that each block's backward brings into memory."""
    costs = Counter[int]()
    for item in away:
        for block in item.blocks:
            costs[block] += item.size
    return costs


def _window(demand: Demand, away: Sequence[Item]) -> int:
    """The largest block, or the usual one with those on their way. The update uses it too."""
    costs = _costs(away)
    needs = [
        sum(costs[each] for each in range(block + 1 - demand.spans[block], block + 1))
        for block in costs
    ]
    usual, seen = 0, 0
    for usual in sorted(costs.values()):  # the median by bytes
        if (seen := seen + usual) * 2 >= costs.total():
            break
    ahead = usual * (max((demand.spans[block] for block in costs), default=1) + demand.in_flight)
    state = [item.size for item in away if item.kind is Kind.STATE]
    slices = min(2 * max(state, default=0), sum(state) // 4, _FOR_SLICES)
    window = max([*needs, min(ahead, costs.total()), slices])
    # Copies that are leaving need some play. A mapped file is only ever read ahead.
    return window + min(_PLAY, window // 4) * (demand.in_flight > 1)
