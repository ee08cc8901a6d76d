"""The convolution kernel: it reads and writes 16 bits, and computes in fp32.

Each result is one product of `windows.py`, or several where a stride has to be undone. This file
describes those, and chooses their boxes. Tensors may have any strides, and no size is zero.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.kernels import bounds
from halfstep.kernels import convolution as definition
from halfstep.kernels.convolution import Form, Layout, Sizes
from halfstep.kernels.cpu import windows
from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.panels import threads_for
from halfstep.kernels.cpu.threads import Plan
from halfstep.kernels.cpu.tiles import COLUMNS
from halfstep.kernels.cpu.windows import Settings, Side, Span, count_boxes, pieces
from halfstep.kernels.formats import KINDS
from halfstep.kernels.pages import in_huge_pages

_ROLE = "an operand of a convolution"
# The pixels and taps of a box, by whether taps are summed. A panel stays in the first-level cache.
_BOXES = {True: (512, 288), False: (192, 576)}
_CHANNELS = {True: 128, False: 256}
_BLOCK = 128  # columns of a job
_PATCH = 1 << 17  # elements
_ONE_TAP = Form((1, 1), (0, 0), (1, 1), False, (0, 0))


class _Axis(NamedTuple):
    """The height or the width of a product."""

    pixels: range  # places in the tensor that has a value for each pixel
    taps: range  # places in the filter
    length: int  # this and the rest are as in `Side`
    start: int
    by_pixel: int
    by_tap: int

    def trimmed(self) -> "_Axis":
        """Without the taps that meet only padding, as most do on a very small image."""
        last_pixel = self.start + (len(self.pixels) - 1) * self.by_pixel
        low, high = (
            max(0, pieces(n, self.by_tap)) for n in (-last_pixel, self.length - self.start)
        )
        return self._replace(taps=self.taps[low:high], start=self.start + low * self.by_tap)


class _Launches(NamedTuple):
    """All that make one result."""

    plans: list[Plan]
    is_whole: bool  # or else they leave out what has no terms
    slices: int


def _phases(outputs: int, taps: int, length: int, stride: int, padding: int, dilation: int) -> Any:
    """Of a transposed convolution: the outputs that lie a stride apart use the same taps."""
    gap = stride // math.gcd(stride, dilation)
    for first in range(min(stride, outputs)):
        used = [k for k in range(taps) if (first + padding - k * dilation) % stride == 0]
        last = used[-1] if used else -1
        start, by_tap = (first + padding - last * dilation) // stride, gap * dilation // stride
        yield _Axis(range(first, outputs, stride), range(last, -1, -gap), length, start, 1, by_tap)


def _axes(pixels: Sizes, taps: Sizes, image: Sizes, form: Form, undoes: bool) -> Iterator[Any]:
    """The height and width of each product."""
    options = [(fill, *each)[-2:] for fill, each in zip((1, 0, 1), form[:3], strict=True)]
    choices = []
    for sizes in zip(pixels[2:], taps[2:], image[2:], *options, strict=True):
        outputs, count, length, stride, padding, dilation = sizes
        plain = _Axis(range(outputs), range(count), length, -padding, stride, dilation)
        choices.append([axis.trimmed() for axis in (_phases(*sizes) if undoes else [plain])])
    return itertools.product(*choices)


def _even(size: int, most: int, unit: int = 1) -> int:
    """The size of equal pieces, none larger than `most`, in whole units if there are several."""
    count = pieces(size, max(unit, most - most % unit))
    return min(size, pieces(pieces(size, count), unit) * unit)


def _boxes(
    samples: int, axes: Sequence[_Axis], channels: int, sums_taps: bool
) -> tuple[list[int], list[int], list[int], list[int]]:
    """The sizes of a box of pixels and of one of taps, and their patch's skips and strides."""
    most_pixels, most_taps = _BOXES[sums_taps]
    down, across = axes
    while True:
        # A squarish box has the smallest margin.
        width = _even(len(across.pixels), most_pixels // 4 if len(down.taps) > 1 else most_pixels)
        height = _even(len(down.pixels), most_pixels // width)
        pixels = [_even(samples, most_pixels // (height * width)), height, width]
        taps, skips, extents = [], [], []
        for axis, count in zip(axes, pixels[1:], strict=True):
            # Taps whose windows do not meet share nothing, and would widen all that lies between.
            taps.append(1 if axis.by_tap > count * axis.by_pixel else _even(len(axis.taps), 32))
            moves = axis.by_pixel * (count > 1), axis.by_tap * (taps[-1] > 1)
            skips.append(math.gcd(*moves) or 1)
            extents.append(((count - 1) * moves[0] + (taps[-1] - 1) * moves[1]) // skips[-1] + 1)
        taps.append(_even(channels, min(most_taps // math.prod(taps), _CHANNELS[sums_taps]), 8))
        pitch = taps[2] + 16 * (taps[2] % 32 == 0)  # an odd number of cache lines
        steps = [math.prod(extents) * pitch, extents[1] * pitch, pitch]
        if pixels[0] * steps[0] <= _PATCH or most_pixels == 1:
            return pixels, taps, skips, steps
        most_pixels //= 2


@functools.lru_cache(maxsize=2048)
def _launches(
    dtype: torch.dtype, image: Layout, by_pixel: Layout, by_tap: Layout, form: Form,
    undoes: bool, sums_taps: bool, threads: int,
) -> _Launches:  # fmt: skip
    """`by_pixel` has a sample and a column, and `by_tap` a column and a channel of the image.

    `undoes`: a pixel is a place in the input of a plain convolution, and the image is its output.
    """
    image, by_pixel, by_tap = map(_in_two_dimensions, (image, by_pixel, by_tap))
    every = list(_axes(by_pixel[0], by_tap[0], image[0], form, undoes))
    useful = [axes for axes in every if all(axis.taps for axis in axes)]
    pixels = math.prod(by_pixel[0]) // by_pixel[0][1]
    slices = 1 if sums_taps else definition.slices(math.prod(by_tap[0]), pixels)
    given = dtype, image, by_pixel, by_tap, sums_taps, slices, threads
    has_all_taps = tuple(len(axis.taps) for axis in every[0]) == by_tap[0][2:]
    is_whole = len(useful) == len(every) if sums_taps else has_all_taps
    return _Launches([_plan(axes, *given) for axes in useful], is_whole, slices)


def _plan(
    axes: Sequence[_Axis], dtype: torch.dtype, image: Layout, by_pixel: Layout, by_tap: Layout,
    sums_taps: bool, slices: int, threads: int,
) -> Plan:  # fmt: skip
    (samples, channels, *_), columns = image[0], by_tap[0][0]
    pixel_box, tap_box, skips, steps = _boxes(samples, axes, channels, sums_taps)
    pixels, taps, sides = [Span(samples, pixel_box[0], steps[0], by_pixel[1][0])], [], []
    pixel_start = tap_start = 0
    for i, axis in enumerate(axes):
        skip, step = skips[i], steps[i + 1]
        pixel_stride, tap_stride = by_pixel[1][i + 2], by_tap[1][i + 2]
        to_pixel, to_tap = axis.by_pixel // skip * step, axis.by_tap // skip * step
        pixels.append(
            Span(len(axis.pixels), pixel_box[i + 1], to_pixel, axis.pixels.step * pixel_stride)
        )
        taps.append(Span(len(axis.taps), tap_box[i], to_tap, axis.taps.step * tap_stride))
        sides.append(Side(*axis[2:], skip, step, image[1][i + 2]))
        pixel_start += axis.pixels.start * pixel_stride
        tap_start += axis.taps.start * tap_stride
    taps.append(Span(channels, tap_box[2], 1, by_tap[1][1]))
    both = [(pixels, pixel_start, by_pixel[1][1]), (taps, tap_start, by_tap[1][0])]
    (rows, *out), (depth, *right) = both if sums_taps else both[::-1]

    work = columns * math.prod(span.size for span in (*rows, *depth))
    threads, jobs = threads_for(work, threads), count_boxes(rows) * slices
    block = _block(columns, jobs, threads)
    jobs *= pieces(columns, block)
    sizes = pixel_box[0] * steps[0], *(math.prod(s.box for s in spans) for spans in (rows, depth))
    how = Settings(
        sums_taps, columns, block, slices, math.prod(by_tap[0]), *image[1][:2], *right, *out,
        *(pieces(each, COLUMNS) * COLUMNS for each in sizes),
    )  # fmt: skip
    arguments, scratch = list(itertools.chain(how, *rows, *depth, *sides)), sum(how.scratch())
    return Plan(span_of(windows.product, KINDS[dtype]), arguments, jobs, scratch, threads)


def _block(columns: int, jobs: int, threads: int) -> int:
    """The most columns for a job that still keep all threads busy."""
    for count in itertools.count(pieces(columns, _BLOCK)):
        block = pieces(columns, count * COLUMNS) * COLUMNS
        total = jobs * pieces(columns, block)
        if -total % threads <= total // 8 or block == COLUMNS:
            break
    return block


def _in_two_dimensions(layout: Layout) -> Layout:
    shape, strides = layout
    if len(shape) == 4:
        return layout
    return (*shape[:2], 1, shape[2]), (*strides[:2], 0, strides[2])


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride()


def _hashable(form: Sequence[Any]) -> Form:
    """The dispatcher makes lists of tuples."""
    return Form._make(tuple(each) if isinstance(each, list) else each for each in form)


def _for_image(out: Tensor, image: Tensor, weight: Tensor, form: Form, undoes: bool) -> _Launches:
    by_tap = _layout(weight)
    if undoes:
        by_tap = tuple((each[1], each[0], *each[2:]) for each in by_tap)  # type: ignore[assignment]
    layouts = _layout(image), _layout(out), by_tap
    return _launches(out.dtype, *layouts, form, undoes, True, torch.get_num_threads())


def _for_weight(out: Tensor, image: Tensor, by_pixel: Tensor, form: Form) -> _Launches:
    layouts = map(_layout, (image, by_pixel, out))
    return _launches(out.dtype, *layouts, form, False, False, torch.get_num_threads())


def _run(launches: _Launches, out: Tensor, image: Tensor, right: Tensor, bias: Any = None) -> None:
    target, slices = in_huge_pages(out), launches.slices
    if slices > 1:
        target = out.new_empty((slices, out.numel()), dtype=torch.float32)
    if not launches.is_whole:
        target.fill_(0) if bias is None else target.copy_(bias.view(-1, *[1] * (out.ndim - 2)))
    for plan in launches.plans:
        plan.run(image, right, target, bias)
    if slices > 1:
        while slices := slices // 2:  # in an order of our own, whatever the thread count
            target[:slices] += target[slices : 2 * slices]
        out.copy_(target.as_strided(out.shape, out.stride()))


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """As `kernels.convolution.forward`."""
    bounds.check_storages((input, weight, bias), _ROLE)
    form = _hashable(options)
    out = definition.blank_output(input, weight, bias, *form)
    launches = _for_image(out, input, weight, form, form.transposed)
    _run(launches, out, input, weight, None if bias is None else bias.contiguous())
    return out


def backward(
    d_out: Tensor, input: Tensor | None, weight: Tensor | None, *rest: Any
) -> list[Tensor]:
    """As `kernels.convolution.backward`."""
    bounds.check_incoming(d_out, _ROLE)
    bounds.check_storages((input, weight), _ROLE)
    grads = definition.blank_gradients(d_out, input, weight, *rest)
    for task in _gradient_tasks(iter(grads), d_out, input, weight, *rest):
        _run(*task)
    return grads


def _gradient_tasks(
    grads: Iterator[Tensor], d_out: Tensor, input: Tensor | None, weight: Tensor | None,
    biased: bool, input_shape: Sizes, weight_shape: Sizes, channels_last: Any, *options: Any,
) -> Iterator[tuple[_Launches, Tensor, Tensor, Tensor]]:  # fmt: skip
    form = _hashable(options)
    if weight is not None:
        out = next(grads)
        yield _for_image(out, d_out, weight, form, not form.transposed), out, d_out, weight
    if input is not None:
        out, (image, by_pixel) = next(grads), (d_out, input) if form.transposed else (input, d_out)
        yield _for_weight(out, image, by_pixel, form), out, image, by_pixel
    if biased:  # the gradient of a filter of one tap, on an image of ones
        out = next(grads).view(-1, *[1] * (d_out.ndim - 1))
        ones = d_out.new_ones(()).expand(len(d_out), 1, *d_out.shape[2:])
        yield _for_weight(out, ones, d_out, _ONE_TAP), out, ones, d_out
