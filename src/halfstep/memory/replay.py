"""What autograd holds in place of a saved tensor, and the replay that gets the tensor back."""

import threading
import weakref
from collections.abc import Container, Iterable, Set
from typing import Protocol

from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.internals.likeness import Original, resembling, running_function
from halfstep.internals.replays import below_autograd, saved_version
from halfstep.memory import storages
from halfstep.memory.program import Program
from halfstep.memory.schedule import Schedule, Values, storage_of, tensor_of
from halfstep.memory.storages import Holder
from halfstep.memory.verifier import Analysis, Freed, Verifier

Storages = dict[int, UntypedStorage]  # by value


class Saved:
    """One tensor saved for backward. It holds the tensor until a holder or a replay takes over."""

    # Defaults, since there is one of these for every saved tensor and most never change them.
    shared = False  # with an inner region, which asks for it more than once
    reason = "not replayable"  # why the tensor is kept, while it is
    original: Original | None = None
    holder: Holder | None = None
    replayer: "Replayer | None" = None
    replayed: Tensor | None = None
    lent: weakref.ref[UntypedStorage] | None = None
    layout: storages.Layout

    def __init__(self, detached: Tensor, region: str) -> None:
        """An output that was not detached would make a cycle with its node."""
        self.tensor: Tensor | None = detached
        self.version, self.region = saved_version(detached), region

    def keep(self, reason: str) -> "Saved":
        """Note why no replay will take over."""
        self.reason = reason
        return self

    def give_up(self, holder: Holder | None = None) -> None:
        """Free the tensor, and rely on the holder, or else on the replayer."""
        tensor = self.tensor
        if tensor is not None and saved_version(tensor) == self.version:  # else it will raise
            self.layout = storages.layout_of(tensor)
            self.tensor, self.holder = None, holder

    @internals.never_compiled
    def unpack(self) -> Tensor:
        """The tensor, for autograd's unpack hook."""
        tensor = self._get()
        function = None if self.original is None else running_function()
        if function is None or function.__module__.startswith("halfstep."):
            return tensor
        with storages.unobserved():
            return resembling(tensor, self.original)  # type: ignore[arg-type]

    def _get(self) -> Tensor:
        replayer, tensor = self.replayer, self.replayed
        if replayer is not None and not replayer.finished:
            tensor = replayer.fetch(self)
        if tensor is not None:
            return tensor
        if self.holder is not None:
            with storages.unobserved():
                return storages.view(self.holder.load(), self.layout)
        assert self.tensor is not None
        with internals.disable_function_modes():
            if internals.version(self.tensor) != self.version:
                raise errors.edited(self.region, self.tensor.shape)
        return self.tensor

    @internals.never_compiled
    def load(self) -> UntypedStorage:
        """As the `Holder` of an inner region's input."""
        return self._get().untyped_storage()

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        """Nothing, as the `Holder` of an inner region's input: it counts for the outer region."""
        return []


class Observer(Protocol):
    """Is told of replays, to count their memory."""

    def before_replay(self, replayer: "Replayer") -> None: ...

    def during_replay(self, replayer: "Replayer", alive: Storages, scratch: int) -> None: ...


class Replayer:
    """Owns the program of one call of a region. Only its `Saved` keep it alive.

    Attributes:
        structure: A hash that is equal for calls that differ only in sizes.
        holders: By value, all that a replay may start from.
        reasons: For some of those values, why they cannot be dropped.
        sizes: The bytes of each value that can be dropped.
        finished: Whether all that is still wanted has been handed out, for good.
    """

    def __init__(
        self,
        region: str,
        program: Program,
        verifier: Verifier,
        analysis: Analysis,
        holders: dict[int, storages.Resident],
        freed: dict[int, Freed],
        users: dict[int, list[Saved]],
        reasons: dict[int, str],
    ) -> None:
        self.region, self.program, self.structure = region, program, analysis.structure
        self.holders: dict[int, Holder] = {**holders}
        self.reasons, self._verifier, self._analysis = reasons, verifier, analysis
        self.sizes = {value: (freed.get(value) or holders[value]).nbytes for value in users}
        self._freed = freed
        self.dropped: frozenset[int] = frozenset()
        self.observers: list[weakref.ref[Observer]] = []
        self.finished = self._started = False
        self._users = [(v, weakref.ref(saved)) for v, group in users.items() for saved in group]
        self._checksums: dict[int, int | Tensor] = {}
        self._schedule: Schedule | None = None
        self._lock = threading.RLock()  # each device runs backward on a thread of its own
        for group in users.values():
            for saved in group:
                saved.replayer = self

    def users(self, values: Container[int]) -> list[Saved]:
        """The saved tensors that view these values, and that autograd still has."""
        return [saved for value, ref in self._users if value in values and (saved := ref())]

    @property
    def kept_bytes(self) -> int:
        """Of the values that could still be dropped."""
        return sum(size for value, size in self.sizes.items() if value not in self.dropped)

    def drop(self, values: Set[int]) -> None:
        """Free these; they will be replayed. Not possible in a backward that has come this far.

        The first call also drops what the verification has freed.
        """
        freed, self._freed = self._freed, {}
        values = ((self.sizes.keys() & values) - self.dropped).union(freed)
        if not values or self.finished or (self._started and internals.in_backward()):
            return
        originals = {value: self.holders[value].load() for value in values.difference(freed)}
        for value in originals:
            del self.holders[value]
        earlier, self.dropped = self.dropped, self.dropped.union(values)
        schedule = self._analysis.schedule(self.program, self.dropped, self.holders)
        checked = self.program.last_results(schedule.order, values) if earlier else schedule.checked
        if self._analysis.wary:
            checked = self.program.first_results(values)
        self._schedule = schedule
        for value in checked:
            self._checksums[value] = (
                freed[value].checksum
                if value in freed
                else self._verifier.checksum(originals[value])
            )
        for saved in self.users(values):
            saved.give_up()

    def fetch(self, saved: Saved) -> Tensor | None:
        """The replayed tensor; None if `saved` has been kept."""
        with self._lock, storages.unobserved():
            in_backward = internals.in_backward()
            retained = not in_backward or internals.graph_is_retained()
            wants = saved.tensor is None and saved.holder is None
            tensor = saved.replayed
            if tensor is None and saved.lent is not None and (lent := saved.lent()) is not None:
                tensor = storages.view(lent, saved.layout)
            if (wants and tensor is None) or (not self._started and in_backward):
                self._replay(retained)
                tensor = saved.replayed
                if not in_backward:
                    self._forget()
                elif retained:
                    internals.after_backward(self._forget)
            if retained and tensor is not None and not saved.shared:
                saved.replayed, saved.lent = None, weakref.ref(tensor.untyped_storage())
            return tensor

    def _replay(self, retained: bool) -> None:
        observers = [observer for ref in self.observers if (observer := ref())]
        for observer in observers:
            observer.before_replay(self)

        def inspect(_: int, alive: Values, scratch: int) -> None:
            found = {value: storage_of(each) for value, each in alive.items()}
            for observer in observers:
                observer.during_replay(self, found, scratch)

        # All that was dropped, even what autograd has let go: its checksum may speak for the rest.
        if self._schedule is not None:
            made: Values = {value: _start(self.holders[value]) for value in self._schedule.starts}
            with internals.outside_vmap(), below_autograd():
                self._schedule.run(self.program, made, inspect if observers else None)
                self._verifier.compare(self.region, self._checksums, made)
                for value, ref in self._users:
                    if value in made and (saved := ref()) is not None and saved.tensor is None:
                        saved.replayed = tensor_of(made, value, saved.layout)
        self._started = True
        if not retained:
            self.holders, self.program, self._checksums = {}, Program(), {}
            self.finished = True

    def _forget(self) -> None:
        """What a retained graph did not ask for is made again if it ever does."""
        if not self.finished:
            for saved in self.users(self.dropped):
                saved.replayed = None


def _start(holder: Holder) -> Tensor | UntypedStorage:
    """What it holds, as a tensor if it has one, since that spares the replay a view."""
    storage = holder.load()
    tensor = holder.tensor if type(holder) is storages.Resident else None
    usable = tensor is not None and storages.is_plain_view(tensor)
    return tensor if usable and tensor.untyped_storage() is storage else storage  # type: ignore[return-value,union-attr]
