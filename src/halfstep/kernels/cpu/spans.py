"""The inner loops, compiled on first use for each combination of formats.

Each factory returns a C function with `SPAN_SIGNATURE`. The arithmetic follows
`kernels.reference` operation for operation, with no fused multiply-add.
"""

import functools
import math
from typing import Any

from numba import cfunc
from numpy import float32, float64, int64

from halfstep.kernels.cpu.compiling import compiled
from halfstep.kernels.cpu.formats import load, read_master, write_master
from halfstep.kernels.cpu.intrinsics import SPAN_SIGNATURE, pointer

# The columns of a launch table.
SPAN, SIZE, GRAD, WEIGHT, EXTRA, STEP, MOMENTS = range(7)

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
        multiplier, lr, beta1, beta2 = float32(given[0]), given[1], given[2], given[3]
        eps, decay, decoupled = float32(given[4]), given[5], given[6] != 0
        shrink = float32(1 - lr * decay if decoupled else 1)
        penalty = float32(0 if decoupled else decay)
        take1, keep2, take2 = float32(1 - beta1), float32(beta2), float32(1 - beta2)
        step = float64(pointer(at[STEP], float32)[0])
        step_size = float32(lr / (1 - beta1**step))
        correction = float32(1 / math.sqrt(1 - beta2**step))
        for i in range(start, stop):
            master = read_master(weight_kind, weight, extra, i) * shrink
            g = load(grad_kind, grad, i) * multiplier
            g = g + master * penalty if penalty != 0 else g
            mean = means[i] + (g - means[i]) * take1
            square = squares[i] * keep2 + g * take2 * g
            means[i], squares[i] = mean, square
            if amsgrad:
                square = largest[i] if largest[i] > square else square
                largest[i] = square
            master -= mean / (float32(math.sqrt(square)) * correction + eps) * step_size
            write_master(weight_kind, weight, extra, i, master)
        return 0.0

    return compiled(_span, adam, weight_kind, grad_kind, amsgrad)


@functools.cache
def sgd(weight_kind: int, grad_kind: int, with_momentum: bool) -> Any:
    def sgd(row: int, start: int, stop: int, scalars: int) -> Any:
        at, given = pointer(row, int64), pointer(scalars, float64)
        grad, weight, extra = at[GRAD], at[WEIGHT], at[EXTRA]
        velocities = pointer(at[MOMENTS] if with_momentum else 0, float32)
        multiplier, lr, momentum = float32(given[0]), float32(given[1]), float32(given[2])
        take, decay = float32(1 - given[3]), float32(given[4])
        nesterov, first = given[5] != 0, given[7] != 0
        for i in range(start, stop):
            master = read_master(weight_kind, weight, extra, i)
            g = load(grad_kind, grad, i) * multiplier
            g = g + master * decay if decay != 0 else g
            if with_momentum:
                later = velocities[i] * momentum + g * take
                velocity = g if first else later
                velocities[i] = velocity
                g = g + velocity * momentum if nesterov else velocity
            write_master(weight_kind, weight, extra, i, master - g * lr)
        return 0.0

    return compiled(_span, sgd, weight_kind, grad_kind, with_momentum)


@functools.cache
def advance_step() -> Any:
    """Adds 1 to a row's step count: torch takes microseconds for each."""

    def advance_step(row: int, start: int, stop: int, scalars: int) -> Any:
        pointer(pointer(row, int64)[STEP], float32)[0] += float32(1)
        return 0.0

    return compiled(_span, advance_step)
