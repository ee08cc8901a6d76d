"""The linear kernel: a matrix product that reads and writes 16 bits, and computes in fp32.

A fast product first copies blocks of its operands into the order that it reads them in (Goto and
van de Geijn, 2008). This one widens them as it does so, which costs nothing and leaves no fp32 copy
of a whole tensor. One thread takes a block of the output, and adds its terms in a fixed order: so
results depend on neither the thread count nor the width of the registers. Tensors may have any
strides, and no size is zero.

With `paired`, the operands are in bf16 and are multiplied as `Pairs`, and the bias and the results
are in fp32. Torch has no such product on a CPU.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.kernels import bounds
from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.formats import CompactMasters, Floats
from halfstep.kernels.cpu.loops import Array, Variable, loop, on_stack, repeat, sweep, when
from halfstep.kernels.cpu.pairs import Pairs
from halfstep.kernels.cpu.panels import Blocks, Operand, Strip, blocks, threads_for
from halfstep.kernels.cpu.threads import Plan, Worker
from halfstep.kernels.cpu.tiles import ROWS, prefetch
from halfstep.kernels.cpu.values import F32, I8, I16, I32, I64, Value, constant, minimum, where
from halfstep.kernels.formats import BF16, FP32, KINDS
from halfstep.kernels.pages import in_huge_pages

_STRETCH = 1 << 16  # elements of a term that a thread adds at once
_FIELDS = 17  # the arguments of one product
_ROLE = "an operand of a linear layer"

_Layout = tuple[torch.Size, tuple[int, ...]]


class _Product(NamedTuple):
    """`out = left @ right.T + bias`. Tensors are known by their places in `Plan.run`."""

    rows: int
    columns: int
    depth: int
    out: int  # contiguous
    bias: int  # contiguous, or None there
    left: tuple[int, int, int]  # with its strides; None there stands for the number 1
    right: tuple[int, int, int]
    pitch: int = 0  # if not 0, `out` is a sum to add to, whose rows are this far apart
    low: int = 0  # the remainder of a 24-bit sum; None there for one in fp32


class _Sum(NamedTuple):
    """The addresses of a gradient sum in fp32 and 0, or of one in bf16 and of its remainder."""

    total: Value
    low: Value

    def prefetch(self, corner: Value, pitch: Value) -> None:
        with when(self.low == 0):
            prefetch(Array(self.total, F32) + corner, pitch, ROWS)
        with when(self.low != 0):
            prefetch(Array(self.total, I16) + corner, pitch, ROWS)
            prefetch(Array(self.low, I8) + corner, pitch, ROWS)

    def add(self, index: Value, term: Value) -> None:
        with when(self.low == 0):
            wide = Array(self.total, F32)
            wide[index] = wide[index, term.lanes] + term
        with when(self.low != 0):
            split = CompactMasters(Floats(BF16, self.total), Array(self.low, I8))
            to_nearest = constant(index.builder, I32, 0x80).spread(term.lanes)
            split.write(index, split.read(index, term.lanes) + term, to_nearest)


class _Result(NamedTuple):
    """Where a product goes: into a contiguous matrix, or if `pitch` is not 0 onto a sum."""

    values: Floats
    biases: Floats  # their address may be 0
    columns: Value
    earlier: _Sum
    pitch: Value

    def prefetch(self, row: Value, column: Value) -> None:
        with when(self.pitch == 0):
            prefetch(self.values.raw + (row * self.columns + column), self.columns, ROWS)
        with when(self.pitch != 0):
            self.earlier.prefetch(row * self.pitch + column, self.pitch)

    def put(self, strip: Strip, column: Value, width: Value) -> None:
        def each_vector(applies: Value) -> Iterator[tuple[Value, Value, Value]]:
            for line in loop(0, where(applies, strip.height, 0)):
                for j, total in strip.row(line, width):
                    yield strip.top + line, column + j, total

        is_new, has_bias = self.pitch == 0, self.biases.raw.address != 0
        for i, j, total in each_vector(is_new & ~has_bias):
            self.values[i * self.columns + j] = total
        for i, j, total in each_vector(is_new & has_bias):
            self.values[i * self.columns + j] = total + self.biases[j, total.lanes]
        for i, j, total in each_vector(~is_new):
            self.earlier.add(i * self.pitch + j, total)


def _products(kind: int, paired: bool, *given: Value) -> None:
    worker = Worker(*given)
    addresses = worker.addresses
    most_rows, most_columns = worker.arguments[0], worker.arguments[1]
    scratch = Blocks(worker, most_rows, most_columns)
    form, result_kind = (Pairs, FP32) if paired else (Operand, kind)
    one = Floats(kind, on_stack(most_rows, F32, 1).address)
    one[0] = constant(most_rows.builder, F32, 1)
    passed = Variable(constant(most_rows.builder, I64, 2))  # of the arguments
    for number in worker.jobs():
        for _ in repeat(number + 1, lambda: worker.arguments[passed.value + 1]):
            passed.value += _FIELDS  # all that product's jobs are taken
        first, _, block_rows, block_columns, rows, columns, depth, out, bias, *rest, pitch, low = (
            worker.arguments[passed.value + i] for i in range(_FIELDS)
        )
        start = where(addresses[rest[0]] == 0, one.raw.address, addresses[rest[0]])
        left = form(Floats(kind, start), *rest[1:3])
        right = form(Floats(kind, addresses[rest[3]]), *rest[4:])
        results, biases = (Floats(result_kind, addresses[each]) for each in (out, bias))
        result = _Result(results, biases, columns, _Sum(addresses[out], addresses[low]), pitch)
        job, blocks_down = number - first, (rows + block_rows - 1) // block_rows
        row, column = job % blocks_down * block_rows, job // blocks_down * block_columns
        height, width = minimum(rows - row, block_rows), minimum(columns - column, block_columns)

        def whole_width(_: Value, width: Value = width) -> Value:
            return width

        corner = row, column
        for strip in scratch.multiply(
            left, right, corner, height, whole_width, depth, result.prefetch
        ):
            result.put(strip, column, width)


def _plan(dtype: torch.dtype, paired: bool, products: list[_Product], threads: int) -> Plan:
    """One launch for all of them."""
    if paired and dtype is not torch.bfloat16:
        raise TypeError(f"Only bf16 is multiplied in pairs, not {dtype}.")
    work = sum(each.rows * each.columns * each.depth for each in products)
    threads = threads_for(work, threads)
    arguments: list[int] = []
    jobs = most_rows = most_columns = 0
    for product in products:
        height, width, count = blocks(product.rows, product.columns, threads)
        arguments += jobs, jobs + count, height, width, *product[:5], *product.left, *product.right
        arguments += product.pitch, product.low
        most_rows, most_columns = max(most_rows, height), max(most_columns, width)
        jobs += count
    scratch = Blocks.scratch(most_rows, most_columns)
    span = span_of(_products, KINDS[dtype], paired)
    return Plan(span, [most_rows, most_columns, *arguments], jobs, scratch, threads)


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, paired: bool = False
) -> Tensor:
    """As `kernels.linear.forward`."""
    bounds.check_storages((input, weight, bias), _ROLE)
    if paired and bias is not None and bias.dtype is not torch.float32:
        raise TypeError(f"A product in pairs needs a bias in fp32, not {bias.dtype}.")
    input, bias = _flattenable(input), None if bias is None else bias.contiguous()
    shape, launch = _plan_forward(
        input.dtype, paired, _layout(input), _layout(weight), torch.get_num_threads()
    )
    out = in_huge_pages(input.new_empty(shape, dtype=torch.float32 if paired else None))
    launch.run(out, bias, input, weight)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    dtype: torch.dtype, paired: bool, input: _Layout, weight: _Layout, threads: int
) -> tuple[tuple[int, ...], Plan]:
    (*batch, depth), columns = input[0], weight[0][0]
    rows = math.prod(batch)
    left, right = _strides(input, rows, depth), _strides(weight, columns, depth)
    product = _Product(rows, columns, depth, 0, 1, (2, *left), (3, *right))
    return (*batch, columns), _plan(dtype, paired, [product], threads)


def backward(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, by_column: bool, biased: bool,
    paired: bool = False,
) -> list[Tensor]:  # fmt: skip
    """As `kernels.linear.backward`."""
    bounds.check_incoming(d_out, _ROLE)
    bounds.check_storages((input, weight), _ROLE)
    d_out, input = _flattenable(d_out), None if input is None else _flattenable(input)
    dtype, layouts = d_out.dtype, map(_layout, (d_out, input, weight))
    results, launch = _plan_backward(
        dtype, paired, *layouts, by_column, biased, torch.get_num_threads()
    )
    blank = functools.partial(d_out.new_empty_strided, dtype=torch.float32 if paired else None)
    grads = [in_huge_pages(blank(*layout)) for layout in results]
    launch.run(None, d_out, input, weight, *grads)
    return grads


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    dtype: torch.dtype, paired: bool, d_out: _Layout, input: _Layout | None, weight: _Layout | None,
    by_column: bool, biased: bool, threads: int,
) -> tuple[list[Any], Plan]:  # fmt: skip
    none, of_d_out, of_input, of_weight, first_result = range(5)
    *batch, columns = d_out[0]
    rows = math.prod(batch)
    by_row, by_output = _strides(d_out, rows, columns)
    slopes = of_d_out, by_output, by_row
    results: list[Any] = []
    products: list[_Product] = []

    def add(
        shape: Any, sizes: tuple[int, int, int], left: Any, right: Any, strides: Any = ()
    ) -> None:
        products.append(_Product(*sizes, first_result + len(results), none, left, right))
        results.append((shape, strides or [math.prod(shape[i + 1 :]) for i in range(len(shape))]))

    if weight is not None:
        depth = weight[0][1]
        right = of_weight, *_strides(weight, columns, depth)[::-1]
        add((*batch, depth), (rows, depth, columns), (of_d_out, by_row, by_output), right)
    if input is not None:
        depth = input[0][-1]
        features = of_input, *_strides(input, rows, depth)[::-1]
        if by_column:
            add((columns, depth), (depth, columns, rows), features, slopes, (1, columns))
        else:
            add((columns, depth), (columns, depth, rows), slopes, features)
    if biased:
        add((columns,), (1, columns, rows), (none, 0, 0), slopes)
    return results, _plan(dtype, paired, products, threads)


def add(
    total: Tensor, low: Tensor | None, d_out: Tensor, input: Tensor, paired: bool = False
) -> None:
    """As `kernels.linear.add`. Each row of `total` is contiguous."""
    bounds.check_incoming(d_out, _ROLE)
    bounds.check_storages((input,), _ROLE)
    _check_sum(total, low)
    if input.dtype is not d_out.dtype:
        raise TypeError(f"A linear layer has an input of {input.dtype}, not of {d_out.dtype}.")
    d_out, input = _flattenable(d_out), _flattenable(input)
    layouts = map(_layout, (total, d_out, input))
    launch = _plan_add(d_out.dtype, paired, *layouts, torch.get_num_threads())
    launch.run(None, total, d_out, input, low)
    torch.autograd.graph.increment_version([total] if low is None else [total, low])


def _check_sum(total: Tensor, low: Tensor | None) -> None:
    bounds.check_incoming(total, "a gradient")
    bounds.check_storages((low,), "a gradient's remainder")
    if low is None:
        fits = total.dtype is torch.float32
    else:
        dtypes = total.dtype, low.dtype
        fits = dtypes == (torch.bfloat16, torch.int8) and _layout(low) == _layout(total)
    if not fits:
        raise TypeError("A gradient sum must be in fp32, or in bf16 with an int8 of its layout.")


def _terms(kind: int, *given: Value) -> None:
    worker = Worker(*given)
    addresses, size = worker.addresses, worker.arguments[0]
    total, terms = _Sum(addresses[0], addresses[1]), Floats(kind, addresses[2])
    for number in worker.jobs():
        for i, lanes in sweep(number * _STRETCH, minimum((number + 1) * _STRETCH, size)):
            total.add(i, terms[i, lanes])


def add_term(high: Tensor, low: Tensor, term: Tensor) -> None:
    """As `kernels.linear.add_term`, for a contiguous sum."""
    _check_sum(high, low)
    if term.shape != high.shape or not high.is_contiguous():
        raise ValueError(
            f"A term of shape {list(term.shape)} needs a contiguous sum of that shape."
        )
    span, size = span_of(_terms, KINDS[term.dtype]), high.numel()
    launch = Plan(span, [size], -(-size // _STRETCH), 0, torch.get_num_threads())
    launch.run(high, low, term.contiguous())
    torch.autograd.graph.increment_version([high, low])


@functools.lru_cache(maxsize=1024)
def _plan_add(
    dtype: torch.dtype, paired: bool, total: _Layout, d_out: _Layout, input: _Layout, threads: int
) -> Plan:
    (columns, depth), (pitch, step) = total
    if (step != 1 and depth > 1) or (pitch < depth and columns > 1):
        raise ValueError(f"The rows of a gradient sum must be contiguous, not strided by {step}.")
    rows = math.prod(d_out[0][:-1])
    slopes, features = _strides(d_out, rows, columns)[::-1], _strides(input, rows, depth)[::-1]
    product = _Product(columns, depth, rows, 1, 0, (2, *slopes), (3, *features), max(pitch, 1), 4)
    return _plan(dtype, paired, [product], threads)


def _flattenable(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim <= 2 else tensor.contiguous()


def _layout(tensor: Any) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride())


def _strides(layout: _Layout, rows: int, columns: int) -> tuple[int, int]:
    """Of a flattenable tensor as a matrix."""
    shape, strides = layout
    if shape[-1] != columns or math.prod(shape) != rows * columns:
        raise RuntimeError(
            f"A linear layer has a tensor of shape {list(shape)} where it needs {rows} rows of "
            f"{columns}. Do not assign to `.data` between forward and backward."
        )
    return (columns, 1) if len(shape) > 2 else (strides[0], strides[-1])
