"""The dispatch mode and the saved-tensor hooks that are on while a region runs."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.memory import storages
from halfstep.memory.closing import Closed, Verdicts, close
from halfstep.memory.holders import Holder, Resident
from halfstep.memory.offload import Shipment
from halfstep.memory.operations import traits_of
from halfstep.memory.saved import Saved
from halfstep.memory.tape import Tape
from halfstep.tensors import tensors_in

_NEGLIGIBLE = 128  # times smaller than a region's largest tensor


class Chooser(Protocol):
    """Decides what a region keeps, by calling `drop` on the replayer."""

    def wants_timings(self) -> bool: ...

    def choose(self, region: object, closed: Closed) -> None: ...


class Recorder(internals.QuickDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, name: str, verdicts: Verdicts, chooser: Chooser | None, shipment: Shipment | None
    ) -> None:
        super().__init__()
        self.verdicts = verdicts
        self.layers_called = 0
        self._name, self._chooser, self._shipment = name, chooser, shipment
        self._outer: Recorder | None = internals.top_dispatch_mode(Recorder)
        self._start_tape()

    def run(self, forward: Callable[[], Any]) -> Any:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, Saved.unpack), self:
                result = forward()
            self.cut(result)
            return result
        finally:  # the graph keeps the hooks, and so this object
            vars(self).update(_tape=None, _saved=None, _outer=None, _shipment=None, _chooser=None)

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = traits_of(func)
        if traits.view:
            return traits.call(*args, **kwargs) if kwargs else traits.call(*args)
        return self._tape.record(func, traits, args, kwargs or {})

    def pack(self, tensor: Tensor) -> Saved:
        if type(tensor) not in storages.PLAIN:  # its own dispatch must stay on
            return Saved(tensor, None, self._name)
        with internals.disable_function_modes(), internals.disable_dispatch_modes():
            if storages.is_weight(tensor) or not storages.is_plain(tensor):
                return Saved(tensor, None, self._name)
            saved = Saved(tensor, self._tape.cell_of(tensor), self._name)
        self._saved.append(weakref.ref(saved))
        return saved

    def cut(self, outputs: Any) -> None:
        """End the tape here, where `outputs` flow on, and start another."""
        tape, saved = self._tape, [each for ref in self._saved if (each := ref())]
        self._start_tape()
        with storages.unobserved():
            tensors = tensors_in(outputs)
            closed = close(self._name, tape, saved, tensors, self.verdicts)
            del tape, saved
            moves = self._outer is not None or self._shipment is not None
            if self._chooser is None or moves:
                # Statistics and the like free nothing, and may take a whole operation to replay.
                least = 0 if moves else max(closed.sizes.values(), default=0) // _NEGLIGIBLE
                closed.replayer.drop([v for v, size in closed.sizes.items() if size >= least])
            if moves:
                self._move_out(closed)
            if self._chooser is not None:
                self._chooser.choose(self.verdicts, closed._replace(sizes={}) if moves else closed)
            if self._shipment is not None:
                self._shipment.finish(tensors)

    def _start_tape(self) -> None:
        self._tape = Tape(timed=self._chooser is not None and self._chooser.wants_timings())
        self._saved: list[weakref.ref[Saved]] = []

    def _move_out(self, closed: Closed) -> None:
        """Hand what stays to the host, or to the enclosing region, which may replay it in turn."""
        holders = closed.replayer.holders
        for value, holder in holders.items():
            if isinstance(holder, Resident) and not holder.weight:
                holders[value] = self._new_holder(holder.storage, holder.witness) or holder
        for saved in closed.staying:
            if saved.tensor is not None:
                moved = self._new_holder(saved.tensor.untyped_storage(), saved.tensor)
                if moved is not None:
                    saved.give_up(moved)

    def _new_holder(self, storage: UntypedStorage, witness: Tensor | None) -> Holder | None:
        parcel = None if self._shipment is None else self._shipment.take(storage, witness)
        if parcel is not None or self._outer is None:
            return parcel
        if witness is None or witness.untyped_storage() is not storage:
            return None
        saved = self._outer.pack(witness)
        saved.shared = True
        return saved
