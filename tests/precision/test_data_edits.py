"""Quantisation-aware code writes to `.data` between forward and backward. Stock is the oracle."""

import pytest
import torch
import torch.nn.functional as F
from support import Calls, relative_error, with_sgd
from torch import nn


def gradients_of(build, precision, penalised=False):
    torch.manual_seed(0)
    model = build().bfloat16().float()
    run = precision and with_sgd(model, precision)
    x = torch.randn(model.rows, 64).bfloat16().float().requires_grad_()
    loss = model(x)
    if penalised:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    run.backward(loss) if run else loss.backward()
    return x.grad, model.layer.weight.grad


def assert_as_stocks(build, precision, **options):
    pairs = zip(*(gradients_of(build, each, **options) for each in (precision, None)), strict=True)
    for ours, stock in pairs:
        assert relative_error(ours, stock) < 0.03


@pytest.mark.parametrize("width", [64, 4096, 32768])
@pytest.mark.parametrize("penalised", [False, True])
def test_a_weight_that_is_put_back_before_backward(arithmetic, width, penalised):
    def forward(model, x):
        weight, latent = model.layer.weight, model.layer.weight.data
        weight.data = latent.sign() / 8
        out = model.layer(x)
        weight.data = latent
        return F.cross_entropy(out, torch.arange(len(x)) % width)

    def build():
        model = Calls(forward, layer=nn.Linear(64, width))
        model.rows = 512 if width > 4096 else 64
        return model

    assert_as_stocks(build, "bf16", penalised=penalised)


@pytest.mark.parametrize("rows", [1023, 1024])
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_a_gate_that_is_edited_in_place(rows, precision):
    def forward(model, x):
        hidden = model.layer(x)
        gate = hidden.sigmoid()
        gate.data.clamp_(0.45, 0.55)
        return (gate * hidden).square().mean()

    def build():
        model = Calls(forward, layer=nn.Linear(64, 64))
        model.rows = rows
        return model

    assert_as_stocks(build, precision)


@pytest.mark.filterwarnings("ignore")  # torch's own, of deprecation
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_torchs_fused_fake_quantisation(precision):
    quantization = pytest.importorskip("torch.ao.quantization")

    def build():
        model = Calls(lambda m, x: m.quantise(m.layer(x)).square().mean(), layer=nn.Linear(64, 64))
        model.quantise, model.rows = quantization.FusedMovingAvgObsFakeQuantize(), 2048
        return model

    assert_as_stocks(build, precision)
