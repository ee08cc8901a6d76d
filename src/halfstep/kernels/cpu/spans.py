"""The inner loops, compiled on first use for each combination of formats.

Each factory returns a C function with `SPAN_SIGNATURE`, which joins a rule to a storage format.
"""

import functools
from typing import Any

from numba import cfunc
from numpy import float32, float64, int64, uint32

from halfstep.kernels.cpu import formats, packing, rules
from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.formats import load, read_master, write_master
from halfstep.kernels.cpu.intrinsics import SPAN_SIGNATURE, on_stack, pointer
from halfstep.kernels.cpu.packing import TILE
from halfstep.kernels.packing import GROUP

# The columns of a launch table.
SPAN, SIZE, GRAD, WEIGHT, EXTRA, STEP, SEED, MOMENTS = range(8)

_span = functools.partial(cfunc, SPAN_SIGNATURE)


@functools.cache
def sum_squares(kind: int) -> Any:
    def sum_squares(row: int, start: int, stop: int, scalars: int) -> Any:
        grad = pointer(row, int64)[GRAD]
        total = float64(0)
        for i in range(start, stop):
            value = float64(load(kind, grad, i))  # no finite fp32 square overflows fp64
            total += value * value
        return total

    return compiled(_span, sum_squares, kind, fastmath={"reassoc", "contract"})


@functools.cache
def adam(weight_kind: int, grad_kind: int, amsgrad: bool) -> Any:
    def adam(row: int, start: int, stop: int, scalars: int) -> Any:
        at, given = pointer(row, int64), pointer(scalars, float64)
        grad, weight, extra = at[GRAD], at[WEIGHT], at[EXTRA]
        means, squares = pointer(at[MOMENTS], float32), pointer(at[MOMENTS + 1], float32)
        largest = pointer(at[MOMENTS + 2] if amsgrad else 0, float32)
        settings = rules.adam_settings(given, pointer(at[STEP], float32)[0])
        for i in range(start, stop):
            master, g = read_master(weight_kind, weight, extra, i), load(grad_kind, grad, i)
            master, mean, square = rules.adam_moments(settings, master, g, means[i], squares[i])
            means[i], squares[i] = mean, square
            if amsgrad:
                square = largest[i] if largest[i] > square else square
                largest[i] = square
            master = rules.adam_master(settings, master, mean, square)
            write_master(weight_kind, weight, extra, i, master)
        return 0.0

    return compiled(_span, adam, weight_kind, grad_kind, amsgrad)


@functools.cache
def sgd(weight_kind: int, grad_kind: int, with_momentum: bool) -> Any:
    def sgd(row: int, start: int, stop: int, scalars: int) -> Any:
        at, given = pointer(row, int64), pointer(scalars, float64)
        grad, weight, extra = at[GRAD], at[WEIGHT], at[EXTRA]
        velocities = pointer(at[MOMENTS] if with_momentum else 0, float32)
        settings = rules.sgd_settings(given)
        for i in range(start, stop):
            master, g = read_master(weight_kind, weight, extra, i), load(grad_kind, grad, i)
            velocity = velocities[i] if with_momentum else float32(0)
            master, velocity = rules.sgd_step(settings, with_momentum, master, g, velocity)
            if with_momentum:
                velocities[i] = velocity
            write_master(weight_kind, weight, extra, i, master)
        return 0.0

    return compiled(_span, sgd, weight_kind, grad_kind, with_momentum)


@functools.cache
def compact(weight_kind: int, grad_kind: int, moments: int) -> Any:
    """Adam has two moments, SGD one or none. They are fp32 only in one tile on the stack."""

    def compact(row: int, start: int, stop: int, scalars: int) -> Any:
        at, given = pointer(row, int64), pointer(scalars, float64)
        grad, weight, extra, step = at[GRAD], at[WEIGHT], at[EXTRA], pointer(at[STEP], float32)[0]
        means, squares = on_stack(TILE, float32), on_stack(TILE, float32)
        noise, key = on_stack(TILE, uint32), packing.mix(packing.mix(int64(step)) + at[SEED])
        if moments == 2:
            for_adam = rules.adam_settings(given, step)
        else:
            for_sgd = rules.sgd_settings(given)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            groups = (count + GROUP - 1) // GROUP
            packing.draw(noise, key, first)
            if moments >= 1:
                packing.read_means(means, at[MOMENTS], at[MOMENTS + 1], first, groups)
            if moments == 2:
                codes, grids = at[MOMENTS + 2], at[MOMENTS + 3]
                packing.read_squares(squares, means, codes, grids, first, groups)
            for j in range(count):
                master = formats.read_compact_master(weight_kind, weight, extra, first + j)
                g = load(grad_kind, grad, first + j)
                if moments == 2:
                    master, mean, square = rules.adam_moments(
                        for_adam, master, g, means[j], squares[j]
                    )
                    master = rules.adam_master(for_adam, master, mean, square)
                    means[j], squares[j] = mean, square
                else:
                    master, means[j] = rules.sgd_step(for_sgd, moments == 1, master, g, means[j])
                formats.write_compact_master(
                    weight_kind, weight, extra, first + j, master, noise[j]
                )
            if moments == 2:
                packing.write_squares(squares, means, noise, codes, grids, first, groups)
            if moments >= 1:
                packing.write_means(means, noise, at[MOMENTS], at[MOMENTS + 1], first, groups)
        return 0.0

    return compiled(_span, compact, weight_kind, grad_kind, moments)


@functools.cache
def advance_step() -> Any:
    """Adds 1 to a row's step count: torch takes microseconds for each."""

    def advance_step(row: int, start: int, stop: int, scalars: int) -> Any:
        pointer(pointer(row, int64)[STEP], float32)[0] += float32(1)
        return 0.0

    return compiled(_span, advance_step)
