"""The product behind a convolution and its gradients, whose left operand is windows on an image.

That operand has a value for each *pixel* (sample, row, column) and each *tap* (row, column,
channel), and is never made. A thread widens the *patch* of the image that a box of pixels and a box
of taps cover. A value's place in the patch is its pixel's offset plus its tap's, and the register
tile reads those from two tables. Summing over taps gives an output; summing over pixels gives a
weight's gradient, with the tables swapped.

Shapes alone decide the order of each sum, so results depend on neither the thread count nor the
width of the registers.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.grids import Grid
from halfstep.kernels.cpu.loops import LANES, Array, Variable, loop, when
from halfstep.kernels.cpu.threads import Worker
from halfstep.kernels.cpu.tiles import COLUMNS, ROWS, sums_of
from halfstep.kernels.cpu.values import F32, I32, I64, Value, constant, maximum, minimum, where
from halfstep.kernels.formats import FP32

Number = Any  # an int in a plan, and a `Value` in the kernel


class Span(NamedTuple):
    """One of the three dimensions of the pixels, or of the taps."""

    size: Number
    box: Number
    step: Number  # in the patch
    stride: Number  # in the result if it belongs to the rows; else in the right operand


class Side(NamedTuple):
    """The height or the width of the image. Coordinates outside it are padding."""

    length: Number
    start: Number  # the coordinate of the first pixel's first tap
    by_pixel: Number
    by_tap: Number
    skip: Number  # the patch has every so many coordinates
    step: Number  # in the patch
    stride: Number  # in the image


class Settings(NamedTuple):
    """The rest of a launch's arguments."""

    sums_taps: Number
    columns: Number
    block: Number  # the columns of a job
    slices: Number  # if several, each sums a part of the depth into an fp32 result of its own
    slice_stride: Number
    by_sample: Number  # in the image
    by_channel: Number
    right_start: Number
    right_by_column: Number
    out_start: Number
    out_by_column: Number
    patch_size: Number  # this and the next two are multiples of `COLUMNS`
    most_rows: Number
    most_depth: Number

    @property
    def pitch(self) -> Number:
        """Of the sums. A power of two would put all rows in the same few sets of the cache."""
        return self.block + 16

    def scratch(self) -> list[Number]:
        """The sizes of the patch, a panel, the sums, the biases, and the two tables."""
        rows, depth = self.most_rows + COLUMNS, self.most_depth  # with a last tile's spare rows
        return [self.patch_size, depth * COLUMNS, rows * self.pitch, self.block, rows, depth]


class _Box(NamedTuple):
    """Some pixels or some taps."""

    spans: Sequence[Span]
    first: list[Value]
    sizes: list[Value]

    @property
    def volume(self) -> Value:
        return self.sizes[0] * self.sizes[1] * self.sizes[2]

    def tabulate(self, table: Array) -> None:
        (a, b, c), (planes, rows, length) = self.spans, self.sizes
        for plane in loop(0, planes):
            for row in loop(0, rows):
                line, base = table + (plane * rows + row) * length, plane * a.step + row * b.step
                for i in loop(0, length):
                    line[i] = (base + i * c.step).to(I32)

    def grid(self, values: Floats, start: Value, columns: Value, by_column: Value) -> Grid:
        for first, span in zip(self.first, self.spans, strict=True):
            start += first * span.stride
        strides = [span.stride for span in self.spans]
        return Grid(values, start, [*self.sizes, columns], [*strides, by_column])

    def steps(self, pitch: Number) -> list[Number]:
        """In scratch memory that has a row for each, in the order of the table."""
        return [self.sizes[1] * self.sizes[2] * pitch, self.sizes[2] * pitch, pitch]


def pieces(size: Number, piece: Number) -> Number:
    return (size + piece - 1) // piece


def count_boxes(spans: Sequence[Span]) -> Number:
    a, b, c = (pieces(span.size, span.box) for span in spans)
    return a * b * c


def _box(spans: Sequence[Span], number: Value) -> _Box:
    first: list[Value] = []
    for span in reversed(spans):
        count = pieces(span.size, span.box)
        first, number = [number % count * span.box, *first], number // count
    sizes = [minimum(span.size - at, span.box) for span, at in zip(spans, first, strict=True)]
    return _Box(spans, first, sizes)


def _either(condition: Value, chosen: _Box, otherwise: _Box) -> _Box:
    def pick(one: Any, other: Any) -> list[Value]:
        return [where(condition, *pair) for pair in zip(one, other, strict=True)]

    spans = [Span(*pick(*pair)) for pair in zip(chosen.spans, otherwise.spans, strict=True)]
    return _Box(spans, pick(chosen.first, otherwise.first), pick(chosen.sizes, otherwise.sizes))


def _clear(array: Array, count: Value) -> None:
    for i in loop(0, count, LANES):
        array[i] = constant(count.builder, F32, 0).spread(LANES)


def _fill_patch(
    patch: Array, image: Floats, pixels: _Box, taps: _Box, sides: Sequence[Side], how: Settings
) -> None:
    start = pixels.first[0] * how.by_sample + taps.first[2] * how.by_channel
    inside, sizes, padded = patch, [], []
    for i, side in enumerate(sides):
        first = side.start + pixels.first[i + 1] * side.by_pixel + taps.first[i] * side.by_tap
        reach = (pixels.sizes[i + 1] - 1) * side.by_pixel + (taps.sizes[i] - 1) * side.by_tap
        needed = reach // side.skip + 1
        low = pieces(maximum(0 - first, 0), side.skip)
        high = minimum(needed, pieces(maximum(side.length - first, 0), side.skip))
        start, inside = start + (first + low * side.skip) * side.stride, inside + low * side.step
        sizes.append(maximum(high - low, 0))
        padded.append(sizes[-1] < needed)
    with when(padded[0] | padded[1]):
        _clear(patch, how.patch_size)
    strides = how.by_sample, *(side.stride * side.skip for side in sides), how.by_channel
    part = Grid(image, start, (pixels.sizes[0], *sizes, taps.sizes[2]), strides)
    part.read(inside, (pixels.spans[0].step, *(side.step for side in sides)))


def _tile(
    rows: Sequence[Array], offsets: Array, panel: Array, depth: Value
) -> dict[tuple[int, int], Variable]:
    """The sum over k of `rows[i][offsets[k]] * panel[k, j]`, by i and the first j of a vector."""

    def column(k: Value) -> Iterator[Value]:
        offset = offsets[k].to(I64)
        return (row[offset] for row in rows)

    return sums_of(column, panel, COLUMNS, ROWS, depth)


def _taken(kind: Any, numbers: Iterator[Value]) -> Any:
    return kind(*(next(numbers) for _ in kind._fields))


def product(kind: int, *given: Value) -> None:
    """Its arguments are `Settings`, the spans of the rows and of the depth, and the two sides.

    Its tensors are the image, the right operand, the result, and a contiguous bias or None.
    """
    worker = Worker(*given)
    numbers = map(worker.arguments.__getitem__, range(1 << 10))
    how = _taken(Settings, numbers)
    row_spans, depth_spans = ([_taken(Span, numbers) for _ in range(3)] for _ in range(2))
    sides = [_taken(Side, numbers) for _ in range(2)]
    image, right, out, bias = (Floats(kind, worker.addresses[i]) for i in range(4))
    patch, panel, sums, biases, *tables = map(worker.scratch, how.scratch())
    by_row, by_depth = (Array(table.address, I32) for table in tables)
    row_boxes, depth_boxes = count_boxes(row_spans), count_boxes(depth_spans)
    blocks, sums_taps = pieces(how.columns, how.block), how.sums_taps != 0
    wide_out = Floats(FP32, out.raw.address)
    for job in worker.jobs():
        rows, column = _box(row_spans, job % row_boxes), job // row_boxes % blocks * how.block
        width, part = minimum(how.columns - column, how.block), job // row_boxes // blocks
        rows.tabulate(by_row)
        by_row[rows.volume] = constant(job.builder, I32, 0).spread(ROWS)
        _clear(biases, how.block)
        for j in loop(0, where(bias.raw.address != 0, width, 0)):
            biases[j] = bias[column + j, 1]
        first, last = (depth_boxes * each // how.slices for each in (part, part + 1))
        for number in loop(first, last):
            depth = _box(depth_spans, number)
            depth.tabulate(by_depth)
            pixels, taps = _either(sums_taps, rows, depth), _either(sums_taps, depth, rows)
            _fill_patch(patch, image, pixels, taps, sides, how)
            # What the terms are added to: at first, the biases in every row.
            earlier = Array(where(number == first, biases.address, sums.address), F32)
            earlier_pitch = where(number == first, 0, how.pitch)
            for j in loop(0, width, COLUMNS):
                with when(width - j < COLUMNS):  # stale bits may be subnormal, which is slow
                    _clear(panel, depth.volume * COLUMNS)
                start = how.right_start + (column + j) * how.right_by_column
                source = depth.grid(right, start, minimum(width - j, COLUMNS), how.right_by_column)
                source.read(panel, depth.steps(COLUMNS))
                for i in loop(0, rows.volume, ROWS):
                    windows = [patch + by_row[i + row].to(I64) for row in range(ROWS)]
                    for (row, lane), terms in _tile(windows, by_depth, panel, depth.volume).items():
                        total = terms.value + earlier[(i + row) * earlier_pitch + j + lane, LANES]
                        sums[(i + row) * how.pitch + j + lane] = total
        start = how.out_start + column * how.out_by_column + part * how.slice_stride
        for values, fits in ((out, how.slices == 1), (wide_out, how.slices > 1)):
            with when(fits):
                target = rows.grid(values, start, width, how.out_by_column)
                target.write(sums, rows.steps(how.pitch))
