"""Turn the operations of a region into a program, following each storage from value to value."""

import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import devices
from halfstep.devices import streams
from halfstep.internals.replays import saved_version
from halfstep.memory import storages
from halfstep.memory.program import (
    CONSTANTS,
    SOURCE,
    Operation,
    Pairs,
    Program,
    Ref,
    Shape,
    Traits,
    flatten,
)
from halfstep.memory.replay import Replayer, Saved
from halfstep.memory.storages import Resident, is_plain, layout_of
from halfstep.memory.verifier import Verifier, Watcher

_WORTH_A_COPY = 1 << 14  # bytes; buffers this small are copied, so later edits do no harm
_make: Any = tuple.__new__  # a named tuple's own constructor is slow Python


class _Cell(weakref.ref[UntypedStorage]):
    """A storage that the tape has met, and the value that it holds now.

    It refers to the storage itself, because an address could be reused.
    """

    __slots__ = ("outside", "value")
    __hash__ = object.__hash__
    value: int
    outside: bool  # made before the tape began


class Tape:
    """One stretch of a region, as it is recorded. What runs for every operation is kept short."""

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
        cell = self._own_cell(tensor)
        if cell is None:
            if storages.is_weight(tensor) or not is_plain(tensor):
                return
            cell = self._cell_of(tensor)
        self._saved.append((weakref.ref(saved), cell))

    def close(
        self, region: str, outputs: list[Tensor], verifier: Verifier, watcher: Watcher | None
    ) -> tuple[Replayer, list[Saved]]:
        """A replayer for the saved tensors that can be replayed, and a list of the others."""
        program, held = self._program, dict(self._sources)
        users, kept = self._sort_saved(region, outputs, held)
        analysis, freed = verifier.analysis(region, program, held, users, watcher)
        for value in analysis.differing:
            self._reasons[value] = reason = "differed in verification"
            kept += [saved.keep(reason) for saved in users.pop(value)]
        holders = {value: held[value] for value in users if value not in freed}
        for value in analysis.starts:
            is_source = value in self._sources
            holders[value] = self._sealed(region, value, held[value]) if is_source else held[value]
        reasons = self._reasons
        return Replayer(region, program, verifier, analysis, holders, freed, users, reasons), kept

    def _sort_saved(
        self, region: str, outputs: list[Tensor], held: dict[int, Resident]
    ) -> tuple[dict[int, list[Saved]], list[Saved]]:
        """Those that may be dropped, by value, and the others. What was made here joins `held`."""
        program = self._program
        # What the region returns stays alive anyway.
        returned = {id(tensor.untyped_storage()) for tensor in outputs if is_plain(tensor)}
        users: dict[int, list[Saved]] = {}
        kept = []
        for ref, cell in self._saved:
            if (saved := ref()) is None or (tensor := saved.tensor) is None:
                continue
            if saved_version(tensor) != saved.version:
                continue
            # As without us, backward sees the storage as it is now, even after a write to `.data`.
            value, storage = cell.value, tensor.untyped_storage()
            if value in users:
                users[value].append(saved)
            elif (
                program.producers[value] == SOURCE
                or value in self._blank
                or not storage.resizable()
            ):
                kept.append(saved.keep("input" if cell.outside else "not replayable"))
            else:
                holder = held[value] = Resident(storage, tensor, region, saved.version)
                if id(storage) in returned or not holder.nbytes:
                    kept.append(saved.keep("returned"))
                else:
                    users[value] = [saved]
        return users, kept

    def _sealed(self, region: str, value: int, source: Resident) -> Resident:
        if (tensor := source.tensor) is None:
            return source
        source.seal(region)
        is_small_buffer = not (
            source.weight or tensor.requires_grad or source.nbytes > _WORTH_A_COPY
        )
        if value in self._state or is_small_buffer:
            return storages.private_copy(source.storage, tensor)
        return source

    def _own_cell(self, tensor: Tensor) -> _Cell | None:
        """That of a plain tensor whose storage was made on this tape, as most are."""
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # it has none
            return None
        cell = self._cells.get(id(storage))
        if cell is None or cell.outside or cell() is not storage:
            return None
        return cell if storages.is_plain_view(tensor) else None

    def _cell_of(self, tensor: Tensor) -> _Cell:
        storage = tensor.untyped_storage()
        cell = self._cells.get(id(storage))
        if cell is None or cell() is not storage:
            cell = self._cells[id(storage)] = _Cell(storage)
            cell.value, cell.outside = self._new_value(SOURCE, storage, tensor, True), True
        return cell

    def record(self, traits: Traits, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation, and add it to the program if it can be replayed."""
        func = traits.operation
        if not traits.ordinary or self._timed:
            return self._record_any(func, traits, args, kwargs)
        inputs: list[int] = []
        self._describable = True
        described = self._describe(args, inputs)
        named = self._describe_named(kwargs, inputs) if kwargs else kwargs
        result = call(*args, **kwargs) if kwargs else call(*args)
        if not self._describable:
            self._note_outputs(result, SOURCE)
            return result
        operations, producers = self._program.operations, self._program.producers
        if call is traits.binding and not kwargs:  # its result is plain, and new
            storage = result.untyped_storage()
            cell = self._cells[id(storage)] = _Cell(storage)
            cell.value, cell.outside = len(producers), False
            producers.append(len(operations))
            outputs: Pairs = ((0, cell.value),)
        else:
            outputs = self._note_outputs(result, len(operations))
        operations.append(_make(Operation, (func, described, named, (*inputs,), outputs, (), None)))
        self._read.update(inputs)
        return result

    def _record_any(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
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
        outputs = self._note_outputs(result, index) if traits.makes_tensors else ()
        if recorded and described is not None:
            operation = Operation(func, *described, tuple(inputs), outputs, tuple(writes), random)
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
            described += self._describe(args[1:], inputs)
        else:
            described = self._describe(args, inputs)
        return described, self._describe_named(kwargs, inputs)

    def _describe_named(self, kwargs: dict[str, Any], inputs: list[int]) -> dict[str, Any]:
        if CONSTANTS.issuperset(map(type, kwargs.values())):
            return kwargs
        return dict(zip(kwargs, self._describe(kwargs.values(), inputs), strict=True))

    def _describe(self, items: Iterable[Any], inputs: list[int]) -> list[Any]:
        """With a `Ref` for each tensor, whose value is added to `inputs`."""
        described = []
        for item in items:
            kind = type(item)
            if kind in CONSTANTS:
                pass
            elif kind is list or kind is Ref:
                item = (
                    self._describe(item, inputs) if item and type(item[0]) is not int else [*item]
                )
            elif (kind is Tensor and (cell := self._own_cell(item))) or (
                is_plain(item) and (cell := self._cell_of(item))
            ):
                if not cell.outside and (cell.value in self._blank or not cell().resizable()):  # type: ignore[union-attr]
                    cell.value = self._written_unseen(item.untyped_storage(), item)
                inputs.append(cell.value)
                item = cell.value, layout_of(item)
            elif isinstance(item, Tensor):
                item, self._describable = None, False
            described.append(item)
        return described

    def _written_unseen(self, storage: UntypedStorage, tensor: Tensor) -> int:
        """A new source, for what was put into a storage outside PyTorch."""
        if storage.resizable():
            return self._new_value(SOURCE, storage, tensor)
        with storages.unobserved():  # NumPy has a view of it, and may write at any time
            return self._new_value(SOURCE, storages.copy_of(storage), None)

    def _before_write(self, cell: _Cell) -> None:
        storage = cell()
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

    def _note_outputs(self, result: Any, index: int) -> Pairs:
        outputs, cells, producers = [], self._cells, self._program.producers
        for position, tensor in enumerate((result,) if type(result) is Tensor else flatten(result)):
            if is_plain(tensor):
                storage = tensor.untyped_storage()
                cell = cells.get(id(storage))
                if cell is None or cell() is not storage:  # else an alias of an argument
                    cell = cells[id(storage)] = _Cell(storage)
                    cell.value, cell.outside = len(producers), False
                    if index == SOURCE:
                        self._new_value(SOURCE, storage, tensor)
                    else:
                        producers.append(index)
                    outputs.append((position, cell.value))
        return tuple(outputs)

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
