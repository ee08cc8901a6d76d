"""One layer of an LSTM or a GRU. The CPU kernel replaces only `Steps`.

The layer runs in chunks of steps: one large product takes a chunk's inputs, and then the steps run
one by one. All of it is in fp32, and so are the gates that backward gets: in bf16 a forget gate of
0.999 would be 1. The states are kept only where a chunk begins, and made again from the gates.
With `native`, the operands of each product are first rounded to bf16, and nothing else is.

Sequences are packed as torch packs them: `sizes[t]` rows for step `t`, and never more than for the
step before. A state is (parts, directions, batch, width). The weights are torch's: for each
direction the two matrices, and then both biases or none.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.kernels import linear
from halfstep.kernels.cells import CELLS, KEPT
from halfstep.kernels.pages import in_huge_pages

# A chunk has at least these. Fewer would slow its products, or keep too many states.
_ROWS, _STEPS, _UNITS = 512, 8, 1 << 16

Order = tuple[tuple[int, int], ...]  # each step's first row in its chunk, and its number of rows


class Steps:
    """The steps of one direction, a chunk at a time. A state is (parts, batch, width), in fp32."""

    products: Any = linear

    def __init__(self, kind: str, weight: Tensor, backward: bool, native: bool) -> None:
        self._cell, self._native = CELLS[kind], native
        self._weight = self.operand(weight)

    def operand(self, tensor: Tensor) -> Tensor:
        """As `products` takes it."""
        return (tensor.bfloat16() if self._native else tensor).float()

    def advance(
        self, order: Order, driven: Tensor, bias: Tensor, state: Tensor, kept: Tensor | None
    ) -> Tensor:
        """Returns the outputs. Moves `state` on, and fills `kept`."""
        cell, out = self._cell, driven.new_empty(len(driven), state.shape[2])
        for first, size in order:
            rows, now = slice(first, first + size), state[:, :size]
            both = driven[rows], torch.addmm(bias, self.operand(now[0]), self._weight.T)
            values = cell.activate(
                both[0].chunk(cell.gates, 1), both[1].chunk(cell.gates, 1), torch
            )
            now.copy_(torch.stack([*cell.advance(values, now.unbind(), torch)]))
            out[rows] = now[0]
            if kept is not None:
                kept[rows] = torch.cat([*values], 1)
        return out

    def retrace(self, order: Order, kept: Tensor, state: Tensor) -> Tensor:
        """The state that each row began with. Moves `state` on."""
        before = kept.new_empty(len(state), len(kept), state.shape[2])
        for first, size in order:
            rows, now = slice(first, first + size), state[:, :size]
            before[:, rows] = now
            values = kept[rows].chunk(KEPT, 1)
            now.copy_(torch.stack([*self._cell.advance(values, now.unbind(), torch)]))
        return before

    def retreat(
        self, order: Order, kept: Tensor, before: Tensor, d_out: Tensor, d_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the products with input and state, as operands. Moves `d_state` back."""
        d_driven, d_fed = kept.new_empty(2, len(kept), len(self._weight))
        for first, size in order[::-1]:
            rows, now = slice(first, first + size), d_state[:, :size]
            now[0] += d_out[rows]
            given = kept[rows].chunk(KEPT, 1), before[:, rows].unbind(), now.unbind()
            *slopes, earlier = self._cell.differentiate(*given, torch)
            d_driven[rows], d_fed[rows] = (self.operand(torch.cat([*each], 1)) for each in slopes)
            for part, value in enumerate(earlier):
                now[part] = value
            now[0].addmm_(d_fed[rows], self._weight)
        return d_driven, d_fed


class _Chunk(NamedTuple):
    """Steps that follow each other."""

    rows: slice
    order: Order


@functools.lru_cache(maxsize=16)
def _chunks(sizes: tuple[int, ...], width: int, reverse: bool) -> list[_Chunk]:
    """In the order of the forward pass."""
    chunks, start, end, order = [], 0, 0, []
    least, way = max(_ROWS, _UNITS // width), -1 if reverse else 1
    for count, size in enumerate(sizes, 1):
        order.append((end - start, size))
        end += size
        if count == len(sizes) or (end - start >= least and len(order) >= _STEPS):
            chunks.append(_Chunk(slice(start, end), tuple(order[::way])))
            start, order = end, []
    return chunks[::way]


def _by_direction(weights: Sequence[Tensor], state: Tensor) -> list[Sequence[Tensor]]:
    count = len(weights) // state.shape[1]
    return [weights[first : first + count] for first in range(0, len(weights), count)]


def _in_fp32(tensor: Tensor) -> Tensor:
    """A contiguous copy."""
    return tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)


def blank_results(
    input: Tensor, state: Tensor, weights: Sequence[Tensor], kind: str, sizes: Sequence[int],
    dtype: torch.dtype, keep: bool, native: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Those of `forward`."""
    parts, directions, batch, width = state.shape
    rows, marks = (len(input), len(_chunks(tuple(sizes), width, False))) if keep else (0, 0)
    return (
        input.new_empty((len(input), directions * width), dtype=dtype),
        state.new_empty(state.shape),
        input.new_empty((directions, rows, KEPT * width), dtype=torch.float32),
        input.new_empty((directions, marks, parts, batch, width), dtype=torch.float32),
    )


def forward(
    input: Tensor, state: Tensor, weights: Sequence[Tensor], kind: str, sizes: Sequence[int],
    dtype: torch.dtype, keep: bool, native: bool = False, steps_of: Any = Steps,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The outputs in `dtype`, the last state, and if `keep` the gates and each chunk's state."""
    out, last, kept, marks = blank_results(input, state, weights, kind, sizes, dtype, keep)
    in_huge_pages(kept)
    width = state.shape[3]

    def run(way: int, from_input: Tensor, from_state: Tensor, *biases: Tensor) -> None:
        steps = steps_of(kind, from_state, False, native)
        from_input = steps.operand(from_input)
        now = _in_fp32(state[:, way])
        first, second = map(_in_fp32, biases) if biases else (None, now.new_zeros(len(from_state)))
        for number, (rows, order) in enumerate(_chunks(tuple(sizes), width, way == 1)):
            if keep:
                marks[way, number] = now
            driven = steps.products.forward(steps.operand(input[rows]), from_input, first)
            found = steps.advance(order, driven, second, now, kept[way, rows] if keep else None)
            out[rows, way * width : (way + 1) * width] = found
            del driven, found
        last[:, way] = now

    for way, own in enumerate(_by_direction(weights, state)):
        run(way, *own)
    return out, last, kept, marks


def blank_gradients(
    d_out: Tensor, d_last: Tensor, input: Tensor, weights: Sequence[Tensor], kept: Tensor,
    marks: Tensor, kind: str, sizes: Sequence[int], for_input: bool, for_weights: bool,
    native: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Those of `backward`."""
    wanted = [d_last, *[input] * for_input, *(weights if for_weights else ())]
    return [each.new_empty(each.shape) for each in wanted]


def backward(
    d_out: Tensor, d_last: Tensor, input: Tensor, weights: Sequence[Tensor], kept: Tensor,
    marks: Tensor, kind: str, sizes: Sequence[int], for_input: bool, for_weights: bool,
    native: bool = False, steps_of: Any = Steps,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the first state, and if asked of the input and of all the weights."""
    _, directions, _, width = d_last.shape
    d_first = d_last.new_empty(d_last.shape)
    summed_in = torch.float32 if directions > 1 else input.dtype
    d_input = input.new_empty(input.shape if for_input else 0, dtype=summed_in)

    def run(way: int, own: Sequence[Tensor]) -> list[Tensor]:
        steps, d_state = steps_of(kind, own[1], True, native), _in_fp32(d_last[:, way])
        products, from_input = steps.products, steps.operand(own[0]) if for_input else None
        biased, totals = for_weights and len(own) > 2, list[Tensor]()
        sums = [d_state.new_zeros(len(bias)) for bias in own[2:] if biased]

        def add(place: int, slopes: Tensor, features: Tensor) -> None:
            if place < len(totals):
                products.add(totals[place], None, slopes, features)
            else:
                totals.extend(products.backward(slopes, features, None, False, False))

        for number, (rows, order) in [*enumerate(_chunks(tuple(sizes), width, way == 1))][::-1]:
            before = steps.retrace(order, kept[way, rows], _in_fp32(marks[way, number]))
            incoming = d_out[rows, way * width : (way + 1) * width].float().contiguous()
            d_driven, d_fed = steps.retreat(order, kept[way, rows], before, incoming, d_state)
            del incoming
            if for_weights:
                add(0, d_driven, steps.operand(input[rows]))
                add(1, d_fed, steps.operand(before[0]))
            del before
            found = []
            if for_input or biased:
                found = products.backward(d_driven, None, from_input, False, biased)
            if for_input:
                (d_input[rows].add_ if way else d_input[rows].copy_)(found.pop(0))
            if biased:
                sums[0] += found[0]
                if not CELLS[kind].sums_alike:
                    found = products.backward(d_fed, None, None, False, True)
                sums[1] += found[0]
            del d_driven, d_fed
        d_first[:, way] = d_state
        return totals + sums

    d_weights = []
    for way, own in enumerate(_by_direction(weights, d_last)):
        totals = run(way, own)
        while totals:  # each is freed before the next is rounded
            d_weights.append(totals.pop(0).to(own[0].dtype))
    return [d_first, *([d_input.to(input.dtype)] if for_input else []), *d_weights]


def _chunk_rows(state: Tensor, sizes: Sequence[int]) -> int:
    return max(rows.stop - rows.start for rows, _ in _chunks(tuple(sizes), state.shape[3], False))


def forward_bytes(
    input: Tensor, state: Tensor, weights: Sequence[Tensor], kind: str, sizes: Sequence[int],
    native: bool,
) -> int:  # fmt: skip
    """The most that `forward` holds beside its operands and results."""
    (lines, width), size = weights[1].shape, 2 if native else 4
    matrices = size * ((not native) * weights[0].numel() + weights[1].numel())
    cast = size * input.shape[1] * (input.itemsize != size)
    return matrices + _chunk_rows(state, sizes) * (4 * lines + max(4 * width, cast))


def backward_bytes(
    input: Tensor, state: Tensor, weights: Sequence[Tensor], kind: str, sizes: Sequence[int],
    for_input: bool, for_weights: bool, native: bool,
) -> int:  # fmt: skip
    """The same for `backward`, whose last gradients of weights are made once the rest is freed."""
    cell, (lines, width), features = CELLS[kind], weights[1].shape, input.shape[1]
    sums = 2 * lines * (features + width) if for_weights else 0  # beyond their 16-bit results
    size = 2 if native else 4
    matrices = sums + size * lines * ((for_input and not native) * features + width)
    row = size * lines * (2 - cell.sums_alike) + 4 * (cell.parts * width + max(width, features))
    summed = for_input and state.shape[1] > 1 and input.itemsize < 4
    return matrices + _chunk_rows(state, sizes) * row + 2 * summed * input.numel()
