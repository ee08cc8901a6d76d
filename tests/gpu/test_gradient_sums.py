"""Adding straight into `.grad` on a device: the values, the bytes, the waits and the streams."""

import copy

import pytest
import simulated
import torch
import torch.nn.functional as F
from support import Calls, gradients, probe, relative_error, tolerance, with_sgd
from tied import MATRICES, Tied, exact_gradients, loss_of, lower_thresholds, summed_directly

from halfstep.ops import lookups


@pytest.fixture
def small(monkeypatch):
    lower_thresholds(monkeypatch.setattr)
    monkeypatch.setattr(lookups, "_SMALL_ON_DEVICE", 200)


@pytest.mark.parametrize("precision", ["bf16", "fp16-mixed"])
@pytest.mark.parametrize("memory", [None, "min"])
def test_sums_match_fp64(small, precision, memory):
    model = Tied().cuda()
    run = with_sgd(model, precision, memory=memory)
    for seed in range(3):
        run.backward(loss := loss_of(model, seed))
        assert summed_directly(model, loss) == MATRICES
    run.unscale()
    assert relative_error(gradients(model), exact_gradients(range(3))) < tolerance(precision)


def test_small_weights_are_left_to_torch():
    model = Tied().cuda()
    with_sgd(model, "bf16").backward(loss := loss_of(model, 0))
    assert not summed_directly(model, loss)


def test_a_tied_table_is_never_copied_and_nothing_waits(small, monkeypatch):
    monkeypatch.setattr("halfstep.ops.sums.LARGE_ON_DEVICE", 1 << 14)
    model = Calls(lambda m, i: F.linear(F.embedding(i, m.w, 0), m.w), w=torch.randn(4096, 128))
    run, index = with_sgd(model.cuda(), "bf16"), torch.arange(2, device="cuda")
    for new_bytes in (2, 4, 0):
        loss = model(index).sum()
        with simulated.counting() as counted:
            run.backward(loss)
        assert counted.waits == 0
        assert counted.peak / model.w.numel() < new_bytes + 0.5
    assert model.w.grad.dtype is torch.float32


@pytest.mark.parametrize(
    "look_up",
    [
        lambda w, i: F.embedding_bag(i, w, padding_idx=3),
        lambda w, i: F.embedding_bag(i.repeat(9, 1), w, mode="max"),
        lambda w, i: F.embedding(i, w, scale_grad_by_freq=True),
    ],
    ids=["bag", "crowded bag", "by frequency"],
)
def test_look_ups_do_not_wait(small, look_up):
    model = Calls(lambda m, i: look_up(m.w, i), w=torch.randn(40, 8).bfloat16().float())
    plain, index = copy.deepcopy(model).double(), torch.tensor([[3, 9, 9], [39, 0, 9]])
    run, on_device = with_sgd(model.cuda(), "bf16"), index.cuda()
    with simulated.never_waiting():
        out = model(on_device)
    run.backward(probe(out))
    probe(plain(index)).backward()
    assert relative_error(gradients(model), gradients(plain)) < tolerance("bf16")


@pytest.mark.parametrize("rows", [2, 40_000])
@pytest.mark.parametrize("inside", [True, False])
def test_a_row_that_is_looked_up_a_few_thousand_times_is_rounded_once(rows, inside):
    """As the token type of a small batch is."""
    model = Calls(lambda m, i: F.embedding(i, m.w), w=torch.ones(rows, 64)).cuda()
    run, index = with_sgd(model, "bf16"), torch.ones(3072, dtype=torch.long, device="cuda")
    terms = torch.linspace(1, 2, 64, device="cuda").bfloat16().float()
    with simulated.never_waiting():
        out = model(index) if inside else F.embedding(index, model.w)
    run.backward((out * terms).sum())
    torch.testing.assert_close(model.w.grad[1].float(), 3072 * terms, rtol=2**-8, atol=0)


def test_a_product_on_another_stream_is_left_to_autograd(small):
    model, side = Tied().cuda(), torch.cuda.Stream()
    run = with_sgd(model, "bf16")
    for seed in range(2):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = loss_of(model, seed)
        torch.cuda.current_stream().wait_stream(side)
        run.backward(loss)
        assert not summed_directly(model, loss)
    assert relative_error(gradients(model), exact_gradients(range(2))) < tolerance("bf16")
