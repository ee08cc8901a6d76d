"""Count what earlier passes still hold, and free it as far as a later pass needs the room.

A graph outlives its pass if backward has not reached it, as with a GAN's generator while the
discriminator is trained, or has retained it. Nothing here keeps a graph alive.

No node leads from a model's output to a loss. So what a waiting loss has saved shows only in its
own backward, and is then added to the profiles of the passes that it has waited through.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.memory import refusals, storages
from halfstep.memory.footprint import Footprint
from halfstep.memory.meter import Meter
from halfstep.memory.passes import Graph, Pass, graphs_before, nodes_of_loss, saved_in
from halfstep.memory.profiler import Profiler
from halfstep.memory.profiles import Inputs, Profile, Reach
from halfstep.memory.replay import Observer, Replayer
from halfstep.memory.untaped import Stretch

_Item = TypeVar("_Item")
_MOST_PASSES = 32  # that are looked at in each step; older ones are only counted
_MOST_WAITED = 256  # passes, through which a loss is taken to have waited


def _alive(refs: Iterable[weakref.ref[_Item]]) -> list[_Item]:
    return [item for ref in refs if (item := ref()) is not None]


class _Ended(NamedTuple):
    """The parts of a pass's graph."""

    graphs: list[weakref.ref[Graph]]
    replayers: list[weakref.ref[Replayer]]
    stretches: list[weakref.ref[Stretch]]

    def waits(self) -> bool:
        """For a backward. One that is done with a region frees it, but not the nodes."""
        return (
            any(graph.waits for graph in _alive(self.graphs))
            or not all(replayer.finished for replayer in _alive(self.replayers))
            or any(_alive(stretch.saved) for stretch in _alive(self.stretches))
        )


@dataclass
class _Backward:
    """One through which a loss may have waited, and the bytes of such losses so far."""

    profile: Profile
    order: int  # that of the next node that was to be made
    unseen: int = 0


class Leftovers:
    """The passes that have ended while some of their graph waits for another backward."""

    def __init__(self, device: torch.device) -> None:
        self._oldest, self._has_warned = Meter(device, ()), False
        self._passes: list[_Ended] = []
        self._backwards = deque[_Backward](maxlen=_MOST_WAITED)
        self._of_losses = weakref.WeakSet[UntypedStorage]()  # that a retained one has saved
        self._unseen = 0  # in the latest pass

    def refresh(self) -> bool:
        """Forget the passes that no longer wait. Returns whether any do."""
        self._passes = list(filter(_Ended.waits, self._passes))
        if not self._passes:
            self._backwards.clear()
            self._of_losses.clear()
        return bool(self._passes or self._oldest.live)

    def add(self, ended: Pass) -> None:
        """It may turn out to leave nothing."""
        self._unseen = ended.profile.unseen if ended.profile else 0
        parts = [*ended.replayers.values()], [*ended.stretches.values()]
        self._passes.append(_Ended(ended.graphs, *parts))

    def end_backward(self, profile: Profile) -> None:
        """Of a pass that has measured or followed this."""
        self._backwards.append(_Backward(profile, internals.next_creation_order()))

    def _graphs(self) -> list[Graph]:
        return [graph for ended in self._passes for graph in _alive(ended.graphs)]

    def _replayers(self) -> list[Replayer]:
        return [r for ended in self._passes for r in _alive(ended.replayers) if not r.finished]

    def _stretches(self) -> list[Stretch]:
        return [stretch for ended in self._passes for stretch in _alive(ended.stretches)]

    def _held(self, *, kept: bool) -> Iterator[UntypedStorage]:
        """What cannot be freed, and with `kept` also what can."""
        yield from self._of_losses
        yield from self._of_passes(kept=kept)

    def _of_passes(self, *, kept: bool) -> Iterator[UntypedStorage]:
        for graph in self._graphs():
            yield from _alive(graph.saved)
        for replayer in self._replayers():
            for value, holder in replayer.holders.items():
                if kept or value not in replayer.sizes:
                    yield from (storage for storage, _ in holder.usage(""))

    def _fixed_bytes(self) -> int:
        sizes = {id(storage): storage.nbytes() for storage in self._held(kept=False)}
        return sum(sizes.values()) + self._oldest.live

    def size(self, footprint: Callable[[], Footprint]) -> int:
        """For a pass that begins: the bytes that cannot be freed, and 0 only if there are none."""
        if not self.refresh():
            return 0
        if len(self._passes) > _MOST_PASSES:
            self._retire(footprint)
        return max(1, self._fixed_bytes())

    def _retire(self, footprint: Callable[[], Footprint]) -> None:
        """Or a loop that leaks a graph in each step would get ever slower."""
        if not self._has_warned:
            self._has_warned = True
            errors.warn(refusals.graphs_pile_up(len(self._passes)))
        self._passes, recent = self._passes[:-_MOST_PASSES], self._passes[-_MOST_PASSES:]
        self._shrink(0, footprint().tensors if self._stretches() else ())
        for storage in self._of_passes(kept=False):
            self._oldest.track(storage)
        self._passes = recent

    def make_room(self, current: Pass, limit: int) -> None:
        """They may keep what the pass's plan leaves, and nothing if it has none."""
        if current.inherited:
            profile, footprint, room = current.profile, current.footprint, 0
            if profile is not None:
                room = limit - footprint.headroom - profile.peak_of(current.kept, footprint)
            current.carried = self._shrink(room, footprint.tensors)

    def make_room_for_update(self, footprint: Footprint, limit: int) -> None:
        with storages.unobserved():
            self._shrink(limit - footprint.at_update - self._fixed_bytes(), footprint.tensors)

    def _shrink(self, room: int, resident: Iterable[Tensor]) -> int:
        """Free what they have kept by choice, oldest first, until it fits. Returns what stays."""
        parts: list[Replayer | Stretch] = [*self._stretches(), *self._replayers()]
        kept = sum(part.kept_bytes for part in parts)
        for part in parts:
            if kept > room and (before := part.kept_bytes):
                if isinstance(part, Stretch):
                    part.move_to_host(storages.ids_of(resident))
                else:
                    with suppress(RuntimeError):  # it was edited, which only its backward may mind
                        part.drop(part.sizes.keys())
                kept -= before - part.kept_bytes
        return kept

    def count_in(self, meter: Meter) -> None:
        """All that there is now, once the latest pass has been added."""
        for storage in self._held(kept=True):
            meter.track(storage)
        meter.live += self._unseen + self._oldest.live

    def show_to(self, observer: Observer) -> None:
        """Their replays, and to a profiler all that they hold, for as long as it lives."""
        if isinstance(observer, Profiler):
            observer.live += self._oldest.live
            for storage in self._held(kept=False):
                observer.track(storage)
        for replayer in self._replayers():
            if observer not in _alive(replayer.observers):
                replayer.observers.append(weakref.ref(observer))

    def begin_backward(
        self, current: Pass | None, loss: Tensor, retained: bool
    ) -> tuple[Inputs | None, Reach]:
        """Note which graphs will still wait after it.

        Returns the earlier calls that it goes through, as one, and what it does with its own.
        """
        earlier = self._graphs() if self.refresh() else []
        if earlier or retained:
            self._count_loss(loss, retained)
        own = [] if current is None else [ref() for ref in current.graphs]
        is_known = not earlier and (current is None or current.is_plain())  # which spares a walk
        reached = set(own) if is_known else graphs_before(loss)
        earlier = [graph for graph in earlier if graph in reached]
        for graph in filter(None, (*own, *earlier)):
            graph.waits = retained or graph not in reached
        kinds = tuple(graph.inputs.kind for graph in earlier)
        shapes = tuple(shape for graph in earlier for shape in graph.inputs.shapes)
        reach = Reach(tuple(graph in reached for graph in own), retained)
        return Inputs(kinds, shapes) if earlier else None, reach

    def _count_loss(self, loss: Tensor, retained: bool) -> None:
        known = set(self._held(kept=False))
        for node in sorted(nodes_of_loss(loss), key=internals.creation_order):
            for tensor in saved_in([node]):
                if (storage := tensor.untyped_storage()) not in known:
                    known.add(storage)
                    for backward in self._backwards:
                        is_older = internals.creation_order(node) < backward.order
                        backward.unseen += tensor.nbytes * is_older
                    if retained:
                        self._of_losses.add(storage)
        for backward in self._backwards:
            backward.profile.allow_for_unseen(backward.unseen)
