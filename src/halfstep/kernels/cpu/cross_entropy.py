"""The loss kernel: a row's loss and gradient, with one exponential for each logit.

One thread takes a whole row, in vectors of a fixed width, so results depend on neither the thread
count nor the registers.
"""

import functools
import math
import operator

import torch
from torch import Tensor

from halfstep.kernels import bounds
from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import Array, Variable, sweep, when
from halfstep.kernels.cpu.threads import Plan, Worker
from halfstep.kernels.cpu.values import F32, I64, Value, call_llvm, constant, exp, where
from halfstep.kernels.formats import KINDS

_LANES = 32


def _larger(first: Value, second: Value) -> Value:
    return where(first > second, first, second)


def _rows(kind: int, *given: Value) -> None:
    worker = Worker(*given)
    width, ignored = worker.arguments[0], worker.arguments[1]
    logits, grads = (Floats(kind, worker.addresses[i]) for i in (0, 1))
    losses, weights = (Array(worker.addresses[i], F32) for i in (2, 3))
    targets, powers = Array(worker.addresses[4], I64), worker.scratch(width)

    def by_lanes(number: float) -> dict[int, Variable]:
        return {n: Variable(constant(width.builder, F32, number).spread(n)) for n in (_LANES, 1)}

    for row in worker.jobs():
        start, tops, sums = row * width, by_lanes(-math.inf), by_lanes(0)
        for i, lanes in sweep(0, width, _LANES):
            tops[lanes].value = _larger(logits[start + i, lanes], tops[lanes].value)
        top = _larger(tops[_LANES].value.reduce(_larger), tops[1].value)
        for i, lanes in sweep(0, width, _LANES):  # a NaN comes through here
            powers[i] = power = exp(logits[start + i, lanes] - top)
            sums[lanes].value += power
        total = sums[_LANES].value.reduce(operator.add) + sums[1].value
        counts = targets[row] != ignored
        target, share = where(counts, targets[row], 0), Variable(constant(width.builder, F32, 1))
        with when(weights.address != 0):
            share.value = weights[target]
        loss = call_llvm("log.f32", F32, total) - (logits[start + target, 1] - top)
        losses[row] = where(counts, loss * share.value, 0)
        factor = where(counts, share.value, 0) / total
        powers[target] -= total
        for i, lanes in sweep(0, width, _LANES):
            grads[start + i] = powers[i, lanes] * factor


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """As `kernels.cross_entropy.forward`."""
    bounds.check_storages((logits, target, weight), "an operand of a loss")
    logits, target, (count, width) = logits.contiguous(), target.contiguous(), logits.shape
    assert target.shape == (count,) and target.dtype is torch.long
    assert weight is None or (weight.shape, weight.dtype) == ((width,), torch.float32)
    for each in target.tolist():
        if not 0 <= each < width and each != ignore_index:
            raise IndexError(f"Target {each} is out of bounds.")
    losses, grads = logits.new_empty(count, dtype=torch.float32), torch.empty_like(logits)
    plan = _plan(logits.dtype, count, width, ignore_index, torch.get_num_threads())
    plan.run(logits, grads, losses, None if weight is None else weight.contiguous(), target)
    return losses, grads


@functools.lru_cache(maxsize=64)
def _plan(dtype: torch.dtype, count: int, width: int, ignore_index: int, threads: int) -> Plan:
    return Plan(span_of(_rows, KINDS[dtype]), [width, ignore_index], count, width, threads)
