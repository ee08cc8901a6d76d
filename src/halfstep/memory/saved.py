"""What autograd holds in place of a saved tensor, and how it gets the tensor back."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.kernels import Kernels
from halfstep.memory import storages
from halfstep.memory.holders import Holder
from halfstep.memory.program import Program
from halfstep.memory.storages import Layout
from halfstep.memory.tape import Cell

Inspector = Callable[[int, dict[int, UntypedStorage]], None]


class Saved:
    """Starts out holding the tensor. Later a holder or a replay may take over."""

    __slots__ = (
        *("__weakref__", "cell", "holder", "layout", "lent", "region", "replayed", "replayer"),
        *("reason", "shared", "tensor", "version"),
    )
    layout: Layout
    reason: str  # why it stays, if it does

    def __init__(self, tensor: Tensor, cell: Cell | None, region: str) -> None:
        self.tensor: Tensor | None = tensor.detach()  # itself, an output would make a cycle
        self.version = internals.version(tensor)
        self.cell, self.region = cell, region
        self.holder: Holder | None = None
        self.replayer: Replayer | None = None
        self.replayed: UntypedStorage | None = None
        self.lent: weakref.ref[UntypedStorage] | None = None
        self.shared = False  # by an inner region, which asks for it more than once

    def is_edited(self) -> bool:
        return self.tensor is not None and internals.version(self.tensor) != self.version

    def give_up(self, holder: Holder | None = None) -> None:
        if self.tensor is not None and not self.is_edited():  # else it stays, to raise
            self.layout = storages.layout_of(self.tensor)
            self.tensor, self.holder = None, holder

    def unpack(self) -> Tensor:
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

    def _own_tensor(self) -> Tensor:
        assert self.tensor is not None
        if self.is_edited():
            raise errors.edited(self.region, self.tensor.shape)
        return self.tensor


class Replayer:
    """Owns a region's program and what it starts from. Only the `Saved` keep it alive."""

    # For the census: the sizes of `users`, then the values that cannot be replayed, or differed.
    origins: tuple[dict[int, int], Collection[int], Collection[int]]

    def __init__(self, region: str, program: Program) -> None:
        self.region, self.program = region, program
        self.holders: dict[int, Holder] = {}  # all that a replay may start from
        self.users: dict[int, list[weakref.ref[Saved]]] = {}  # by value that can be dropped
        self.dropped: set[int] = set()
        self.on_backward: Callable[[], Inspector | None] | None = None
        self._checksums: dict[int, int] = {}
        self._schedule: tuple[list[int], set[int]] | None = None
        self._checksum = Kernels().checksum()
        self._lock = threading.RLock()  # each device runs backward on a thread of its own
        self._started = False
        self.finished = False  # for good: all that is still wanted has been handed out

    def drop(self, values: Collection[int]) -> None:
        """Free these; they will be replayed. Possible until backward reaches the region."""
        if self._started:
            return
        values = {value for value in values if value in self.users and value not in self.dropped}
        originals = {value: self.holders[value].load() for value in values}
        for value in values:
            del self.holders[value]
        self.dropped |= values
        self._schedule = self.program.needed(self.dropped, self.holders)
        for value in self.program.last_results(self._schedule[0], values):
            storage = originals[value]
            if storage.device.type == "cpu":  # elsewhere the comparison would stall the device
                self._checksums[value] = self._checksum(storage)
        for saved in self._saved(values):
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
        inspect = None if self.on_backward is None else self.on_backward()
        targets = {value: group for value in self.dropped if (group := self._saved([value]))}
        if self._schedule is not None and len(targets) == len(self.dropped):
            order, starts = self._schedule
        else:
            order, starts = self.program.needed(targets, self.holders)
        held = {value: self.holders[value].load() for value in starts}
        # Some kernels make what backward needs only in grad mode.
        with torch.enable_grad(), internals.outside_vmap():
            made = self.program.replay(order, held, targets, inspect)
        for value, expected in self._checksums.items():
            if value in made and self._checksum(made[value]) != expected:
                raise RuntimeError(
                    f"Replaying {self.region} gave other values than its forward pass, so its "
                    "gradients would be wrong. Since then an input or a weight was modified in "
                    "place through `.data`, NumPy or a custom kernel, or a setting such as the "
                    "thread count has changed: make such changes after backward. Or another thread "
                    "drew from torch's global generator: give it a torch.Generator of its own."
                )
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
            for saved in self._saved(self.dropped):
                saved.replayed = None

    def _saved(self, values: Iterable[int]) -> list[Saved]:
        return [saved for value in values for ref in self.users[value] if (saved := ref())]
