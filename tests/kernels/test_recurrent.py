"""The recurrent kernel and its plain definition, against torch's layers in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import share_of
from support import assert_same, relative_error, with_threads

from halfstep.kernels import recurrent as definition
from halfstep.kernels.cells import CELLS
from halfstep.kernels.cpu import recurrent as kernel

KINDS = ["lstm", "gru"]
FORMS = [("lstm", False), ("gru", False), ("lstm", True)]


def problem(kind, sizes, features, width, directions=2, biased=True):
    """In fp32, so that no rounding of a result hides a fault."""
    lines, rows = CELLS[kind].gates * width, sum(sizes)
    shapes = [(lines, features), (lines, width), *[(lines,)] * (2 * biased)] * directions
    weights = [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]
    state, d_last = torch.randn(2, CELLS[kind].parts, directions, sizes[0], width)
    input, d_out = torch.randn(rows, features), torch.randn(rows, directions * width)
    return kind, sizes, input, state, weights, d_out, d_last


def by(module, kind, sizes, input, state, weights, d_out, d_last, native=False):
    form = kind, sizes
    out, last, *kept = module.forward(input, state, weights, *form, torch.float32, True, native)
    grads = module.backward(d_out, d_last, input, weights, *kept, *form, True, True, native)
    return [out, last, *grads]


def by_torch(dtype, kind, sizes, input, state, weights, d_out, d_last):
    leaves = [each.to(dtype, copy=True).requires_grad_() for each in (state, input, *weights)]
    first, directions = leaves[0].unbind() if kind == "lstm" else leaves[0][0], state.shape[1]
    options = len(weights) > 2 * directions, 1, 0.0, True, directions > 1
    out, *last = getattr(torch, kind)(leaves[1], torch.tensor(sizes), first, leaves[2:], *options)
    results = out, torch.stack(last)
    return [*results, *torch.autograd.grad(results, leaves, (d_out.to(dtype), d_last.to(dtype)))]


@pytest.fixture
def short_chunks(monkeypatch):
    for name, least in (("_ROWS", 1), ("_UNITS", 1), ("_STEPS", 3)):
        monkeypatch.setattr(definition, name, least)
    monkeypatch.setattr(definition, "_chunks", definition._chunks.__wrapped__)


@settings(max_examples=share_of(100))
@given(
    kind=st.sampled_from(KINDS),
    # Around the sides of vectors, tiles and jobs.
    sizes=st.lists(st.sampled_from([1, 2, 3, 5, 6, 7, 8, 9, 13, 17, 97]), min_size=1, max_size=8),
    features=st.sampled_from([1, 5, 24]),
    width=st.sampled_from([1, 7, 8, 16, 27, 32, 57, 130]),
    directions=st.sampled_from([1, 2]),
    biased=st.booleans(),
)
def test_every_result_is_torchs(kind, sizes, features, width, directions, biased, short_chunks):
    torch.manual_seed(0)
    tensors = problem(kind, sorted(sizes, reverse=True), features, width, directions, biased)
    expected = by_torch(torch.float64, *tensors)
    for module in (kernel, definition):
        for found, exact in zip(by(module, *tensors), expected, strict=True):
            torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=1e-4)
    if kind == "lstm":
        both = (by(module, *tensors, native=True) for module in (kernel, definition))
        for found, defined, exact in zip(*both, expected, strict=True):
            size = 1 + exact.abs().max().item()
            torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-2 * size)
            # They differ where a sum's last bit in fp32 has turned a rounding to bf16.
            torch.testing.assert_close(found, defined, rtol=0, atol=4e-3 * size)


@pytest.mark.parametrize("width", [33, 1055])
def test_native_products_round_their_operands_and_nothing_else(width):
    """In a single step, so that few roundings can turn."""
    tensors = problem("lstm", [9], 12, width)
    ours, defined = (by(module, *tensors, native=True) for module in (kernel, definition))
    assert relative_error(ours, defined) < 1e-4
    assert 1e-3 < relative_error(ours, by_torch(torch.float64, *tensors)) < 2**-7


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("factor", "width"), [(1e-6, 20), (0.2, 20), (1, 530), (30, 20)])
def test_it_has_fp32s_accuracy_from_tiny_to_saturated_gates(kind, factor, width):
    _, sizes, input, state, weights, *slopes = problem(kind, [9] * 4, 12, width, 1, False)
    tensors = kind, sizes, input * factor, state * min(factor, 1), weights, *slopes
    theirs = by_torch(torch.float32, *tensors), by_torch(torch.float64, *tensors)
    for ours, stock, exact in zip(by(kernel, *tensors), *theirs, strict=True):
        assert relative_error(ours, exact) < 3 * relative_error(stock, exact)


@pytest.mark.parametrize(("kind", "native"), FORMS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_what_is_not_finite_spreads_as_in_torch(kind, native, value):
    """A loss scale relies on it, and the other sequences of the batch must stay as they were."""
    for place in (2, 5):  # the input, and the gradient of the output
        tensors = problem(kind, [5] * 4, 3, 19)
        tensors[place][6, 1] = value
        pairs = zip(by(kernel, *tensors, native), by_torch(torch.float32, *tensors), strict=True)
        assert all(torch.equal(ours.isfinite(), stock.isfinite()) for ours, stock in pairs)


@pytest.mark.parametrize("native", [False, True])
def test_weights_may_have_any_strides(native):
    kind, sizes, input, state, weights, *slopes = problem("lstm", [4] * 3, 9, 37, 1, False)
    expected = by(kernel, kind, sizes, input, state, weights, *slopes, native)
    for lay_out in (
        lambda t: t.mT.contiguous().mT,
        lambda t: F.pad(t, (1, 2), value=torch.nan)[..., 1:-2],
        lambda t: torch.stack([t, t * torch.nan], -1)[..., 0],
    ):
        tensors = lay_out(input), lay_out(state), [*map(lay_out, weights)], *map(lay_out, slopes)
        assert_same(by(kernel, kind, sizes, *tensors, native), expected)


@pytest.mark.parametrize(("kind", "native"), FORMS)
@pytest.mark.parametrize("sizes", [[100, 100, 90, 40], [21, 20, 7, 7]], ids=["by rows", "by units"])
def test_the_thread_count_changes_no_bit(kind, native, sizes):
    tensors = problem(kind, sizes, 30, 275)
    assert_same(*(with_threads(count, by, kernel, *tensors, native) for count in (3, 1)))


def test_freed_memory_is_refused():
    tensors = problem("gru", [2], 3, 4)
    tensors[4][1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        by(kernel, *tensors)
