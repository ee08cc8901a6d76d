"""What a measured pass leaves, and the choice of the one that a later pass follows."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from halfstep.memory import planner
from halfstep.memory.footprint import Footprint

Shapes = tuple[tuple[int, ...], ...]

_MOST_PROFILES = 64
_GROWTH = 16  # leftovers that grow get room for one such part more, so that a plan lasts a while
_SEARCH = 16  # passes that are measured at most, to meet an order of calls that keeps coming


class Inputs(NamedTuple):
    """Of one forward call, or of something that counts as one."""

    kind: Hashable  # what is called, and after a first call which arguments need gradients
    shapes: Shapes


class Reach(NamedTuple):
    """What a backward does with the graphs of its pass."""

    calls: tuple[bool, ...]  # whether it gets to each
    retains: bool

    @property
    def leaves_some(self) -> bool:
        return self.retains or not all(self.calls)

    def covers(self, other: "Reach") -> bool:
        """Whether another frees each graph as early, and goes through no other."""
        return other.calls == self.calls[: len(other.calls)] and other.retains <= self.retains


@dataclass(eq=False)
class Profile:
    """The measurement of one pass, and the plans that were made from it."""

    inputs: list[Inputs]  # of each forward call
    inherited: int  # the size of the leftovers that its peaks allow for
    reach: Reach
    calls: dict[Any, planner.Call]  # by region, and the number of its call
    with_gradients: list[int]
    without_gradients: list[int]
    loss_bytes: int  # what is saved for backward after the last forward call
    loss_stretch: int
    plans: dict[tuple[bool, int], planner.Plan] = field(default_factory=dict)
    unseen: int = 0  # of its peaks: what waiting losses had saved, as later passes have found
    followed: int = 0  # by so many passes, from start to end

    @cached_property
    def droppable(self) -> int:
        """The bytes that a plan can keep at most."""
        return sum(sum(call.sizes.values()) for call in self.calls.values())

    @cached_property
    def volume(self) -> int:
        """Of its first call."""
        return volume(self.inputs[0].shapes)

    def is_kept_whole(self, key: Hashable, kept: planner.Plan) -> bool:
        """Whether a plan replays nothing of this call."""
        return len(kept[key]) == len(self.calls[key].sizes)

    def covers(self, call: int, inputs: Inputs) -> bool:
        """Whether this forward call is of the same kind, and no input is larger than it was."""
        if call >= len(self.inputs):
            return False
        kind, shapes = self.inputs[call]
        return (kind, len(shapes)) == (inputs.kind, len(inputs.shapes)) and all(
            len(new) == len(old) and all(a <= b for a, b in zip(new, old, strict=True))
            for new, old in zip(inputs.shapes, shapes, strict=True)
        )

    def serves(self, calls: Sequence[Inputs], inherited: int) -> bool:
        """A pass that begins with these calls, and with leftovers or without."""
        alike = bool(inherited) == bool(self.inherited)
        return alike and all(self.covers(*each) for each in enumerate(calls))

    def peaks(self, footprint: Footprint) -> tuple[int, list[int]]:
        """The bytes that are there all through the pass, and the peaks on top of them."""
        peaks = self.without_gradients if footprint.has_all_gradients else self.with_gradients
        return footprint.fixed, peaks

    def plan(self, footprint: Footprint, limit: int) -> planner.Plan:
        """What each call keeps."""
        fixed, peaks = self.peaks(footprint)
        fixed += footprint.headroom
        key = footprint.accumulating, fixed
        if key not in self.plans:
            if len(self.plans) > 4:
                self.plans.clear()
            self.plans[key] = planner.plan([*self.calls.values()], peaks, limit - fixed)
        return self.plans[key]

    def peak_of(self, kept: planner.Plan, footprint: Footprint) -> int:
        """What a plan expects, up to the end of backward."""
        fixed, peaks = self.peaks(footprint)
        return fixed + planner.peak([*self.calls.values()], peaks, kept)

    def grow_loss(self, loss_bytes: int) -> None:
        """Its backward holds two gradients beside each tensor that it has saved."""
        for peaks in (self.with_gradients, self.without_gradients):
            peaks[self.loss_stretch] += 3 * (loss_bytes - self.loss_bytes)
        self.loss_bytes = loss_bytes
        self.plans.clear()

    def allow_for_unseen(self, unseen: int) -> None:
        if unseen > self.unseen:
            self._raise_peaks(unseen - self.unseen)
            self.unseen = unseen

    def allow_for_inherited(self, inherited: int, footprint: Footprint, limit: int) -> bool:
        """Returns whether they fit. If not, only a new measurement may refuse the pass."""
        if inherited > self.inherited:
            more = inherited - self.inherited + inherited // _GROWTH
            if self.least(footprint) + more > limit:
                return False
            self._raise_peaks(more)
            self.inherited += more
        return True

    def _raise_peaks(self, more: int) -> None:
        for peaks in (self.with_gradients, self.without_gradients):
            peaks[:] = [peak + more for peak in peaks]
        self.plans.clear()

    def least(self, footprint: Footprint) -> int:
        """The smallest budget that the step fits."""
        fixed, peaks = self.peaks(footprint)
        return max(fixed + max(peaks), footprint.at_update)


class Profiles:
    """Those of one budget.

    Passes that begin alike may go on in different ways, as a GAN's do. One that leaves its profile
    is past measuring, and the next may be of the old sort again. So if that happens twice, all are
    measured until its sort comes round.
    """

    def __init__(self) -> None:
        self._profiles: list[Profile] = []
        self._misses = Counter[tuple[Hashable, ...]]()  # by the kinds of a pass's calls
        self._wanted: tuple[Hashable, ...] = ()
        self._tries_left = 0

    def __iter__(self) -> Iterator[Profile]:
        return iter(self._profiles)

    def add(self, profile: Profile) -> None:
        self._profiles = [*self._profiles[1 - _MOST_PROFILES :], profile]
        kinds = _kinds(profile.inputs)
        self._tries_left -= self._is_searching(kinds[0])
        for met in [each for each in self._misses if each == kinds[: len(each)]]:
            del self._misses[met]

    def remove(self, profile: Profile | None) -> None:
        self._profiles = [each for each in self._profiles if each is not profile]

    def serving(self, calls: Sequence[Inputs], inherited: int) -> Profile | None:
        """The smallest for a pass that has made these calls, and has leftovers of this size."""
        if len(calls) == 1 and self._is_searching(calls[0].kind):
            return None
        fitting = (each for each in self._profiles if each.serves(calls, inherited))
        return min(fitting, key=lambda p: (p.volume, abs(p.inherited - inherited)), default=None)

    def note_miss(self, calls: Sequence[Inputs]) -> None:
        """A pass has found no profile for its latest call."""
        self._misses[kinds := _kinds(calls)] += 1
        if self._misses[kinds] == 2:
            self._wanted, self._tries_left = kinds, _SEARCH

    def _is_searching(self, first: Hashable) -> bool:
        return self._tries_left > 0 and self._wanted in self._misses and self._wanted[0] == first


def _kinds(calls: Sequence[Inputs]) -> tuple[Hashable, ...]:
    return tuple(each.kind for each in calls)


def volume(shapes: Shapes) -> int:
    return max((math.prod(shape) for shape in shapes), default=0)
