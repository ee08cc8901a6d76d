"""Matrices that are described row by row, and the loop that computes them a few rows at a time.

An expression never changes, and a change to a tensor in it is an error. Row numbers are NumPy
arrays, so that choosing rows never waits for a device.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.devices.tiles import rows_in_a_piece, rows_in_a_tile
from halfstep.kernels.pages import in_huge_pages

Rows = np.ndarray
Need = tuple["Expression", Rows]
_TEMPORARIES = 3  # pieces in fp32, within one function and its gradient


@contextmanager
def plainly() -> Iterator[None]:
    """For work on tiles, which no cast policy may change and no graph records."""
    with (
        internals.disable_function_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        internals.disable_autocast(),
    ):
        yield


def _index(rows: Rows, device: torch.device) -> Any:
    if rows[-1] - rows[0] + 1 == len(rows) and (rows[1:] > rows[:-1]).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return torch.from_numpy(rows).to(device, non_blocking=True)


def take(matrix: Tensor, rows: Rows) -> Tensor:
    """A view, if the rows follow one another."""
    return matrix[_index(rows, matrix.device)]


def put(matrix: Tensor, rows: Rows, values: Tensor) -> None:
    index = _index(rows, matrix.device)
    matrix[index] = values if isinstance(index, slice) else values.to(matrix.dtype)


class Expression:
    """A matrix of `count` rows, each of which can be computed alone.

    Attributes:
        products: The heads that it depends on.
        depth: The length of the longest chain of expressions in it.
    """

    def __init__(
        self, count: int, width: int, dtype: torch.dtype, device: torch.device,
        inputs: Sequence["Expression"] = (),
    ) -> None:  # fmt: skip
        self.count, self.width, self.dtype, self.device = count, width, dtype, device
        self.inputs = inputs
        self.depth: int = 1 + max((each.depth for each in inputs), default=0)
        self._products = products_of(inputs)

    @property
    def products(self) -> tuple["Product", ...]:
        return self._products

    def needs(self, rows: Rows) -> list[Need]:
        """The rows of other expressions from which these rows are made."""
        return [(each, rows) for each in self.inputs]

    def compute(self, rows: Rows, values: list[Tensor]) -> Tensor:
        """From the values of `needs`, which it must not edit."""
        raise NotImplementedError


class Borrowed(Protocol):
    """The side of `weights.loans.Loan` that a product uses."""

    weight: Tensor

    def check(self, input: Tensor) -> None: ...


class Product(Expression):
    """The result of a linear layer. Its operands are its own, but for a borrowed weight."""

    def __init__(
        self, input: Tensor, weight: Tensor | Borrowed, bias: Tensor | None, head: Any
    ) -> None:
        self.input, self._weight, self.bias, self.head = input, weight, bias, head
        super().__init__(len(input), len(self.weight), input.dtype, input.device)

    @property
    def weight(self) -> Tensor:
        return self._weight if isinstance(self._weight, Tensor) else self._weight.weight

    def copies(self) -> list[Tensor]:
        """The matrices that it holds beside the model's."""
        return [each for each in (self.input, self._weight) if isinstance(each, Tensor)]

    def check(self) -> None:
        if not isinstance(self._weight, Tensor):
            self._weight.check(self.input)

    @property
    def products(self) -> tuple["Product", ...]:
        return (self,)

    def compute(self, rows: Rows, values: list[Tensor]) -> Tensor:
        return self.head.arithmetic.linear(take(self.input, rows), self.weight, self.bias)


class Given(Expression):
    """A real tensor, whose last dimension holds the columns. It is not copied.

    `owner` is the deferred tensor whose memory it is, if that may yet be edited.
    """

    def __init__(self, tensor: Tensor, owner: Tensor | None = None) -> None:
        super().__init__(tensor.shape[:-1].numel(), tensor.shape[-1], tensor.dtype, tensor.device)
        self._tensor = tensor.detach()  # below autograd, this has a version counter of its own
        self._owner = self._tensor if owner is None else owner.detach()
        self._version = internals.version(self._owner)
        try:
            self._matrix: Tensor | None = self._tensor.view(self.count, self.width)
        except RuntimeError:
            self._matrix = None

    def compute(self, rows: Rows, values: list[Tensor]) -> Tensor:
        tensor = self._tensor
        if internals.version(self._owner) != self._version:
            raise errors.edited("a loss", tensor.shape)
        if self._matrix is not None:
            return take(self._matrix, rows)
        places = np.stack(np.unravel_index(rows, tensor.shape[:-1]))
        return tensor[tuple(torch.from_numpy(places).to(self.device, non_blocking=True))]


class Mapped(Expression):
    """A function that treats each row by itself.

    Attributes:
        slopes: Where it is known, how a gradient passes to each input that autograd tracks: a
            function of the gradient, the result and the inputs' values.
    """

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Expression], width: int,
        dtype: torch.dtype,
    ) -> None:  # fmt: skip
        super().__init__(inputs[0].count, width, dtype, inputs[0].device, inputs)
        self._function = function
        self.slopes: dict[int, Callable[..., Tensor]] | None = None

    def compute(self, rows: Rows, values: list[Tensor]) -> Tensor:
        return self._function(*values)


def unchanged(grad: Tensor, result: Tensor, values: list[Tensor]) -> Tensor:
    """The slope of a sum or a cast, for which autograd does no arithmetic."""
    return grad


class Cast(Mapped):
    """Another expression in another dtype."""

    def __init__(self, source: Expression, dtype: torch.dtype) -> None:
        super().__init__(lambda values: values.to(dtype), [source], source.width, dtype)


class Selected(Expression):
    """Some rows of another expression, in any order, and a range of its columns."""

    def __init__(self, source: Expression, rows: Rows, columns: range) -> None:
        super().__init__(len(rows), len(columns), source.dtype, source.device, [source])
        self.rows, self.columns = rows, slice(columns.start, columns.stop)

    def needs(self, rows: Rows) -> list[Need]:
        return [(self.inputs[0], self.rows[rows])]

    def compute(self, rows: Rows, values: list[Tensor]) -> Tensor:
        return values[0][:, self.columns]


def selected(source: Expression, rows: Rows, columns: range | None = None) -> Expression:
    columns = range(source.width) if columns is None else columns
    if len(columns) == source.width and np.array_equal(rows, np.arange(source.count)):
        return source
    return Selected(source, np.ascontiguousarray(rows), columns)


class Placed(Expression):
    """Zeros, with other expressions added at some of the rows: the gradient of a selection.

    Attributes:
        parts: Each expression, with the ascending rows at which it lies.
    """

    def __init__(self, count: int, like: Expression, parts: Sequence[Need]) -> None:
        super().__init__(count, like.width, like.dtype, like.device, [part for part, _ in parts])
        self.parts = parts

    def _hits(self, rows: Rows) -> Iterator[tuple[Expression, Rows, Rows]]:
        low, high = rows.min(), rows.max()
        for part, places in self.parts:
            if places[0] <= high and low <= places[-1]:
                found = np.searchsorted(places, rows).clip(max=len(places) - 1)
                if len(hits := np.flatnonzero(places[found] == rows)):
                    yield part, found[hits], hits

    def needs(self, rows: Rows) -> list[Need]:
        return [(part, own) for part, own, _ in self._hits(rows)]

    def compute(self, rows: Rows, values: list[Tensor]) -> Tensor:
        if len(values) == 1 and len(values[0]) == len(rows):
            return values[0]
        total = torch.zeros(len(rows), self.width, dtype=self.dtype, device=self.device)
        for (_, _, hits), value in zip(self._hits(rows), values, strict=True):
            put(total, hits, take(total, hits) + value)
        return total


def products_of(roots: Sequence[Expression]) -> tuple[Product, ...]:
    return tuple({product: None for root in roots for product in root.products})


def requests(roots: Sequence[Expression], rows: Rows) -> dict[Product, list[Rows]]:
    """The rows of each head that these rows of the roots ask for."""
    found, seen = defaultdict(list), set()
    waiting = [(root, rows) for root in roots]
    for expression, wanted in waiting:
        if expression.products and (key := (expression, wanted.tobytes())) not in seen:
            seen.add(key)
            waiting += expression.needs(wanted)
            if isinstance(expression, Product):
                found[expression].append(wanted)
    return found


class Tile:
    """Some rows of the roots. Their products are made at once, and all else in smaller pieces.

    Attributes:
        products: For each head, the ascending rows that were made, and their values.
    """

    def __init__(self, roots: Sequence[Expression], start: int, stop: int, piece: int) -> None:
        self.start, self.stop, self._piece = start, stop, piece
        self.products: dict[Product, tuple[Rows, Tensor]] = {}
        self._values: dict[tuple[Expression, bytes], Tensor] = {}
        for product, wanted in requests(roots, np.arange(start, stop)).items():
            rows = np.unique(np.concatenate(wanted))
            self.products[product] = rows, product.compute(rows, [])

    def pieces(self) -> Iterator[Rows]:
        for start in range(self.start, self.stop, self._piece):
            yield np.arange(start, min(start + self._piece, self.stop))
            self._values.clear()

    def value(self, expression: Expression, rows: Rows) -> Tensor:
        """Of a piece. It may be a view of something that is still needed."""
        key = expression, rows.tobytes()
        if key not in self._values:
            if isinstance(expression, Product):
                made, values = self.products[expression]
                self._values[key] = take(values, np.searchsorted(made, rows))
            else:
                inputs = [self.value(*need) for need in expression.needs(rows)]
                self._values[key] = expression.compute(rows, inputs)
        return self._values[key]

    def fill(self, matrix: Tensor, expression: Expression) -> Tensor:
        """Write this tile's rows of a root into a matrix that has just so many."""
        for rows in self.pieces():
            put(matrix, rows - self.start, self.value(expression, rows))
        return matrix


def tiles(*roots: Expression) -> Iterator[Tile]:
    """Use it under `plainly`. The size of a tile depends only on shapes and the kind of device."""
    count, device, width = roots[0].count, roots[0].device, _widest(roots)
    for product in products_of(roots):
        product.check()
    tile_count = -(-count // rows_in_a_tile(device, width))
    for index in range(tile_count):  # even ones, since a short product is a slow one
        start, stop = (count * i // tile_count for i in (index, index + 1))
        tile = Tile(roots, start, stop, rows_in_a_piece(device, width))
        yield tile
        tile.products.clear()  # before the next are made


def working_bytes(roots: Sequence[Expression]) -> int:
    """About the most that `tiles` holds at once: each head's tile, and each step's piece."""
    count, device, width = roots[0].count, roots[0].device, _widest(roots)
    row = sum(product.width * product.dtype.itemsize for product in products_of(roots))
    pieces = (_bytes_of_a_row(roots) + 4 * width * _TEMPORARIES) * min(
        count, rows_in_a_piece(device, width)
    )
    return row * min(count, rows_in_a_tile(device, width)) + pieces


def _bytes_of_a_row(roots: Sequence[Expression]) -> int:
    """In all the steps that it may pass. Of a sum of parts it meets only those that overlap."""
    steps = list(dict.fromkeys(roots))
    for step in steps:
        inputs = step.inputs
        if isinstance(step, Placed) and len(inputs) > 1:
            most = np.bincount(np.concatenate([places for _, places in step.parts])).max()
            inputs = sorted(inputs, key=lambda part: _bytes_of_a_row([part]))[-most:]
        steps += [each for each in dict.fromkeys(inputs) if each not in steps]
    return sum(step.width * step.dtype.itemsize for step in steps if isinstance(step, Mapped))


def _widest(roots: Sequence[Expression]) -> int:
    return max(each.width for each in (*roots, *products_of(roots)))


def evaluate(expression: Expression, shape: Sequence[int]) -> Tensor:
    """All of it, as a contiguous tensor."""
    with plainly():
        whole = in_huge_pages(torch.empty(shape, dtype=expression.dtype, device=expression.device))
        matrix = whole.view(expression.count, expression.width)
        for tile in tiles(expression):
            tile.fill(matrix[tile.start : tile.stop], expression)
    return whole
