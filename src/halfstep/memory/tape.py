"""Write down the ATen operations of a region while its Python code runs, once."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import devices
from halfstep.memory import offload, storages
from halfstep.memory.holders import Resident
from halfstep.memory.operations import Traits, argument
from halfstep.memory.program import SOURCE, Operation, Program, Ref, Shape, flatten
from halfstep.memory.storages import is_plain, layout_of


class Cell:
    """A storage that the tape has met, and the value that it holds now."""

    __slots__ = ("outside", "storage", "value")

    def __init__(self, storage: UntypedStorage, value: int, outside: bool) -> None:
        self.storage = weakref.ref(storage)  # an address could be reused
        self.value, self.outside = value, outside


class Tape:
    def __init__(self, timed: bool = False) -> None:
        self.program = Program()
        self.sources: dict[int, Resident] = {}
        self.state: set[int] = set()  # outside storages as this region has left them
        self.blank: set[int] = set()  # allocated, and not yet filled by anything that we saw
        self.unreplayable: set[int] = set()  # sources that this region made itself
        self.seconds: list[float] | None = [] if timed else None  # by operation
        self._cells: dict[int, Cell] = {}
        self._read: set[int] = set()
        self._describable = True

    def cell_of(self, tensor: Tensor) -> Cell:
        storage = tensor.untyped_storage()
        cell = self._cells.get(id(storage))
        if cell is None or cell.storage() is not storage:
            cell = self._cells[id(storage)] = Cell(storage, self._source(storage, tensor), True)
        return cell

    def record(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        written = self._written(traits, args, kwargs) if traits.writes else {}
        if not (written or traits.makes_tensors):
            return traits.call(*args, **kwargs)
        inputs: list[int] = []
        self._describable = traits.replayable
        described = self._describe_call(traits, args, kwargs, inputs) if traits.replayable else None
        producers = self.program.producers
        # A mere edit of something that must be held anyway is not worth a copy to replay it on.
        recorded = self._describable and (
            traits.makes_tensors or all(producers[cell.value] != SOURCE for cell in written)
        )
        random = None
        draws = traits.random and (not traits.random_if or argument(args, kwargs, traits.random_if))
        if recorded and (draws or traits.only_on_cpu):
            device = _device(args, kwargs)
            generator = _generator(device, args, kwargs) if draws else None
            random = None if generator is None else (generator, generator.get_state())
            recorded = random is not None if draws else device.type == "cpu"
        if recorded:
            self._read.update(inputs)
        for cell in written:
            self._before_write(cell)

        if recorded and self.seconds is not None:
            result = _timed(self.seconds, lambda: traits.call(*args, **kwargs))
        else:
            result = traits.call(*args, **kwargs)

        index = len(self.program.operations) if recorded else SOURCE
        writes = [self._after_write(cell, tensor, index) for cell, tensor in written.items()]
        outputs = self._note_outputs(result, index) if traits.makes_tensors else []
        if recorded and described is not None:
            self.program.operations.append(
                Operation(func, *described, inputs, outputs, writes, random)
            )
            if traits.uninitialised:
                self.blank.update(value for _, value in outputs)
        return result

    def _written(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> dict[Cell, Tensor]:
        if traits.writes_if is not None and not argument(args, kwargs, traits.writes_if):
            return {}
        written = {}
        for tensor in flatten([argument(args, kwargs, which) for which in traits.writes]):
            if isinstance(tensor, Tensor) and storages.has_storage(tensor):
                cell = self.cell_of(tensor)
                written[cell] = tensor
                fills = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
                if traits.overwrites and fills:
                    self.blank.discard(cell.value)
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
        cell = self.cell_of(item)
        if not cell.outside:
            storage = item.untyped_storage()
            if not storage.resizable():  # NumPy has a view of it, and may write at any time
                with storages.unobserved():
                    cell.value = self._source(storages.copy_of(storage), None)
                self.unreplayable.add(cell.value)
            elif cell.value in self.blank:  # whatever is in it was put there behind our back
                cell.value = self._source(storage, item)
                self.unreplayable.add(cell.value)
        inputs.append(cell.value)
        return Ref(cell.value, layout_of(item))

    def _before_write(self, cell: Cell) -> None:
        storage = cell.storage()
        if storage is not None:
            offload.forget_copy(storage)
        source = self.sources.get(cell.value)
        if source is not None and source.witness is not None:
            if cell.value in self._read:
                with storages.unobserved():
                    self.sources[cell.value] = Resident(storages.copy_of(source.storage))
            else:
                del self.sources[cell.value]

    def _after_write(self, cell: Cell, tensor: Tensor, index: int) -> tuple[int, int]:
        before, producers = cell.value, self.program.producers
        if index == SOURCE or producers[before] == SOURCE:
            cell.value = self._source(tensor.untyped_storage(), tensor)
            (self.state if cell.outside else self.unreplayable).add(cell.value)
        else:
            cell.value = len(producers)
            producers.append(index)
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
            if index == SOURCE:
                value = self._source(storage, tensor)
                self.unreplayable.add(value)
            else:
                value = len(self.program.producers)
                self.program.producers.append(index)
            self._cells[id(storage)] = Cell(storage, value, False)
            outputs.append((position, value))
        return outputs

    def _source(self, storage: UntypedStorage, witness: Tensor | None) -> int:
        value = len(self.program.producers)
        self.program.producers.append(SOURCE)
        self.sources[value] = Resident(storage, witness)
        return value


def _device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    first = next((item.device for item in args if isinstance(item, Tensor)), None)
    return kwargs.get("device") or first or torch.device("cpu")


def _generator(device: torch.device, args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """The one that a random operation will draw from, if it can be rewound."""
    for item in (*args, *kwargs.values()):
        if isinstance(item, torch.Generator):
            return item
    return devices.default_generator(device)


def _timed(seconds: list[float], call: Callable[[], Any]) -> Any:
    def now() -> float:
        devices.synchronize()
        return time.perf_counter()

    start = now()
    result = call()
    seconds.append(now() - start)
    return result
