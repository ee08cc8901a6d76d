"""The inner loops of the update, each of which joins a rule to a storage format.

`emitting.span_of` compiles one on first use, for each combination of its leading arguments.
"""

from halfstep.kernels.cpu import rules
from halfstep.kernels.cpu.emitting import Array, Variable, loop, on_stack, sweep
from halfstep.kernels.cpu.formats import CompactMasters, ExactMasters, Floats
from halfstep.kernels.cpu.packing import TILE, Tile, mix
from halfstep.kernels.cpu.values import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Value,
    constant,
    fma,
    minimum,
    sqrt,
    where,
)

# The columns of a launch table, after the span and its size.
GRAD, WEIGHT, EXTRA, STEP, SEED, MOMENTS = range(2, 8)

# The same on any CPU, and so is the norm. One core reads several stretches faster than one.
_STRETCHES, _SUMS = 4, 8


def sum_squares(kind: int, row: Value, start: Value, stop: Value, scalars: Value) -> Value:
    grads, zero = Floats(kind, Array(row, I64)[GRAD]), constant(row.builder, F64, 0)

    def add(total: Variable, i: Value, lanes: int) -> None:
        value = grads[i, lanes].to(F64)  # its square is exact, and cannot overflow
        total.value = fma(value, value, total.value)

    length = (stop - start) // (_STRETCHES * _SUMS) * _SUMS
    totals, rest = [Variable(zero.spread(_SUMS)) for _ in range(_STRETCHES)], Variable(zero)
    for i in loop(start, start + length, _SUMS):
        for stretch, total in enumerate(totals):
            add(total, i + stretch * length, _SUMS)
    for i in loop(start + _STRETCHES * length, stop):
        add(rest, i, 1)
    return sum((total.value.reduce(Value.__add__) for total in totals), rest.value)


def adam(
    weight_kind: int, grad_kind: int, amsgrad: bool,
    row: Value, start: Value, stop: Value, scalars: Value,
) -> None:  # fmt: skip
    at = Array(row, I64)
    masters = ExactMasters(Floats(weight_kind, at[WEIGHT]), at[EXTRA])
    grads = Floats(grad_kind, at[GRAD])
    means, squares, *largest = (Array(at[MOMENTS + i], F32) for i in range(2 + amsgrad))
    rule = rules.Adam(Array(scalars, F64), Array(at[STEP], F32)[0])
    for i, n in sweep(start, stop):
        master = masters.read(i, n)
        mean, square = rule.moments(master, grads[i, n], means[i, n], squares[i, n])
        means[i], squares[i] = mean, square
        if amsgrad:
            largest[0][i] = square = where(largest[0][i, n] > square, largest[0][i, n], square)
        masters.write(i, rule.master(master, mean, sqrt(square)))


def sgd(
    weight_kind: int, grad_kind: int, with_momentum: bool,
    row: Value, start: Value, stop: Value, scalars: Value,
) -> None:  # fmt: skip
    at = Array(row, I64)
    masters = ExactMasters(Floats(weight_kind, at[WEIGHT]), at[EXTRA])
    grads, rule = Floats(grad_kind, at[GRAD]), rules.SGD(Array(scalars, F64))
    velocities = Array(at[MOMENTS], F32) if with_momentum else None
    for i, n in sweep(start, stop):
        masters.write(i, rule.step(masters.read(i, n), grads[i, n], velocities, i))


def compact(
    weight_kind: int, grad_kind: int, moments: int,
    row: Value, start: Value, stop: Value, scalars: Value,
) -> None:  # fmt: skip
    """Adam has two moments, SGD one or none. They are fp32 only in one tile on the stack."""
    at, given = Array(row, I64), Array(scalars, F64)
    masters = CompactMasters(Floats(weight_kind, at[WEIGHT]), Array(at[EXTRA], I8))
    grads, step = Floats(grad_kind, at[GRAD]), Array(at[STEP], F32)[0]
    packed = [at[MOMENTS + i] for i in range(2 * moments)]
    key = mix(mix(step.to(I32)) + at[SEED].to(I32))
    rule = rules.Adam(given, step) if moments == 2 else rules.SGD(given)
    for first in loop(start, stop, TILE):
        tile = Tile(packed, first, minimum(stop - first, TILE), key)
        if isinstance(rule, rules.Adam):
            _adam_tile(rule, tile, masters, grads)
        else:
            _sgd_tile(rule, tile, masters, grads)
        tile.write()


def _adam_tile(rule: rules.Adam, tile: Tile, masters: CompactMasters, grads: Floats) -> None:
    roots = on_stack(tile.first, F32, TILE)
    for j, n in tile.sweep():
        master, grad = masters.read(tile.first + j, n), grads[tile.first + j, n]
        tile.means[j], tile.squares[j] = rule.moments(master, grad, *tile.read(j, n))
    for j, n in tile.draw():
        roots[j] = sqrt(tile.squares[j, n])
    for j, n in tile.sweep():
        master = rule.master(masters.read(tile.first + j, n), tile.means[j, n], roots[j, n])
        masters.write(tile.first + j, master, tile.noise[j, n])


def _sgd_tile(rule: rules.SGD, tile: Tile, masters: CompactMasters, grads: Floats) -> None:
    velocities = tile.means if tile.moments else None
    for j, n in tile.draw():
        if tile.moments:
            (tile.means[j],) = tile.read(j, n)
    for j, n in tile.sweep():
        master, grad = masters.read(tile.first + j, n), grads[tile.first + j, n]
        masters.write(tile.first + j, rule.step(master, grad, velocities, j), tile.noise[j, n])


def advance_step(row: Value, start: Value, stop: Value, scalars: Value) -> None:
    """Adds 1 to a row's step count: torch takes microseconds for each."""
    count = Array(Array(row, I64)[STEP], F32)
    count[0] += 1
