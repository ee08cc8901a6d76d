"""Loops hold on to `.grad`, and assign it, whatever dtype it adds up in."""

import pytest
import torch
from support import with_sgd
from torch import nn

import halfstep

X = torch.ones(1, 8)


@pytest.fixture
def layer():
    return nn.Linear(8, 8, bias=False)


@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.sampled
def test_a_gradient_that_is_held_goes_on_adding_up(layer, precision, zeroed):
    run = with_sgd(layer, precision, lr=1)
    start = run.export()["weight"]
    run.backward(layer(X).sum() / 64)
    held = layer.weight.grad
    if zeroed:
        layer.zero_grad(set_to_none=False)
    run.backward(layer(X).sum() / 64)
    assert held is layer.weight.grad
    held.mul_(4)
    run.step()
    torch.testing.assert_close(start - run.export()["weight"], X.expand(8, 8) * (2 - zeroed) / 16)


def test_a_tensor_can_be_the_gradient_of_step_after_step(layer, precision):
    run = with_sgd(layer, precision)
    own = torch.empty_like(layer.weight)
    for _ in range(3):
        layer.weight.grad = own.zero_()
        run.backward(layer(X).sum() / 64)
        run.unscale()
        assert (own == 1 / 64).all() and run.step().applied


def test_a_gradient_that_two_weights_share_is_unscaled_once_for_each(layer):
    model = nn.ModuleList([layer, nn.Linear(8, 8, bias=False)])
    run = with_sgd(model, "fp16")
    run.backward(layer(X).sum() / 64)
    model[1].weight.grad = layer.weight.grad
    with pytest.warns(UserWarning, match="another weight's too"):
        run.unscale()
    assert all((each.weight.grad == 1 / 64).all() for each in model)


def test_a_flat_buffer_that_goes_stale_gets_a_warning(layer):
    run = with_sgd(layer, "bf16")
    flat = layer.weight.new_zeros(64)
    layer.weight.grad = flat.view(8, 8)
    with pytest.warns(UserWarning, match="'weight' is a view"):
        run.backward(layer(X).sum())
    assert (layer.weight.grad == 1).all()


def test_a_shared_gradient_that_comes_apart_gets_a_warning(layer):
    model = nn.Sequential(layer, nn.Linear(8, 8, bias=False))
    run = with_sgd(model, "bf16")
    model[0].weight.grad = model[1].weight.grad = torch.zeros_like(layer.weight)
    with pytest.warns(UserWarning, match="another weight's too"):
        run.backward(model(X).sum())


def test_a_flat_buffer_in_fp32_is_unscaled_in_place(layer):
    run, flat = with_sgd(layer, "fp16-mixed", lr=1), torch.zeros(64)
    start, layer.weight.grad = run.export()["weight"], flat.view(8, 8)
    run.backward(layer(X).sum() / 64)
    run.unscale()
    assert (flat == 1 / 64).all()
    flat.mul_(32)
    run.step()
    torch.testing.assert_close(start - run.export()["weight"], X.expand(8, 8) / 2)


@pytest.mark.parametrize("after", ["backward", "plain backward", "zero_grad", "unscale"])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_either_dtype_can_be_assigned_to_a_sum(layer, after, dtype):
    run = with_sgd(layer, "fp16" if after == "unscale" else "bf16", lr=1)
    start = run.export()["weight"]
    for _ in range(2):
        (torch.Tensor.backward if after == "plain backward" else run.backward)(layer(X).sum() / 64)
    {"zero_grad": layer.zero_grad, "unscale": run.unscale}.get(after, list)()
    layer.weight.grad = torch.full_like(layer.weight, 256, dtype=dtype)
    run.backward(layer(X).sum() / 64) if after != "unscale" else layer.weight.grad.div_(256)
    run.step()
    expected = 1 if after == "unscale" else 256 + 1 / 64
    torch.testing.assert_close(start - run.export()["weight"], X.expand(8, 8) * expected)


def test_a_sum_can_be_set_aside_for_a_backward(layer):
    run = with_sgd(layer, "bf16", lr=1)
    start = run.export()["weight"]
    run.backward(layer(X).sum()), run.backward(layer(X).sum())
    aside, layer.weight.grad = layer.weight.grad, None
    run.backward(layer(X).sum())
    layer.weight.grad = aside.add_(layer.weight.grad)
    run.step()
    torch.testing.assert_close(start - run.export()["weight"], X.expand(8, 8) * 3)


@pytest.mark.parametrize("edited", [False, True])
def test_an_edit_to_a_gradient_that_was_replaced_gets_a_warning(layer, edited, recwarn):
    run = with_sgd(layer, "bf16")
    layer.weight.grad = old = layer.weight.new_zeros(64).view(8, 8)  # as DDP's are
    run.backward(layer(X).sum())
    if edited:
        old.mul_(2)
    run.step()
    assert ["misses that edit" in str(each.message) for each in recwarn] == [True] * edited


@pytest.mark.parametrize("before", ["fp16", "fp16-mixed", "bf16"])
def test_a_run_that_was_saved_with_gradients_goes_on_scaling(layer, before, tmp_path):
    """Zeros under the same scale, or half a step without any."""
    run = halfstep.prepare(layer, torch.optim.SGD(layer.parameters()), precision=before)
    if before == "bf16":
        run.backward(layer(X).sum() * 2**-28)
    else:
        layer.weight.grad = torch.zeros_like(layer.weight)
    run.save(tmp_path / "run.pt")
    run.detach()
    run = halfstep.prepare(layer, torch.optim.SGD(layer.parameters()), precision="fp16")
    run.load(tmp_path / "run.pt")
    run.backward(layer(X).sum() * 2**-28)  # which underflows fp16
    run.unscale()
    assert (layer.weight.grad == 2**-28 * (1 + (before == "bf16"))).all()
