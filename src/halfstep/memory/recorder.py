"""Record the ATen operations of a region, and what autograd saves, while its Python code runs."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, UntypedStorage
from torch.overrides import has_torch_function, has_torch_function_unary

from halfstep import internals
from halfstep.containers import tensors_in
from halfstep.internals.likeness import original_of
from halfstep.internals.replays import check_detaching, detach_unseen
from halfstep.memory import storages
from halfstep.memory.program import known_traits, traits_of
from halfstep.memory.replay import Replayer, Saved
from halfstep.memory.storages import Holder, Offload, Resident
from halfstep.memory.tape import Tape
from halfstep.memory.untaped import Keeper, size_of_saved
from halfstep.memory.verifier import Verifier, Watcher, worth_freeing

_NO_KEYWORDS: dict[str, Any] = {}  # shared, and never written


class Chooser(Keeper, Watcher, Protocol):
    """Decides what a region keeps."""

    def wants_timings(self) -> bool:
        """Whether the tape should time each operation."""

    def choose(self, region: object, replayer: Replayer, saved: list[int] | None) -> None:
        """Call `replayer.drop` with the values that are to be replayed.

        `saved` has the size of each saved tensor, if the call was timed and could run untaped.
        """

    def watch(self, replayer: Replayer) -> None:
        """Count its replay, though it is of an inner region, which leaves no choice."""


class Recorder(internals.QuickDispatchMode):
    """The dispatch mode and the saved-tensor hooks that are on during one call of a region."""

    supports_higher_order_operators = True

    def __init__(
        self, name: str, verifier: Verifier, chooser: Chooser | None, offload: Offload | None
    ) -> None:
        super().__init__()
        check_detaching()
        self.verifier, self.layers_called = verifier, 0
        self._name, self._chooser, self._offload = name, chooser, offload
        self._outer: Recorder | None = internals.top_dispatch_mode(Recorder)
        self._watcher: Chooser | None = chooser or (self._outer and self._outer._watcher)
        self._is_watched = bool(internals.has_dispatch_modes())
        self._start_tape()
        if self._outer is not None:
            self._outer._sizes = None

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `forward`, and free what backward can replay."""
        try:
            with internals.hooking_saved_tensors(self._pack, Saved.unpack), self:
                result = forward(*args, **kwargs)
            self.cut(result)
            return result
        finally:  # the graph keeps the hooks, and so this object
            vars(self).update(_tape=None, _outer=None, _offload=None, _chooser=None, _watcher=None)

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = known_traits(id(func)) or traits_of(func)
        call = traits.binding
        if call is None or types or self._is_watched or has_torch_function(args):
            call = traits.call
        if traits.view:
            return call(*args, **kwargs) if kwargs else call(*args)
        return self._tape.record(traits, call, args, kwargs or _NO_KEYWORDS)

    def _pack(self, tensor: Tensor) -> Saved:
        is_subclass = type(tensor) not in storages.PLAIN
        if not is_subclass and has_torch_function_unary(tensor):
            with internals.disable_function_modes():
                return self._pack(tensor)
        if self._sizes is not None:
            self._sizes.append(size_of_saved(tensor))
        if is_subclass:  # its own dispatch must stay on
            saved = Saved(tensor.detach(), self._name)
        else:
            saved = Saved(detach_unseen(tensor), self._name)
            self._tape.note_saved(saved, tensor)
        saved.original = original_of(tensor)
        return saved

    def cut(self, outputs: Any) -> None:
        """End the tape here, where `outputs` flow on, and start another."""
        tape, sizes = self._tape, self._sizes
        self._start_tape()
        with storages.unobserved():
            tensors = tensors_in(outputs)
            replayer, kept = tape.close(self._name, tensors, self.verifier, self._watcher)
            del tape
            if self._outer is not None or self._offload is not None:
                replayer.drop(replayer.sizes.keys())
                self._move_out(replayer, kept)
            elif self._chooser is None:
                replayer.drop(worth_freeing(replayer.sizes))
            if self._chooser is not None:
                self._chooser.choose(self.verifier, replayer, sizes)
            elif self._watcher is not None:
                self._watcher.watch(replayer)
            if self._offload is not None:
                self._offload.finish(tensors)

    def _start_tape(self) -> None:
        timed = self._chooser is not None and self._chooser.wants_timings()
        self._tape = Tape(timed)
        is_alone = self._outer is None and self._offload is None
        self._sizes: list[int] | None = [] if timed and is_alone else None

    def _move_out(self, replayer: Replayer, kept: list[Saved]) -> None:
        """Hand what stays to the host, or to the enclosing region, which may replay it in turn."""
        for value, holder in replayer.holders.items():
            if isinstance(holder, Resident) and not holder.weight:
                replayer.holders[value] = self._new_holder(holder.storage, holder.tensor) or holder
        for saved in kept:
            tensor = saved.tensor
            if tensor is not None and (moved := self._new_holder(tensor.untyped_storage(), tensor)):
                saved.give_up(moved)

    def _new_holder(self, storage: UntypedStorage, tensor: Tensor | None) -> Holder | None:
        if self._offload is not None and (offloaded := self._offload.take(storage, tensor)):
            return offloaded
        if self._outer is None or tensor is None or tensor.untyped_storage() is not storage:
            return None
        saved = self._outer._pack(tensor)
        saved.shared = True
        return saved
