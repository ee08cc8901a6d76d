"""Recorded operations, and running some of them again.

A value is one state of one storage, known by its number. Writing to a storage makes a new value.
"""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from halfstep.memory import storages
from halfstep.memory.operations import traits_of, with_generator
from halfstep.memory.storages import Layout

SOURCE = -1  # the producer of a value that cannot be replayed, and has to be held


class Ref(NamedTuple):
    """A tensor argument."""

    value: int
    layout: Layout


class Shape(NamedTuple):
    """A tensor argument of which only the layout is read."""

    device: torch.device
    layout: Layout


class Operation(NamedTuple):
    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[int]
    outputs: list[tuple[int, int]]  # place among the results, and value
    writes: list[tuple[int, int]]  # value before, and after
    random: tuple[torch.Generator, Tensor] | None  # with its state before

    def results(self) -> list[int]:
        return [value for _, value in self.outputs] + [value for _, value in self.writes]


class Program:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.producers: list[int] = []  # by value

    def structure(self) -> int:
        """A hash of the operations and their wiring, which sizes do not change."""
        return hash(tuple([(id(op.func), *op.inputs) for op in self.operations]))

    def needed(self, targets: Iterable[int], held: Container[int]) -> tuple[list[int], set[int]]:
        """The operations that make `targets`, in order, and the values that they start from."""
        chosen: set[int] = set()
        starts: set[int] = set()
        waiting = [self.producers[value] for value in targets]
        while waiting:
            index = waiting.pop()
            if index not in chosen:
                chosen.add(index)
                for value in self.operations[index].inputs:
                    if value in held or self.producers[value] == SOURCE:
                        starts.add(value)
                    else:
                        waiting.append(self.producers[value])
        return sorted(chosen), starts

    def last_results(self, order: Sequence[int], targets: Container[int]) -> list[int]:
        """Targets that, between them, depend on all the operations in `order`.

        Only an operation's first result counts: later ones may be workspaces with unset bytes.
        """
        upstream: set[int] = set()
        found = []
        for index in reversed(order):
            operation = self.operations[index]
            results = operation.results()
            if upstream.isdisjoint(results):
                if results[0] not in targets:
                    continue
                found.append(results[0])
            upstream.update(operation.inputs)
        return found

    def replay(
        self,
        order: Sequence[int],
        starts: dict[int, UntypedStorage],
        targets: Collection[int],
        inspect: Callable[[int, dict[int, UntypedStorage]], None] | None = None,
    ) -> dict[int, UntypedStorage]:
        """Returns the targets; all else is freed at its last use.

        `inspect` is called after each operation with its index and the values then alive.
        """
        alive = dict(starts)
        last_use = {value: index for index in order for value in self.operations[index].inputs}
        for index in order:
            operation = self.operations[index]
            place = alive
            if operation.writes:
                place = {value: alive[value] for value in operation.inputs}
                for before, after in operation.writes:
                    if before in starts or before in targets or last_use[before] != index:
                        place[before] = storages.copy_of(place[before])
                    alive.setdefault(after, place[before])
            results = _run(operation, place)
            for position, value in operation.outputs:
                alive.setdefault(value, results[position].untyped_storage())
            del results, place
            if inspect is not None:
                inspect(index, alive)
            for value in (*operation.inputs, *operation.results()):
                if last_use.get(value, index) == index and value not in targets:
                    alive.pop(value, None)
        return alive


def flatten(result: Any) -> list[Any]:
    if not isinstance(result, (list, tuple)):
        return [result]
    items = []
    for part in result:
        items += flatten(part) if isinstance(part, (list, tuple)) else [part]
    return items


def _run(operation: Operation, values: dict[int, UntypedStorage]) -> list[Any]:
    args = [_fill(item, values) for item in operation.args]
    kwargs = {key: _fill(item, values) for key, item in operation.kwargs.items()}
    if operation.random is None:
        return flatten(traits_of(operation.func).call(*args, **kwargs))
    generator, then = operation.random
    seeded = with_generator(operation.func)
    if seeded is not None:  # other threads may be drawing from the original
        private = generator.clone_state()
        private.set_state(then)
        position = seeded[1]
        if position < len(args):
            args[position] = private
        else:
            kwargs["generator"] = private
        return flatten(seeded[0](*args, **kwargs))
    now = generator.get_state()
    try:
        generator.set_state(then)
        return flatten(operation.func(*args, **kwargs))
    finally:
        generator.set_state(now)


def _fill(item: Any, values: dict[int, UntypedStorage]) -> Any:
    kind = type(item)
    if kind is Ref:
        return storages.view(values[item.value], item.layout)
    if kind is list:
        return [_fill(each, values) for each in item]
    if kind is Shape:
        dtype, _, sizes, strides = item.layout
        return torch.empty_strided(sizes, strides, dtype=dtype, device=item.device)
    return item
