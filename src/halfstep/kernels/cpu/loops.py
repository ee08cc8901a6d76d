"""Arrays, variables and loops, for kernels that are written with `values`.

Such a kernel is a Python function that runs once, while it is compiled. So Python's own `if` and
`range` choose and unroll code, and the loops here run their body once to write it down.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from halfstep.kernels.cpu.values import I8, I64, Operand, Value, bits_in, constant, vector_of

FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
LANES = 16 if "+avx512f" in FEATURES else 8  # of 32 bits, in a register


class Array:
    """`array[i]` is an element, and `array[i, n]` a vector of the `n` from there on."""

    def __init__(self, address: Value, kind: Any) -> None:
        self.address, self.type, self._builder = address, kind, address.builder
        self._start = self._builder.inttoptr(address.raw, kind.as_pointer())

    def _place(self, index: Operand, lanes: int) -> Any:
        element = self._builder.gep(self._start, [constant(self._builder, I64, index).raw])
        return self._builder.bitcast(element, vector_of(self.type, lanes).as_pointer())

    def __getitem__(self, key: Operand | tuple[Operand, int]) -> Value:
        index, lanes = key if isinstance(key, tuple) else (key, 1)
        return Value(self._builder, self._builder.load(self._place(index, lanes), align=1))

    def __setitem__(self, index: Operand, value: Value) -> None:
        self._builder.store(value.raw, self._place(index, value.lanes), align=1)

    def __add__(self, elements: Operand) -> "Array":
        return Array(self.address + elements * (bits_in(self.type) // 8), self.type)


class Variable:
    """A value that a loop carries from one round to the next."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


def on_stack(beside: Value, kind: Any, count: int) -> Array:
    memory = cgutils.alloca_once(beside.builder, I8, size=count * bits_in(kind) // 8)
    memory.align = 64
    return Array(Value(beside.builder, beside.builder.ptrtoint(memory, I64)), kind)


def loop(start: Operand, stop: Value, step: Operand = 1) -> Iterator[Value]:
    counter = Variable(constant(stop.builder, I64, start))
    for index in repeat(stop, lambda: counter.value):
        yield index
        counter.value = index + step


def repeat(stop: Value, next_index: Callable[[], Value]) -> Iterator[Value]:
    """A loop that ends at the first index that is not below `stop`."""
    builder = stop.builder
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = next_index()
    builder.cbranch((index < stop).raw, body, end)
    builder.position_at_end(body)
    yield index
    builder.branch(test).set_metadata("llvm.loop", _as_written(builder.module))
    builder.position_at_end(end)


def _as_written(module: Any) -> Any:
    """Loop metadata against vectorising and unrolling, which would only lengthen compilation."""
    hints = [
        module.add_metadata(
            [ir.MetaDataString(module, "llvm.loop.isvectorized"), ir.IntType(32)(1)]
        ),
        module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")]),
    ]
    node = ir.MDValue(module, hints, name=str(len(module.metadata)))
    node.operands = (node, *hints)  # LLVM wants it to begin with itself
    return node


def sweep(start: Operand, stop: Value, lanes: int = LANES) -> Iterator[tuple[Value, int]]:
    """Index and lane count: whole vectors, then one element at a time."""
    rest = stop - (stop - start) % lanes
    for index in loop(start, rest, lanes):
        yield index, lanes
    for index in loop(rest, stop):
        yield index, 1


def when(condition: Value) -> Any:
    """A context, whose code runs only if a scalar condition holds."""
    return condition.builder.if_then(condition.raw)
