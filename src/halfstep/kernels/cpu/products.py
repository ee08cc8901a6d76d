"""The product of `kernels.products`, with the same bits. It works as the linear kernel does.

Of a symmetric result it computes the lower half, and copies that to the upper. Both halves would
be sums of the same terms in the same order, so that changes no bit.
"""

import functools
import struct

import torch
from torch import Tensor

from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import Variable, loop, when
from halfstep.kernels.cpu.panels import Blocks, Operand, blocks, threads_for
from halfstep.kernels.cpu.threads import Plan, Worker
from halfstep.kernels.cpu.values import F32, I32, Value, maximum, minimum, where
from halfstep.kernels.formats import BF16
from halfstep.kernels.products import Product


def _product(*given: Value) -> None:
    worker = Worker(*given)
    rows, columns, depth, block_rows, block_columns, halved, *rest = (
        worker.arguments[i] for i in range(12)
    )
    out, addend = Floats(BF16, worker.addresses[0]), Floats(BF16, worker.addresses[1])
    left = Operand(Floats(BF16, worker.addresses[2]), *rest[0:2])
    right = Operand(Floats(BF16, worker.addresses[3]), *rest[2:4])
    alpha, beta = (bits.to(I32).view(F32) for bits in rest[4:])
    scratch = Blocks(worker, block_rows, block_columns)
    symmetric, blocks_down = halved != 0, (rows + block_rows - 1) // block_rows
    for job in worker.jobs():
        row, column = job % blocks_down * block_rows, job // blocks_down * block_columns
        height = minimum(rows - row, block_rows)

        def width_above(stop: Value, column: Value = column) -> Value:
            """Of what this block computes of the rows before `stop`."""
            end = where(symmetric, stop, columns)
            return maximum(minimum(end - column, block_columns), 0)

        for strip in scratch.multiply(left, right, (row, column), height, width_above, depth):
            top, stop = strip.top, strip.top + strip.height
            for line in loop(0, strip.height):
                start = (top + line) * columns + column
                for j, sums in strip.row(line, width_above(top + line + 1)):
                    total = Variable(sums)
                    with when(addend.raw.address != 0):
                        total.value = sums * alpha + addend[start + j, sums.lanes] * beta
                    out[start + j] = total.value
            with when(symmetric):
                for j in loop(column, column + width_above(stop)):
                    for below in loop(maximum(top, j + 1), stop):
                        out.raw[j * columns + below] = out.raw[below * columns + j]


@functools.lru_cache(maxsize=1024)
def _plan(
    sizes: tuple[int, int, int], strides: tuple[int, ...], alpha: float, beta: float,
    symmetric: bool, threads: int,
) -> Plan:  # fmt: skip
    rows, columns, depth = sizes
    threads = threads_for(rows * columns * depth, threads)
    # Half of a symmetric result's blocks are empty.
    height, width, jobs = blocks(rows, columns, threads * (2 if symmetric and threads > 1 else 1))
    factors = struct.unpack("2i", struct.pack("2f", alpha, beta))
    arguments = [*sizes, height, width, symmetric, *strides, *factors]
    return Plan(span_of(_product), arguments, jobs, Blocks.scratch(height, width), threads)


def _launch(
    left: Tensor, right: Tensor, addend: Tensor | None, alpha: float, beta: float, symmetric: bool
) -> Tensor:
    (rows, depth), columns = left.shape, right.shape[1]
    fits = len(right) == depth and (addend is None or addend.shape == (rows, columns))
    dtypes = {each.dtype for each in (left, right, addend) if each is not None}
    if not fits or dtypes != {torch.bfloat16} or (symmetric and rows != columns):
        raise ValueError("A product needs bf16 matrices whose shapes fit together.")
    strides, out = (*left.stride(), *right.stride()[::-1]), left.new_empty(rows, columns)
    plan = _plan((rows, columns, depth), strides, alpha, beta, symmetric, torch.get_num_threads())
    plan.run(out, None if addend is None else addend.contiguous(), left, right)
    return out


product = Product(_launch)
