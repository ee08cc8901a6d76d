"""The attention kernel against its plain definition, and both against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import share_of
from support import relative_error

from halfstep.kernels import attention as definition
from halfstep.kernels.cpu import attention as kernel

MASKS = (None, "causal", "boolean", "padding", "bias", "huge", "blocks")


def problem(dtype, batch, heads, group, length, keys, width, masking, spread=1.0):
    query = (spread * torch.randn(batch, length, heads * group, width)).to(dtype).transpose(1, 2)
    key = torch.randn(batch, heads, keys, 2 * width).to(dtype)[..., width:]
    value = torch.randn(batch, heads, width, keys).to(dtype).mT
    mask = {
        "boolean": lambda: torch.rand(batch, 1, length, keys) > 0.7,
        "padding": lambda: torch.arange(keys) < torch.randint(keys + 1, (batch, 1, 1, 1)),
        "bias": lambda: torch.randn(heads * group, length, keys).to(dtype),
        "huge": lambda: torch.ones(length, keys).triu(1) * torch.finfo(torch.float32).min,
        "blocks": lambda: torch.arange(length)[:, None] // 70 == torch.arange(keys) // 70,
    }.get(masking, lambda: None)()
    return (query, key, value, mask), (masking == "causal", width**-0.5), torch.randn_like(query)


def by(module, inputs, options, d_out):
    out, stats = module.forward(*inputs, *options)
    return [out, *module.backward(d_out, *inputs, stats, *options)]


def by_torch(dtype, inputs, options, d_out):
    leaves = [tensor.to(dtype).contiguous().requires_grad_() for tensor in inputs[:3]]
    mask = inputs[3]
    if mask is not None and mask.is_floating_point():
        mask = mask.to(torch.promote_types(dtype, torch.float32))
    out = F.scaled_dot_product_attention(*leaves, mask, is_causal=options[0], enable_gqa=True)
    return [out, *torch.autograd.grad(out, leaves, d_out.to(dtype))]


@settings(max_examples=share_of(120))
@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    sizes=st.tuples(*[st.integers(1, 2)] * 3),
    lengths=st.tuples(*[st.sampled_from([1, 7, 63, 64, 65, 96, 97, 128, 200])] * 2),
    width=st.sampled_from([1, 8, 20, 32, 64, 80]),
    masking=st.sampled_from(MASKS),
    spread=st.sampled_from([1.0, 30.0]),
)
def test_both_agree_with_fp64(dtype, sizes, lengths, width, masking, spread):
    torch.manual_seed(0)
    given = problem(dtype, *sizes, *lengths, width, masking, spread)
    # In fp32 the error is that of the scores and their sums, and not of the last rounding.
    exact, eps = by_torch(torch.float64, *given), max(torch.finfo(dtype).eps, 1e-5)
    for module in (kernel, definition):
        for found, expected in zip(by(module, *given), exact, strict=True):
            assert found.dtype is dtype
            size = max(spread, float(expected.detach().abs().max()))
            torch.testing.assert_close(found.double(), expected, rtol=eps, atol=4 * eps * size)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("masking", ["causal", "boolean", None])
@pytest.mark.sampled
def test_it_is_no_less_accurate_than_torchs(dtype, masking):
    given = problem(dtype, 1, 2, 2, 256, 256, 64, masking)
    results = by(kernel, *given), by_torch(dtype, *given), by_torch(torch.float64, *given)
    for ours, stock, exact in zip(*results, strict=True):
        assert relative_error(ours, exact) <= relative_error(stock, exact)


@pytest.mark.parametrize("module", [kernel, definition])
def test_keys_and_values_far_from_zero_cost_no_accuracy(module):
    (query, key, value, _), *rest = problem(torch.bfloat16, 1, 2, 1, 70, 200, 32, None)
    given = (query, key + 10, value + 10, None), *rest
    for ours, exact in zip(by(module, *given), by_torch(torch.float64, *given), strict=True):
        assert relative_error(ours, exact) < 2**-8


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", range(4))
def test_what_is_not_finite_reaches_the_gradients(bad, place):
    inputs, options, d_out = problem(torch.float16, 1, 1, 1, 130, 130, 16, "causal")
    (*inputs[:3], d_out)[place][0, 0, 70, 3] = bad
    assert not all(grad.isfinite().all() for grad in by(kernel, inputs, options, d_out)[1:])


def test_no_head_is_spoilt_by_the_one_before():
    """A thread reuses its memory, and padding holds what the last head left there."""
    inputs, options, d_out = problem(torch.float16, 3, 1, 1, 70, 101, 21, "causal")
    clean = by(kernel, inputs, options, d_out)
    for tensor in (*inputs[:3], d_out):
        tensor[:2] = torch.nan
    for found, expected in zip(by(kernel, inputs, options, d_out), clean, strict=True):
        assert torch.equal(found[2], expected[2])
