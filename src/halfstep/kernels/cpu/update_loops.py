"""The inner loops of the norm and the update. The update has one for each storage format.

`compiler.span_of` compiles one on first use, for each combination of its leading arguments.
"""

from collections.abc import Callable
from typing import Any

from halfstep.kernels.cpu import values
from halfstep.kernels.cpu.formats import CompactMasters, ExactMasters, Floats
from halfstep.kernels.cpu.loops import Array, Variable, loop, on_stack, sweep
from halfstep.kernels.cpu.moments import TILE, Tile, mix
from halfstep.kernels.cpu.values import F32, F64, I8, I32, I64, Value, constant, fma, minimum
from halfstep.kernels.rules import OPERATORS, Codec, Formula, Term, evaluate

_FUNCTIONS = {**OPERATORS, **{name: getattr(values, name) for name in ("where", "sqrt", "power")}}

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


def _bind(
    formula: Formula, at: Array, given: Array, masters: Any, grads: Floats
) -> Callable[..., list[Value]]:
    """A function that works out terms for one vector, and loads only what they need.

    `given` holds the gradients' multiplier, and then the rule's numbers.
    """
    for_tensor = {
        **_FUNCTIONS,
        "number": lambda index: given[1 + index],
        "step": lambda: Array(at[STEP], F32)[0].to(F64),
    }
    scalars = [evaluate(term, for_tensor, {}).to(F32) for term in formula.scalars]
    multiplier = given[0].to(F32)

    def work_out(terms: list[Term], i: Value, n: int, moment: Any, known: Any) -> list[Value]:
        functions = {
            **_FUNCTIONS,
            "weight": lambda: masters.read(i, n),
            "grad": lambda: grads[i, n] * multiplier,
            "moment": moment,
            "scalar": scalars.__getitem__,
        }
        return [evaluate(term, functions, known).spread(n) for term in terms]

    return work_out


def exact(
    formula: Formula, weight_kind: int, grad_kind: int,
    row: Value, start: Value, stop: Value, given: Value,
) -> None:  # fmt: skip
    at = Array(row, I64)
    masters = ExactMasters(Floats(weight_kind, at[WEIGHT]), at[EXTRA])
    work_out = _bind(formula, at, Array(given, F64), masters, Floats(grad_kind, at[GRAD]))
    held = [Array(at[MOMENTS + index], F32) for index in range(len(formula.moments))]
    for i, n in sweep(start, stop):
        old = [array[i, n] for array in held]
        master, *new = work_out([formula.weight, *formula.moments], i, n, old.__getitem__, {})
        for array, moment in zip(held, new, strict=True):
            array[i] = moment
        masters.write(i, master)


def compact(
    formula: Formula, weight_kind: int, grad_kind: int,
    row: Value, start: Value, stop: Value, given: Value,
) -> None:  # fmt: skip
    """The moments are fp32 only in one tile on the stack.

    Three short loops beat one long one: the new moments, the square's root, and the master.
    """
    at = Array(row, I64)
    masters = CompactMasters(Floats(weight_kind, at[WEIGHT]), Array(at[EXTRA], I8))
    work_out = _bind(formula, at, Array(given, F64), masters, Floats(grad_kind, at[GRAD]))
    packed = [at[MOMENTS + index] for index in range(2 * len(formula.codecs))]
    key = mix(mix(Array(at[STEP], F32)[0].to(I32)) + at[SEED].to(I32))
    for first in loop(start, stop, TILE):
        tile = Tile(packed, first, minimum(stop - first, TILE), key)
        staged = list(zip(formula.moments, (tile.means, tile.squares), strict=False))
        for j, n in tile.sweep() if staged else ():
            new = work_out([*formula.moments], first + j, n, tile.read(j, n).__getitem__, {})
            for (_, array), moment in zip(staged, new, strict=True):
                array[j] = moment
        roots = on_stack(first, F32, TILE) if Codec.SQUARE in formula.codecs else None
        for j, n in tile.draw():
            if roots is not None:
                roots[j] = values.sqrt(tile.squares[j, n])
        if roots is not None:
            staged.append((("sqrt", formula.moments[1]), roots))
        for j, n in tile.sweep():  # LLVM drops the loads that the rule has no use for
            known, old = {term: array[j, n] for term, array in staged}, tile.read(j, n)
            (master,) = work_out([formula.weight], first + j, n, old.__getitem__, known)
            masters.write(first + j, master, tile.noise[j, n])
        tile.write()


def advance_step(row: Value, start: Value, stop: Value, scalars: Value) -> None:
    """Adds 1 to a row's step count: torch takes microseconds for each."""
    count = Array(Array(row, I64)[STEP], F32)
    count[0] += 1
