"""What autograd holds in place of a saved tensor, and the replay that gets the tensor back."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Set
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.kernels import Kernels
from halfstep.memory import storages
from halfstep.memory.checks import Checks, Pair, checksum_on_device, mismatch
from halfstep.memory.program import Program
from halfstep.memory.storages import Holder, Resident

_MOST_VERDICTS = 256


class Saved:
    """One tensor saved for backward. It holds the tensor until a holder or a replay takes over."""

    __slots__ = (
        *("__weakref__", "holder", "layout", "lent", "reason", "region", "replayed", "replayer"),
        *("shared", "tensor", "version"),
    )
    layout: storages.Layout

    def __init__(self, tensor: Tensor, region: str, shared: bool = False) -> None:
        self.tensor: Tensor | None = tensor.detach()  # itself, an output would make a cycle
        self.version, self.region = internals.version(tensor), region
        self.shared = shared  # with an inner region, which asks for it more than once
        self.reason = "not replayable"  # why the tensor is kept, while it is
        self.holder: Holder | None = None
        self.replayer: Replayer | None = None
        self.replayed: UntypedStorage | None = None
        self.lent: weakref.ref[UntypedStorage] | None = None

    def is_edited(self) -> bool:
        """Whether the tensor has been modified in place since it was saved."""
        return self.tensor is not None and internals.version(self.tensor) != self.version

    def keep(self, reason: str) -> "Saved":
        """Note why no replay will take over."""
        self.reason = reason
        return self

    def give_up(self, holder: Holder | None = None) -> None:
        """Free the tensor, and rely on the holder, or else on the replayer."""
        if self.tensor is not None and not self.is_edited():  # else it stays, to raise
            self.layout = storages.layout_of(self.tensor)
            self.tensor, self.holder = None, holder

    def unpack(self) -> Tensor:
        """The tensor, for autograd's unpack hook."""
        if self.replayer is None and self.holder is None:
            return self._own_tensor()
        if self.replayed is not None and self.replayer is not None and self.replayer.finished:
            with internals.disable_function_modes(), internals.disable_dispatch_modes():
                return storages.view(self.replayed, self.layout)
        with storages.unobserved():
            storage = None if self.replayer is None else self.replayer.fetch(self)
            if self.holder is not None:
                storage = self.holder.load()
            return self._own_tensor() if storage is None else storages.view(storage, self.layout)

    def load(self) -> UntypedStorage:
        """As the `Holder` of an inner region's input."""
        return self.unpack().untyped_storage()

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        """Nothing, as the `Holder` of an inner region's input: it counts for the outer region."""
        return []

    def _own_tensor(self) -> Tensor:
        assert self.tensor is not None
        if self.is_edited():
            raise errors.edited(self.region, self.tensor.shape)
        return self.tensor


class Observer(Protocol):
    """Is told of replays, to count their memory."""

    def before_replay(self, replayer: "Replayer") -> None: ...

    def during_replay(self, replayer: "Replayer", alive: dict[int, UntypedStorage]) -> None: ...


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
        structure: int,
        holders: dict[int, Resident],
        users: dict[int, list[Saved]],
        reasons: dict[int, str],
        verifier: "Verifier",
    ) -> None:
        self.region, self.program, self.structure = region, program, structure
        self.holders: dict[int, Holder] = {**holders}
        self.reasons, self._verifier = reasons, verifier
        self.sizes = {value: holders[value].storage.nbytes() for value in users}
        self.dropped: set[int] = set()
        self.observers: list[weakref.ref[Observer]] = []
        self.finished = self._started = False
        self._users = {value: list(map(weakref.ref, group)) for value, group in users.items()}
        self._checksums: dict[int, int | Tensor] = {}
        self._schedule: tuple[list[int], set[int]] | None = None
        self._lock = threading.RLock()  # each device runs backward on a thread of its own
        for saved in self.users(users):
            saved.replayer = self

    def users(self, values: Iterable[int]) -> list[Saved]:
        """The saved tensors that view these values, and that autograd still has."""
        return [saved for value in values for ref in self._users[value] if (saved := ref())]

    def drop(self, values: Set[int]) -> None:
        """Free these; they will be replayed. Possible until backward reaches the region."""
        if self._started:
            return
        values = (self.sizes.keys() & values) - self.dropped
        originals = {value: self.holders[value].load() for value in values}
        for value in values:
            del self.holders[value]
        self.dropped |= values
        self._schedule = self.program.needed(self.dropped, self.holders)
        for value in self.program.last_results(self._schedule[0], values):
            self._checksums[value] = self._verifier.checksum(originals[value])
        for saved in self.users(values):
            saved.give_up()

    def fetch(self, saved: Saved) -> UntypedStorage | None:
        """The replayed storage; None if `saved` has been kept."""
        with self._lock:
            in_backward = internals.in_backward()
            retained = not in_backward or internals.graph_is_retained()
            wants = saved.tensor is None and saved.holder is None
            storage = saved.replayed
            if storage is None and saved.lent is not None:
                storage = saved.lent()
            if (wants and storage is None) or (not self._started and in_backward):
                self._replay(retained)
                storage = saved.replayed
                if not in_backward:
                    self._forget()
                elif retained:
                    internals.after_backward(self._forget)
            if retained and storage is not None and not saved.shared:
                saved.replayed, saved.lent = None, weakref.ref(storage)
            return storage if wants else None

    def _replay(self, retained: bool) -> None:
        observers = [observer for ref in self.observers if (observer := ref())]
        for observer in observers:
            observer.before_replay(self)

        def inspect(_: int, alive: dict[int, UntypedStorage]) -> None:
            for observer in observers:
                observer.during_replay(self, alive)

        # Even those that autograd has let go: their checksums speak for the others.
        targets = {value: self.users([value]) for value in self.dropped}
        order, starts = self._schedule or ([], set())
        held = {value: self.holders[value].load() for value in starts}
        # Some kernels make what backward needs only in grad mode.
        with torch.enable_grad(), internals.outside_vmap():
            made = self.program.replay(order, held, targets, inspect if observers else None)
        self._verifier.compare(self.region, self._checksums, made)
        for value, group in targets.items():
            for saved in group:
                saved.replayed = made[value]
        self._started = True
        if not retained:
            self.holders, self.program, self._checksums = {}, Program(), {}
            self.finished = True

    def _forget(self) -> None:
        """What a retained graph did not ask for is made again if it ever does."""
        if not self.finished:
            for saved in self.users(self.dropped):
                saved.replayed = None


class Verifier:
    """Checks a region's replays: fully for each new sequence of operations, then by checksums."""

    def __init__(self) -> None:
        self.checks, self.has_met_a_device = Checks(), False
        self._verdicts: dict[int, set[int]] = {}

    @functools.cached_property
    def _checksum_on_cpu(self) -> Callable[[UntypedStorage], int]:
        return Kernels().checksum()

    def checksum(self, storage: UntypedStorage) -> int | Tensor:
        """A number on the CPU. On a device it is a tensor, and stays there."""
        if storage.device.type == "cpu":
            return self._checksum_on_cpu(storage)
        self.has_met_a_device = True
        return checksum_on_device(storage)

    def compare(
        self, region: str, checksums: dict[int, int | Tensor], made: dict[int, UntypedStorage]
    ) -> None:
        """Raise if a value on the CPU differs. `checks` will tell of those on devices."""
        pairs = []
        for value, original in checksums.items():
            replayed = self.checksum(made[value])
            if isinstance(original, Tensor) and isinstance(replayed, Tensor):
                if original.shape != replayed.shape:  # the size depended on the data
                    raise mismatch(region)
                pairs.append(Pair(region, original, replayed))
            elif replayed != original:
                raise mismatch(region)
        if pairs:
            self.checks.add(pairs)

    def differing(
        self, region: str, structure: int, program: Program, held: dict[int, Resident], of: set[int]
    ) -> set[int]:
        """The values among `of` that a replay does not give to the bit."""
        if structure not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
            self._verdicts[structure] = _verify(region, program, held, of)
        return self._verdicts[structure]


def _verify(region: str, program: Program, held: dict[int, Resident], values: set[int]) -> set[int]:
    """Replay while the originals are still here, and return the values that come out otherwise."""
    differing: set[int] = set()
    blamed = []

    def compare(index: int, alive: dict[int, UntypedStorage]) -> None:
        func, results = str(program.operations[index].func), program.operations[index].results()
        for value in values.intersection(results):
            if func == "aten.mkldnn_rnn_layer.default" and results.index(value) == 3:
                continue  # a workspace with unset bytes, so two runs cannot be compared
            if not storages.same_bytes(alive[value], held[value].storage):
                differing.add(value)
                if value == results[0]:  # later results may be workspaces with unset bytes
                    blamed.append(func)
            alive[value] = held[value].storage

    order, starts = program.needed(values, held.keys() - values)
    try:
        program.replay(order, {value: held[value].storage for value in starts}, (), compare)
    except (RuntimeError, IndexError) as error:  # such as indices that NumPy had put right
        differing, blamed = values, [repr(str(error).partition("\n")[0])]
    if blamed:
        warnings.warn(
            f"Replaying {region} differs from its forward pass at {blamed[0]}: an operation is not "
            "deterministic, or memory is written outside PyTorch. The tensors affected are kept, "
            "so gradients are right and less memory is saved.",
            stacklevel=1,
        )
    return differing
