"""Hand tensors to the matrix kernel. They may have any strides, and no size is zero."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.cpu.job_queue import Plan
from halfstep.kernels.cpu.linear_blocks import Product, plan
from halfstep.kernels.pages import in_huge_pages

Layout = tuple[torch.Size, tuple[int, ...]]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `kernels.linear.forward`."""
    input, bias = _flattenable(input), None if bias is None else bias.contiguous()
    shape, launch = _plan_forward(
        input.dtype, _layout(input), _layout(weight), torch.get_num_threads()
    )
    out = in_huge_pages(input.new_empty(shape))
    launch.run(out, bias, input, weight)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    dtype: torch.dtype, input: Layout, weight: Layout, threads: int
) -> tuple[tuple[int, ...], Plan]:
    (*batch, depth), columns = input[0], weight[0][0]
    rows = math.prod(batch)
    left, right = _strides(input, rows, depth), _strides(weight, columns, depth)
    product = Product(rows, columns, depth, 0, 1, (2, *left), (3, *right))
    return (*batch, columns), plan(dtype, [product], threads)


def backward(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, by_column: bool, biased: bool
) -> list[Tensor]:
    """As `kernels.linear.backward`."""
    d_out, input = _flattenable(d_out), None if input is None else _flattenable(input)
    dtype, layouts = d_out.dtype, map(_layout, (d_out, input, weight))
    results, launch = _plan_backward(dtype, *layouts, by_column, biased, torch.get_num_threads())
    grads = [in_huge_pages(d_out.new_empty_strided(*layout)) for layout in results]
    launch.run(None, d_out, input, weight, *grads)
    return grads


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    dtype: torch.dtype, d_out: Layout, input: Layout | None, weight: Layout | None,
    by_column: bool, biased: bool, threads: int,
) -> tuple[list[Any], Plan]:  # fmt: skip
    none, of_d_out, of_input, of_weight, first_result = range(5)
    *batch, columns = d_out[0]
    rows = math.prod(batch)
    by_row, by_output = _strides(d_out, rows, columns)
    slopes = of_d_out, by_output, by_row
    results: list[Any] = []
    products: list[Product] = []

    def add(
        shape: Any, sizes: tuple[int, int, int], left: Any, right: Any, strides: Any = ()
    ) -> None:
        products.append(Product(*sizes, first_result + len(results), none, left, right))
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
    return results, plan(dtype, products, threads)


def _flattenable(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim <= 2 else tensor.contiguous()


def _layout(tensor: Any) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride())


def _strides(layout: Layout, rows: int, columns: int) -> tuple[int, int]:
    """Of a flattenable tensor as a matrix."""
    shape, strides = layout
    if shape[-1] != columns or math.prod(shape) != rows * columns:
        raise RuntimeError(
            f"A linear layer has a tensor of shape {list(shape)} where it needs {rows} rows of "
            f"{columns}. Do not assign to `.data` between forward and backward."
        )
    return (columns, 1) if len(shape) > 2 else (strides[0], strides[-1])
