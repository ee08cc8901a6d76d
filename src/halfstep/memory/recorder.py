"""Record the ATen operations of a region, and what autograd saves, while its Python code runs."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from halfstep import devices, internals
from halfstep.devices import streams
from halfstep.memory import program, storages
from halfstep.memory.program import SOURCE, Operation, Program, Ref, Shape, Traits, flatten
from halfstep.memory.replay import Replayer, Saved, Verifier
from halfstep.memory.storages import Holder, Offload, Resident, is_plain, layout_of
from halfstep.tensors import tensors_in

_NEGLIGIBLE = 128  # times smaller than a region's largest tensor
_WORTH_A_COPY = 1 << 14  # bytes; buffers this small are copied, so later edits do no harm


class Chooser(Protocol):
    """Decides what a region keeps."""

    def wants_timings(self) -> bool:
        """Whether the tape should time each operation."""

    def choose(self, region: object, replayer: Replayer) -> None:
        """Call `replayer.drop` with the values that are to be replayed."""


class Recorder(internals.QuickDispatchMode):
    """The dispatch mode and the saved-tensor hooks that are on during one call of a region."""

    supports_higher_order_operators = True

    def __init__(
        self, name: str, verifier: Verifier, chooser: Chooser | None, offload: Offload | None
    ) -> None:
        super().__init__()
        self.verifier, self.layers_called = verifier, 0
        self._name, self._chooser, self._offload = name, chooser, offload
        self._outer: Recorder | None = internals.top_dispatch_mode(Recorder)
        self._tape = self._new_tape()

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `forward`, and free what backward can replay."""
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, Saved.unpack), self:
                result = forward(*args, **kwargs)
            self.cut(result)
            return result
        finally:  # the graph keeps the hooks, and so this object
            vars(self).update(_tape=None, _outer=None, _offload=None, _chooser=None)

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = program.traits_of(func)
        if traits.view:
            return traits.call(*args, **kwargs) if kwargs else traits.call(*args)
        return self._tape.record(func, traits, args, kwargs or {})

    def _pack(self, tensor: Tensor, shared: bool = False) -> Saved:
        if type(tensor) not in storages.PLAIN:  # its own dispatch must stay on
            return Saved(tensor, self._name, shared)
        with internals.disable_function_modes(), internals.disable_dispatch_modes():
            saved = Saved(tensor, self._name, shared)
            if not storages.is_weight(tensor) and is_plain(tensor):
                self._tape.note_saved(saved, tensor)
        return saved

    def cut(self, outputs: Any) -> None:
        """End the tape here, where `outputs` flow on, and start another."""
        tape, self._tape = self._tape, self._new_tape()
        with storages.unobserved():
            tensors = tensors_in(outputs)
            replayer, kept = tape.close(self._name, tensors, self.verifier)
            del tape
            if self._outer is not None or self._offload is not None:
                replayer.drop(replayer.sizes.keys())
                self._move_out(replayer, kept)
            elif self._chooser is None:
                # Statistics and the like free nothing, and may take a whole operation to replay.
                least = max(replayer.sizes.values(), default=0) // _NEGLIGIBLE
                replayer.drop({value for value, size in replayer.sizes.items() if size >= least})
            if self._chooser is not None:
                self._chooser.choose(self.verifier, replayer)
            if self._offload is not None:
                self._offload.finish(tensors)

    def _new_tape(self) -> "Tape":
        return Tape(timed=self._chooser is not None and self._chooser.wants_timings())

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
        return self._outer._pack(tensor, shared=True)


@dataclass(slots=True, eq=False)
class _Cell:
    """A storage that the tape has met, and the value that it holds now."""

    storage: weakref.ref[UntypedStorage]  # an address could be reused
    value: int
    outside: bool  # made before the tape began


class Tape:
    """Turns operations into a `Program`, following each storage from value to value."""

    def __init__(self, timed: bool) -> None:
        self._program, self._timed = Program(), timed
        self._sources: dict[int, Resident] = {}
        self._state: set[int] = set()  # outside storages as this region has left them
        self._blank: set[int] = set()  # allocated, and not yet filled by anything that we saw
        self._reasons: dict[int, str] = {}  # why each value that cannot be replayed is kept
        self._saved: list[tuple[weakref.ref[Saved], _Cell]] = []
        self._cells: dict[int, _Cell] = {}
        self._read: set[int] = set()
        self._describable = True

    def note_saved(self, saved: Saved, tensor: Tensor) -> None:
        """Autograd has saved this tensor for backward."""
        self._saved.append((weakref.ref(saved), self._cell_of(tensor)))

    def close(
        self, region: str, outputs: list[Tensor], verifier: Verifier
    ) -> tuple[Replayer, list[Saved]]:
        """A replayer for the saved tensors that can be replayed, and a list of the others."""
        held = dict(self._sources)
        # What the region returns stays alive anyway.
        returned = {id(tensor.untyped_storage()) for tensor in outputs if is_plain(tensor)}
        users: dict[int, list[Saved]] = {}
        kept = []
        for ref, cell in self._saved:
            if (saved := ref()) is None or saved.tensor is None or saved.is_edited():
                continue
            # As without us, backward sees the storage as it is now, even after a write to `.data`.
            value, storage = cell.value, saved.tensor.untyped_storage()
            is_source = self._program.producers[value] == SOURCE
            if is_source or value in self._blank or not storage.resizable():
                kept.append(saved.keep("input" if cell.outside else "not replayable"))
                continue
            held.setdefault(value, Resident(storage, saved.tensor))
            if id(storage) in returned or not storage.nbytes():
                kept.append(saved.keep("returned"))
            else:
                users.setdefault(value, []).append(saved)
        structure = hash((self._program.structure(), *users))
        for value in verifier.differing(region, structure, self._program, held, set(users)):
            self._reasons[value] = reason = "differed in verification"
            kept += [saved.keep(reason) for saved in users.pop(value)]
        _, starts = self._program.needed(users, held.keys() - users.keys())
        holders = {value: self._sealed(region, value, held[value]) for value in (*starts, *users)}
        program, reasons = self._program, self._reasons
        return Replayer(region, program, structure, holders, users, reasons, verifier), kept

    def _sealed(self, region: str, value: int, holder: Resident) -> Resident:
        if value in self._sources and (tensor := holder.tensor) is not None:
            is_buffer = not tensor.requires_grad and not storages.is_weight(tensor)
            if value in self._state or (is_buffer and holder.storage.nbytes() <= _WORTH_A_COPY):
                holder = Resident(storages.copy_of(holder.storage))
        holder.seal(region)
        return holder

    def _cell_of(self, tensor: Tensor) -> _Cell:
        storage = tensor.untyped_storage()
        cell = self._cells.get(id(storage))
        if cell is None or cell.storage() is not storage:
            value = self._new_value(SOURCE, storage, tensor, outside=True)
            cell = self._cells[id(storage)] = _Cell(weakref.ref(storage), value, True)
        return cell

    def record(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation, and add it to the program if it can be replayed."""
        written = self._written(traits, args, kwargs) if traits.writes else {}
        if not (written or traits.makes_tensors):
            return traits.call(*args, **kwargs)
        inputs: list[int] = []
        self._describable = traits.replayable
        described = self._describe_call(traits, args, kwargs, inputs) if traits.replayable else None
        producers = self._program.producers
        # A mere edit of something that must be held anyway is not worth a copy to replay it on.
        recorded = self._describable and (
            traits.makes_tensors or all(producers[cell.value] != SOURCE for cell in written)
        )
        random = None
        draws = traits.random and traits.draws(args, kwargs)
        if recorded and (draws or traits.only_on_cpu):
            device = kwargs.get("device") or _device(args, kwargs)
            generator = _generator(device, args, kwargs) if draws else None
            random = None if generator is None else (generator, generator.get_state())
            recorded = random is not None if draws else device.type == "cpu"
        if recorded:
            self._read.update(inputs)
        for cell in written:
            self._before_write(cell)

        start = _now(_device(args, kwargs)) if recorded and self._timed else None
        result = traits.call(*args, **kwargs)
        if start is not None:
            self._program.seconds.append(_now(_device(args, kwargs)) - start)

        index = len(self._program.operations) if recorded else SOURCE
        writes = [self._after_write(cell, tensor, index) for cell, tensor in written.items()]
        outputs = self._note_outputs(result, index) if traits.makes_tensors else []
        if recorded and described is not None:
            operation = Operation(func, *described, inputs, outputs, writes, random)
            self._program.operations.append(operation)
            if traits.uninitialised:
                self._blank.update(value for _, value in outputs)
        return result

    def _written(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> dict[_Cell, Tensor]:
        written = {}
        for tensor in traits.written(args, kwargs):
            if isinstance(tensor, Tensor) and storages.has_storage(tensor):
                cell = self._cell_of(tensor)
                written[cell] = tensor
                fills = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
                if traits.overwrites and fills:
                    self._blank.discard(cell.value)
        return written

    def _describe_call(
        self, traits: Traits, args: Any, kwargs: dict[str, Any], inputs: list[int]
    ) -> tuple[list[Any], dict[str, Any]]:
        if traits.shape_only and is_plain(args[0]):
            described = [Shape(args[0].device, layout_of(args[0]))]
            described += [self._describe(item, inputs) for item in args[1:]]
        else:
            described = [self._describe(item, inputs) for item in args]
        return described, {key: self._describe(item, inputs) for key, item in kwargs.items()}

    def _describe(self, item: Any, inputs: list[int]) -> Any:
        if not isinstance(item, Tensor):
            if type(item) is list and item and type(item[0]) is not int:
                return [self._describe(each, inputs) for each in item]
            return item
        if not is_plain(item):
            self._describable = False
            return None
        cell = self._cell_of(item)
        if not cell.outside:
            storage = item.untyped_storage()
            if not storage.resizable():  # NumPy has a view of it, and may write at any time
                with storages.unobserved():
                    cell.value = self._new_value(SOURCE, storages.copy_of(storage), None)
            elif cell.value in self._blank:  # whatever is in it was put there outside PyTorch
                cell.value = self._new_value(SOURCE, storage, item)
        inputs.append(cell.value)
        return Ref(cell.value, layout_of(item))

    def _before_write(self, cell: _Cell) -> None:
        storage = cell.storage()
        if storage is not None:
            storages.forget_copy(storage)
        source = self._sources.get(cell.value)
        if source is not None and source.tensor is not None:
            if cell.value in self._read:
                with storages.unobserved():
                    self._sources[cell.value] = Resident(storages.copy_of(source.storage))
            else:
                del self._sources[cell.value]

    def _after_write(self, cell: _Cell, tensor: Tensor, index: int) -> tuple[int, int]:
        before = cell.value
        producer = SOURCE if self._program.producers[before] == SOURCE else index
        cell.value = self._new_value(producer, tensor.untyped_storage(), tensor, cell.outside)
        if producer == SOURCE and cell.outside:
            self._state.add(cell.value)
        return before, cell.value

    def _note_outputs(self, result: Any, index: int) -> list[tuple[int, int]]:
        outputs = []
        for position, tensor in enumerate((result,) if type(result) is Tensor else flatten(result)):
            if not isinstance(tensor, Tensor) or not is_plain(tensor):
                continue
            storage = tensor.untyped_storage()
            cell = self._cells.get(id(storage))
            if cell is not None and cell.storage() is storage:
                continue  # an alias of an argument
            value = self._new_value(index, storage, tensor)
            self._cells[id(storage)] = _Cell(weakref.ref(storage), value, False)
            outputs.append((position, value))
        return outputs

    def _new_value(
        self, producer: int, storage: UntypedStorage, tensor: Tensor | None, outside: bool = False
    ) -> int:
        value = len(self._program.producers)
        self._program.producers.append(producer)
        if producer == SOURCE:
            self._sources[value] = Resident(storage, tensor)
            self._reasons[value] = "input" if outside else "not replayable"
        return value


def _device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Where an operation works. Scalars and indices may be on the CPU while it is elsewhere."""
    places = [kwargs.get("device"), *(t.device for t in flatten(args) if isinstance(t, Tensor))]
    return next((each for each in places if each and each.type != "cpu"), torch.device("cpu"))


def _generator(device: torch.device, args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """The one that a random operation will draw from, if it can be rewound."""
    for item in (*args, *kwargs.values()):
        if isinstance(item, torch.Generator):
            return item
    return devices.default_generator(device)


def _now(device: torch.device) -> float:
    streams.synchronize(device)
    return time.perf_counter()
