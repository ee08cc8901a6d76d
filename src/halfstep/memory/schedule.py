"""Run some of a program's operations again, and free each result at its last use."""

import functools
from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.internals.replays import below_autograd
from halfstep.memory import scratch, storages
from halfstep.memory.program import CONSTANTS, Operation, Program, Ref, Shape, flatten, traits_of

# Each value's storage, or better any tensor on it, from which a view is quicker to make.
Values = dict[int, Tensor | UntypedStorage]
# Follows each operation, with its index and the bytes that its kernel has held for a while.
Inspect = Callable[[int, Values, int], None]


class _Step(NamedTuple):
    """One operation of a schedule."""

    operation: int
    call: Callable[..., Any]
    copied: list[int]  # values that it writes to, and that are still needed as they were
    freed: list[int]


class Schedule:
    """The way to some values from those that are held. It serves all programs of one wiring.

    Attributes:
        order: The operations that run.
        starts: The held values that they read.
        checked: Targets that, between them, depend on all those operations.
    """

    def __init__(
        self, program: Program, targets: Collection[int], held: Container[int], keep: bool = True
    ) -> None:
        """Without `keep`, the targets are freed like any other value."""
        self.order, self.starts = program.needed(targets, held)
        self.checked = program.last_results(self.order, targets)
        wanted = set(targets if keep else ())
        last_use = {value: i for i in self.order for value in program.operations[i].inputs}
        self._steps = []
        for index in self.order:
            operation = program.operations[index]
            touched = {*operation.inputs, *operation.results()}
            freed = [value for value in touched - wanted if last_use.get(value, index) == index]
            copied = [old for old, _ in operation.writes if old in self.starts or old not in freed]
            traits = traits_of(operation.func)
            self._steps.append(_Step(index, traits.binding or traits.call, copied, freed))

    def run(self, program: Program, alive: Values, inspect: Inspect | None = None) -> None:
        """Turn `alive` from the starts into the targets."""
        operations = program.operations
        # Some kernels make what backward needs only in grad mode.
        with torch.enable_grad(), below_autograd():
            for index, call, copied, freed in self._steps:
                func, args, kwargs, inputs, outputs, writes, random = operations[index]
                place = alive
                if writes:
                    place = {value: alive[value] for value in inputs}
                    for value in copied:
                        place[value] = storages.copy_of(storage_of(place[value]))
                    for before, after in writes:
                        alive.setdefault(after, place[before])
                args = _filled(args, place)
                if kwargs and not CONSTANTS.issuperset(map(type, kwargs.values())):
                    kwargs = dict(zip(kwargs, _filled([*kwargs.values()], place), strict=True))
                if random is None:
                    result = call(*args, **kwargs)
                else:
                    result = _draw_again(operations[index], args, kwargs)
                result = (result,) if type(result) is Tensor else flatten(result)
                for position, value in outputs:
                    if value not in alive:
                        alive[value] = result[position]
                unseen = 0 if inspect is None else scratch.of_call(func, args, result)
                del args, kwargs, result, place
                if inspect is not None:
                    inspect(index, alive, unseen)
                for value in freed:
                    del alive[value]


def storage_of(value: Tensor | UntypedStorage) -> UntypedStorage:
    return value.untyped_storage() if isinstance(value, Tensor) else value


def tensor_of(values: Values, value: int, layout: storages.Layout) -> Tensor:
    """A value as a tensor of this layout, by the cheapest way."""
    dtype, offset, sizes, strides = layout
    base: Any = values[value]
    if type(base) is not Tensor or base.dtype is not dtype:
        base = values[value] = storages.view(storage_of(base), layout)
    elif base.shape != sizes or base.stride() != strides or base.storage_offset() != offset:
        return base.as_strided(sizes, strides, offset)
    return base


def _filled(described: list[Any], values: Values) -> list[Any]:
    items = described.copy()
    for position, item in enumerate(described):
        kind = type(item)
        if kind is Ref:
            items[position] = tensor_of(values, item[0], item[1])
        elif kind is list:
            items[position] = _filled(item, values)
        elif kind is Shape:
            dtype, _, sizes, strides = item.layout
            items[position] = torch.empty_strided(sizes, strides, dtype=dtype, device=item.device)
    return items


def _draw_again(operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
    assert operation.random is not None
    generator, then = operation.random
    seeded = _with_generator(operation.func)
    if seeded is not None:  # other threads may be drawing from the original
        private = generator.clone_state()
        private.set_state(then)
        position = seeded[1]
        if position < len(args):
            args[position] = private
        else:
            kwargs = {**kwargs, "generator": private}
        return seeded[0](*args, **kwargs)
    now = generator.get_state()
    try:
        generator.set_state(then)
        return operation.func(*args, **kwargs)
    finally:
        generator.set_state(now)


@functools.cache
def _with_generator(operation: Any) -> tuple[Any, int] | None:
    """The overload of a random operation that differs at most by a generator, and its position."""

    def others(overload: Any) -> list[tuple[str, str]]:
        arguments = internals.schema(overload).arguments
        return [(each.name, str(each.type)) for each in arguments if each.name != "generator"]

    packet = operation.overloadpacket
    for overload in (operation, *(getattr(packet, name) for name in packet.overloads())):
        names = [each.name for each in internals.schema(overload).arguments]
        if "generator" in names and others(overload) == others(operation):
            return overload, names.index("generator")
    return None
