"""The convolution kernel against its plain definition, and both against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sampling import share_of
from support import assert_same, relative_error, with_threads

from halfstep.kernels import convolution as definition
from halfstep.kernels.convolution import Form
from halfstep.kernels.cpu import convolution as kernel

HALVES = [torch.bfloat16, torch.float16]
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "reversed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "inside another": lambda t: F.pad(t, (1, 2, 3, 4), value=torch.nan)[..., 3:-4, 1:-2],
    "with gaps": lambda t: torch.stack([t, t * torch.nan], -1)[..., 0],
    "one channel repeated": lambda t: t[:, :1].expand(t.shape),
    "one number": lambda t: t.flatten()[0].expand(t.shape),
}


def form_of(dimensions=2, stride=1, padding=0, dilation=1, transposed=False, extra=0):
    stride, padding, dilation, extra = (
        (n,) * dimensions for n in (stride, padding, dilation, extra)
    )
    return Form(stride, padding, dilation, transposed, extra)


def by(module, input, weight, bias, d_out, form):
    rest = True, input.shape, weight.shape, definition.layouts(input, weight), *form
    return [
        module.forward(input, weight, bias, *form),
        *module.backward(d_out, input, weight, *rest),
    ]


def by_torch(dtype, input, weight, bias, d_out, form):
    leaves = [
        t.to(dtype).clone(memory_format=torch.contiguous_format) for t in (input, weight, bias)
    ]
    out = torch.convolution(*(leaf.requires_grad_() for leaf in leaves), *form, 1)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype).contiguous())]


def problem(dtype, input, weight, options=(2, 1, 1), make=torch.randn):
    form = options if isinstance(options, Form) else form_of(*options)
    out = form.output_shape(input, weight)
    return [*(make(shape).to(dtype) for shape in (input, weight, out[1:2], out)), tuple(form)]


def eighths(shape):
    """Their sums are exact in fp32."""
    return torch.randint(-12, 13, shape) / 8


def assert_exact(tensors, modules=(kernel,)):
    expected = [exact.to(tensors[0].dtype) for exact in by_torch(torch.float64, *tensors)]
    for module in modules:
        assert list(map(torch.equal, by(module, *tensors), expected)) == [True] * 4


@st.composite
def shapes(draw):
    dimensions, transposed = draw(st.sampled_from([1, 2, 2])), draw(st.booleans())

    def each(*numbers):
        return tuple(draw(st.sampled_from(numbers)) for _ in range(dimensions))

    stride = each(1, 1, 2, 3, 4)
    extra = tuple(draw(st.integers(0, step - 1)) * transposed for step in stride)
    form = Form(stride, each(0, 1, 2, 7), each(1, 1, 2, 3, 6), transposed, extra)
    channels = [draw(st.sampled_from([1, 3, 8, 13, 16, 35])) for _ in range(2)]
    input = draw(st.integers(1, 3)), channels[0], *each(1, 2, 7, 8, 13, 29)
    weight = *(channels if transposed else channels[::-1]), *each(1, 2, 3, 3, 5)
    assume(min(form.output_shape(input, weight)) > 0)
    return input, weight, form


@settings(max_examples=share_of(400))
@given(
    dtype=st.sampled_from(HALVES),
    shapes=shapes(),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
)
def test_exact_sums_are_rounded_once_and_as_torch_rounds(dtype, shapes, layouts):
    torch.manual_seed(0)
    tensors = problem(dtype, *shapes, eighths)
    for place, name in zip((0, 1, 3), layouts, strict=True):
        tensors[place] = LAYOUTS[name](tensors[place])
    assert_exact(tensors)


LARGE = {
    "several boxes of pixels, and slices": ((3, 9, 37, 141), (5, 9, 3, 3), (2, 1, 1)),
    "several samples in a box": ((45, 5, 7, 7), (9, 5, 3, 3), (2, 1, 1)),
    "several boxes of channels": ((2, 300, 5, 6), (150, 300, 3, 3), (2, 2, 1)),
    "one tap": ((2, 530, 9, 9), (140, 530, 1, 1), (2, 2)),
    "several boxes of taps": ((2, 3, 900), (4, 3, 101), (1, 3, 50)),
    "taps far apart": ((2, 9, 3000), (8, 9, 3), (1, 1, 700, 700)),
    "patches that do not overlap": ((2, 3, 400, 240), (8, 3, 16, 16), (2, 16)),
    "mostly padding": ((2100, 8, 1, 1), (8, 8, 3, 3), (2, 1, 1)),
    "only padding": ((2, 8, 1, 1), (8, 8, 1, 1), (2, 9, 2)),
    "transposed": ((3, 40, 30, 30), (40, 20, 4, 4), (2, 2, 1, 1, True, 1)),
}


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize("name", LARGE)
def test_shapes_that_are_cut_up(name, layout):
    *tensors, form = problem(torch.bfloat16, *LARGE[name], eighths)
    tensors = [LAYOUTS[layout](t) if t.ndim > 1 else t for t in tensors]
    assert_exact([*tensors, form], (kernel, definition))


@pytest.mark.parametrize("dtype", HALVES)
def test_it_is_no_less_accurate_than_torchs(dtype):
    """With channels of very different scales, and far from zero."""
    input, *rest = problem(dtype, (6, 70, 24, 24), (20, 70, 3, 3))
    tensors = (input + 3) * torch.logspace(-3, 1, 70, dtype=dtype)[:, None, None], *rest
    theirs = by_torch(torch.float32, *tensors), by_torch(torch.float64, *tensors)
    for ours, stock, exact in zip(by(kernel, *tensors), *theirs, strict=True):
        assert relative_error(ours, exact) <= 1.001 * relative_error(stock.to(dtype), exact)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", [0, 3])
def test_what_is_not_finite_spreads_as_in_torch(dtype, value, place):
    """The loss scaler relies on it."""
    tensors = problem(dtype, (3, 32, 30, 30), (32, 32, 3, 3))
    tensors[place][1, 2, 10, 11] = value
    for ours, exact in zip(by(kernel, *tensors), by_torch(torch.float64, *tensors), strict=True):
        for test in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(test(ours), test(exact))


@pytest.mark.parametrize("tap", [0, 1e-9])
@pytest.mark.parametrize("outlier", [1, 1e4, torch.finfo(torch.bfloat16).max])
def test_each_element_is_as_accurate_as_its_own_terms(tap, outlier):
    """Winograd's algorithm would fail: it mixes the rounding of large terms into small ones."""
    *tensors, form = problem(torch.bfloat16, (2, 32, 32, 32), (32, 32, 3, 3), (2, 1, 1))
    input, weight, bias, d_out = (each.abs() / 512 for each in tensors)
    weight[:, :, 2], bias[:] = tap, 0
    input[:, :, :15] = d_out[:, :, 15:] = 0
    input[:, :, 15:, 7] = outlier
    given = input, weight, bias, d_out, form
    for ours, exact in zip(by(kernel, *given), by_torch(torch.float64, *given), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2**-7, atol=0)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_thread_count_changes_no_bit(threads):
    tensors = problem(torch.bfloat16, (5, 40, 30, 30), (70, 40, 3, 3), (2, 1, 1))
    assert_same(*(with_threads(count, by, kernel, *tensors) for count in (threads, 1)))
