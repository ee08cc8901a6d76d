"""Run a region without the tape, when its plan keeps all that it saves.

Nothing can then be replayed. If the pass outgrows its plan, the saved tensors go to the host
instead, so the budget holds all the same. That leaves out the CPU, where regions are always taped.

The hooks that allow this are costly for the host. With ample room most regions run *bare*,
without them: what such a region has saved cannot be moved, but there is room to leave it.
"""

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.internals.likeness import original_of
from halfstep.internals.replays import saved_version
from halfstep.memory import storages
from halfstep.memory.replay import Saved


def size_of_saved(tensor: Tensor) -> int:
    """A number that grows with the memory that it holds, to compare one pass with another."""
    try:
        return tensor.untyped_storage().nbytes()
    except RuntimeError:  # sparse, or a wrapper
        return tensor.numel()


class _Kept(Saved):
    """A saved tensor of an untaped region."""

    reason = "chosen by the plan"
    __init__ = object.__init__  # its hooks are most of what an untaped region costs

    def _get(self) -> Tensor:
        if (tensor := self.tensor) is not None:
            with internals.disable_function_modes():
                if saved_version(tensor) == self.version:
                    return tensor
        return super()._get()


class Stretch:
    """What an untaped region has saved between two cuts, or in all."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.saved: list[weakref.ref[Saved]] = []

    @property
    def kept_bytes(self) -> int:
        """At most, of those that have not left."""
        pairs = zip(self.sizes, self.saved, strict=True)
        return sum(size for size, ref in pairs if (saved := ref()) and saved.tensor is not None)

    def move_to_host(self, resident: Container[int]) -> None:
        """All but the storages with these ids. This is rare, so it may wait for the device."""
        copies: dict[UntypedStorage, _OnHost] = {}
        for ref in self.saved:
            if (saved := ref()) is None or (tensor := saved.tensor) is None or tensor.is_cpu:
                continue
            if storages.is_plain(tensor) and id(tensor.untyped_storage()) not in resident:
                if storages.counts_as_weight(storage := tensor.untyped_storage()):
                    continue
                if storage not in copies:
                    copies[storage] = _OnHost(storage)
                saved.give_up(copies[storage])


class Keeper(Protocol):
    """Decides which regions run untaped, and answers for their memory."""

    def keeps_all(self, region: object) -> bool:
        """Whether the call that begins now may run untaped."""

    def runs_bare(self, region: object) -> bool:
        """Whether such a call needs no hooks either."""

    def admit(self, region: object, stretch: Stretch | None) -> None:
        """Hear of a stretch that has ended, or with None of a bare call."""


def run_untaped(
    name: str, region: object, keeper: Keeper, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `forward`, with hooks only if the keeper needs them or they must hide others."""
    if not keeper.runs_bare(region) or internals.saved_tensor_hooks() is not None:
        return Untaped(name, region, keeper).run(forward, args, kwargs)
    result = forward(*args, **kwargs)
    keeper.admit(region, None)
    return result


class Untaped:
    """The saved-tensor hooks that are on during one untaped call. It is cut as a `Recorder` is."""

    def __init__(self, name: str, verifier: object, keeper: Keeper) -> None:
        self.verifier, self.layers_called = verifier, 0
        self._name, self._keeper = name, keeper
        self._stretches = [Stretch()]  # the graph keeps the hooks, and so these

    @staticmethod
    def innermost() -> "Untaped | None":
        """The call whose hooks are in force, if they are ours."""
        pack, _ = internals.saved_tensor_hooks() or (None, None)
        owner = getattr(getattr(pack, "func", None), "__self__", None)
        return owner if type(owner) is Untaped else None

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `forward`."""
        try:
            with internals.hooking_saved_tensors(self._pack, Saved.unpack):
                result = forward(*args, **kwargs)
            self.cut(result)
            return result
        finally:
            del self._keeper

    def cut(self, outputs: Any) -> None:
        """End a stretch here, and start another."""
        self._keeper.admit(self.verifier, self._stretches[-1])
        self._stretches.append(Stretch())

    @internals.never_compiled
    def _pack(self, tensor: Tensor) -> Saved:
        stretch, saved = self._stretches[-1], _Kept()
        saved.tensor, saved.version = tensor.detach(), saved_version(tensor)
        saved.region, saved.original = self._name, original_of(tensor)
        stretch.sizes.append(size_of_saved(tensor))
        stretch.saved.append(weakref.ref(saved))
        return saved


class _OnHost:
    """Holds a storage in ordinary host memory, which unlike pinned memory is given back."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._data, self._device = storages.as_bytes(storage).cpu(), storage.device
        self._back: Callable[[], UntypedStorage | None] = lambda: None

    def load(self) -> UntypedStorage:
        if (storage := self._back()) is None:
            storage = self._data.to(self._device).untyped_storage()
            self._back = weakref.ref(storage)
        return storage

    def usage(self, reason: str) -> Iterable[tuple[UntypedStorage, str]]:
        return [(self._data.untyped_storage(), storages.OFFLOADED)]
