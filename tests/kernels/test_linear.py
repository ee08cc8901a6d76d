"""The matrix kernel against its plain definition, and both against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import share_of
from support import assert_same, relative_error, with_threads

from halfstep.kernels import formats
from halfstep.kernels import linear as definition
from halfstep.kernels.cpu import linear as kernel

HALVES = [torch.bfloat16, torch.float16]
LAYOUTS = {
    "by row": lambda t: t,
    "by column": lambda t: t.mT.contiguous().mT,
    "inside another": lambda t: F.pad(t, (1, 2, 3, 4), value=torch.nan)[3:-4, 1:-2],
    "with gaps": lambda t: torch.stack([t, t * torch.nan], -1)[..., 0],
    "one row repeated": lambda t: t[:1].expand(t.shape),
    "one column repeated": lambda t: t[:, :1].expand(t.shape),
}
# Around the sides of squares, tiles and blocks.
SIZES = st.sampled_from([1, 2, 6, 7, 8, 13, 16, 31, 33, 64, 255, 257, 385, 530])


def by(module, input, weight, bias, d_out, by_column=False):
    grads = module.backward(d_out, input, weight, by_column, True)
    return [module.forward(input, weight, bias), *grads]


def by_torch(dtype, input, weight, bias, d_out):
    leaves = [t.to(dtype, copy=True).requires_grad_() for t in (input, weight, bias)]
    out = F.linear(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))]


def problem(dtype, rows, columns, depth, make=torch.randn):
    shapes = [(rows, depth), (columns, depth), (columns,), (rows, columns)]
    return [make(shape).to(dtype) for shape in shapes]


@settings(max_examples=share_of(200))
@given(
    dtype=st.sampled_from(HALVES),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    by_column=st.booleans(),
)
def test_exact_sums_are_rounded_once_and_as_torch_rounds(dtype, sizes, layouts, by_column):
    torch.manual_seed(0)
    tensors = problem(dtype, *sizes, lambda shape: torch.randint(-40, 41, shape) / 8)
    for place, name in zip((0, 1, 3), layouts, strict=True):
        tensors[place] = LAYOUTS[name](tensors[place])
    expected = [exact.to(dtype) for exact in by_torch(torch.float64, *tensors)]
    for module in (kernel, definition):
        found = by(module, *tensors, by_column)
        assert all(map(torch.equal, found, expected))
        assert (found[2].t() if by_column else found[2]).is_contiguous()


@settings(max_examples=share_of(200))
@given(
    sizes=st.tuples(*[SIZES | st.sampled_from([3, 512, 513, 1041])] * 3),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    by_column=st.booleans(),
)
def test_products_in_pairs_keep_exact_sums_in_fp32(sizes, layouts, by_column):
    torch.manual_seed(0)
    tensors = problem(torch.bfloat16, *sizes, lambda shape: torch.randint(-40, 41, shape) / 8)
    for place, name in zip((0, 1, 3), layouts, strict=True):
        tensors[place] = LAYOUTS[name](tensors[place])
    input, weight, bias, d_out = tensors
    expected = [exact.float() for exact in by_torch(torch.float64, *tensors)]
    grads = kernel.backward(d_out, input, weight, by_column, True, paired=True)
    assert_same([kernel.forward(input, weight, bias.float(), paired=True), *grads], expected)
    kernel.add(total := torch.ones(weight.shape), None, d_out, input, paired=True)
    assert_same(total, expected[2] + 1)


def test_products_in_pairs_refuse_other_dtypes():
    input, weight, bias, _ = problem(torch.bfloat16, 3, 4, 5)
    for operands in ((input.half(), weight.half(), None), (input, weight, bias)):
        with pytest.raises(TypeError, match="in pairs"):
            kernel.forward(*operands, paired=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_it_is_no_less_accurate_than_torchs(dtype, monkeypatch):
    monkeypatch.setattr(definition, "_PIECE", 50)
    tensors = problem(dtype, 70, 60, 3000)
    theirs = by_torch(dtype, *tensors), by_torch(torch.float64, *tensors)
    for module in (kernel, definition):
        for ours, stock, exact in zip(by(module, *tensors), *theirs, strict=True):
            assert relative_error(ours, exact) <= 1.001 * relative_error(stock, exact)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("factor", [1.0, 0.75, 1.01, 3.0, 2.0**-9])
def test_every_value_overflows_and_underflows_as_in_torch(dtype, factor):
    """The loss scaler relies on infinities."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    factors = torch.full((1, 1), factor, dtype=dtype)
    expected = (values.float() * factors.float()).to(dtype)
    for found in (kernel.forward(values, factors), kernel.forward(factors, values).t()):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_only_the_gradients_that_are_asked_for_are_made(wanted):
    input, weight, bias, d_out = problem(torch.bfloat16, 12, 9, 20)
    input, d_out = (t.unflatten(0, (3, 4)).transpose(0, 1) for t in (input, d_out))
    asked = input if 1 in wanted else None, weight if 0 in wanted else None, False, 2 in wanted
    exact = by_torch(torch.float64, input, weight, bias, d_out)[1:]
    for module in (kernel, definition):
        for found, index in zip(module.backward(d_out, *asked), wanted, strict=True):
            assert found.shape == exact[index].shape
            assert relative_error(found, exact[index]) < 2**-8


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_thread_count_changes_no_bit(threads):
    tensors = problem(torch.bfloat16, 400, 600, 300)
    assert_same(*(with_threads(count, by, kernel, *tensors) for count in (threads, 1)))


@settings(max_examples=share_of(60))
@given(
    dtype=st.sampled_from(HALVES),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
)
def test_a_weights_gradient_is_added_unrounded_and_only_to_its_sum(dtype, sizes, layouts):
    torch.manual_seed(0)
    input, weight, _, d_out = problem(dtype, *sizes, lambda size: torch.randint(-40, 41, size) / 8)
    input, d_out = LAYOUTS[layouts[0]](input), LAYOUTS[layouts[1]](d_out)
    expected = (weight.double() + d_out.double().t() @ input.double()).float()
    for module in (kernel, definition):
        around = F.pad(weight.float(), (1, 2, 3, 4), value=7)
        module.add(around[3:-4, 1:-2], None, d_out, input)
        assert torch.equal(around, F.pad(expected, (1, 2, 3, 4), value=7))


@settings(max_examples=share_of(30))
@given(sizes=st.tuples(SIZES, SIZES, SIZES))
def test_a_24_bit_sum_is_rounded_to_nearest(sizes):
    torch.manual_seed(0)
    make = lambda size: torch.randint(-40, 41, size) / 8  # noqa: E731
    input, weight, _, d_out = problem(torch.bfloat16, *sizes, make)
    exact = 65 * weight.double() + d_out.double().t() @ input.double()
    found = []
    for module in (kernel, definition):
        high, low = weight * 64, torch.zeros_like(weight, dtype=torch.int8)
        module.add_term(high, low, weight)
        module.add(high, low, d_out, input)
        assert ((formats.read_master(high, low) - exact).abs() <= exact.abs() * 2**-16).all()
        found.append((high, low))
    assert_same(*found)
