"""The least budget holds what no tensor shows: a region's verification, and kernels' scratch."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from memory.watching import activations_held, allocator_peak, asked_for, assert_same, gradients
from support import Calls, with_sgd
from torch import nn

import halfstep
from halfstep.memory import storages


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2), (8, 128, 32)


def gated(function):
    def block():
        layers = {"up": nn.Linear(16, 256), "down": nn.Linear(256, 16)}
        return Calls(lambda m, x: x + m.down(function(m, m.up(x))), **layers)

    return nn.Sequential(*(block() for _ in range(4))), (1024, 16)


def long_way():
    """What is saved last comes from many temporaries, which a verification holds beside it."""
    return gated(lambda m, h: torch.stack([h, h + 1, h + 2]).sum(0).relu())


def recurrent():
    """Its kernel has a workspace beside its results."""
    layers = (nn.LSTM(64, 64) for _ in range(2))
    blocks = (Calls(lambda m, x: x + m.layer(x)[0], layer=each) for each in layers)
    return nn.Sequential(*blocks), (64, 32, 64)


def strided(groups=1):
    """Its backward holds the input in other layouts, and in fp32 with wide arithmetic."""
    first, second = nn.Conv2d(2, 32, 1), nn.Conv2d(32, 32, 3, stride=2, groups=groups)
    return nn.Sequential(nn.Sequential(first, nn.ReLU(), second)), (4, 2, 64, 64)


def depthwise():
    return strided(groups=32)


def broad():
    """In bf16, oneDNN would unfold each image for this filter."""
    model = nn.Sequential(nn.Conv2d(2, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 7, groups=32))
    return nn.Sequential(model).to(memory_format=torch.channels_last), (4, 2, 64, 64)


def nested():
    """No plan chooses for the inner regions."""

    def block():
        inner = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
        return Calls(lambda m, x: x + m.inner(x.sin()), inner=halfstep.recompute(inner))

    return nn.Sequential(block(), block()), (1024, 16)


def grown():
    return gated(lambda m, h: h * h.new_empty(0).resize_(4, *h.shape).normal_().sum(0))


def one_volume():
    """For one small sample torch does without oneDNN, and copies out every window."""
    blocks = (nn.Sequential(nn.Conv3d(8, 8, 3, padding=1), nn.ReLU()) for _ in range(2))
    return nn.Sequential(*blocks), (1, 8, 16, 16, 32)


def step(run, model, shape):
    run.backward(model(torch.randn(shape))[..., 0].square().mean())
    run.step()


def least_budget(model, shape, precision):
    run = with_sgd(model, precision, memory="1MiB")
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        step(run, model, shape)
    run.detach()
    return int(asked_for(refusal))


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
@pytest.mark.parametrize(
    "build", [encoder, long_way, recurrent, strided, depthwise, broad, nested, grown]
)
def test_the_least_budget_holds_the_first_step(build, precision):
    model, shape = build()
    least = least_budget(model, shape, precision)
    run = with_sgd(model, precision, memory=least)
    assert 0.7 * least <= allocator_peak(lambda: step(run, model, shape)) <= least


def test_the_least_budget_has_room_for_an_unfolded_convolution():
    model, shape = one_volume()
    least = least_budget(model, shape, "fp32")
    run = with_sgd(model, "fp32", memory=least)
    assert allocator_peak(lambda: step(run, model, shape)) == pytest.approx(least, rel=0.05)


def test_min_takes_little_more_in_its_first_step_than_later():
    model, shape = encoder()
    run = with_sgd(model, "fp32", memory="min")
    first, second = (allocator_peak(lambda: step(run, model, shape)) for _ in range(2))
    assert first <= 1.05 * second


def test_a_plan_gives_up_its_room_before_a_new_path_is_verified():
    def function(m, h):
        return (torch.stack([h, h + 1, h + 2]).sum(0) * 2 if m.turns else h).relu()

    torch.manual_seed(0)
    model, shape = gated(function)
    for block in model:
        block.turns = False
    model.append(nn.Sequential(nn.Linear(16, 1)))
    twin = copy.deepcopy(model)
    run, other = with_sgd(model, "fp32", memory="64MiB"), with_sgd(twin, "fp32")
    peaks = []
    for each, its_run in ((model, run), (twin, other)):
        torch.manual_seed(1)
        for _ in range(2):
            step(its_run, each, shape)
        each[3].turns = True
        peaks.append(allocator_peak(lambda r=its_run, m=each: step(r, m, shape)))
    assert peaks[0] <= 1.03 * peaks[1]  # which is that of the new path's forward
    assert_same(run.export(), other.export())


def test_what_differs_early_is_kept_after_the_later_values_are_freed():
    def forward(m, x):
        h = m.layer(x)
        ctypes.c_float.from_address(h.data_ptr()).value = 5.0
        for _ in range(40):
            h = F.gelu(h) + 0.1
        return h * 1

    plain, x = Calls(forward, layer=nn.Linear(64, 64)), torch.randn(256, 64)
    model, losses = halfstep.recompute(copy.deepcopy(plain)), []
    with pytest.warns(UserWarning, match="differs from its forward pass at aten.addmm") as caught:
        losses.append(model(x).sum())
    assert len(caught) == 1
    for _ in range(2):
        losses.pop().backward()
        plain(x).sum().backward()
        assert_same(gradients(model), gradients(plain))
        held = allocator_peak(lambda: losses.extend(model(x).sum() for _ in range(4)))
        assert held < 2 * 40 * x.nbytes


def test_running_out_of_memory_is_not_taken_for_a_difference(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    model = halfstep.recompute(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)))
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(storages, "same_bytes", fail)
        model(torch.randn(64, 8))
    with activations_held(model) as counts:
        model(torch.randn(64, 8))
    assert counts == [0]


@given(st.lists(st.sampled_from([0, 0, 0, 128, 128, 1, 127, 129, 255]), max_size=6))
def test_only_zeros_and_signs_are_zero(data):
    storage = torch.tensor(data, dtype=torch.uint8).untyped_storage()
    assert storages.is_zero(storage) == (bool(data) and set(data) <= {0, 128})
