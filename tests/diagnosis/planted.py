"""Small models with one fault each, and their losses."""

import torch
import torch.nn.functional as F
from support import Calls
from torch import nn


def linear(gain=1.0):
    layer = nn.Linear(16, 16, bias=False)
    with torch.no_grad():
        layer.weight.mul_(gain)
    return layer


def chain(*middle):
    """`middle` gets values within 1, in the dtype of a product."""
    return nn.Sequential(
        linear(), Calls(lambda m, x: x.tanh().to(x.dtype)), *middle, linear(), nn.Tanh(), linear()
    )


def batch():
    return torch.randn(32, 16, generator=torch.Generator().manual_seed(1))


def loss_of(model, inputs=None):
    return F.mse_loss(model(batch() if inputs is None else inputs), batch().flip(0))


def healthy():
    return chain(linear(), nn.LayerNorm(16))


def forward_overflow():
    """In '3'."""
    return chain(linear(1e3), linear(2e3), nn.LayerNorm(16))


def backward_overflow():
    """The values between '2' and '3' are small, and so their gradients are large."""
    model = chain(linear(1e-3), linear(1e3))
    return Calls(lambda m, x: m.body(x) * 1e3, body=model)


def underflow():
    """The gradients between '3' and '4' are far too small for fp16, and the values fit."""
    norm = Calls(lambda m, x: F.layer_norm(x, (16,)))
    faint = Calls(lambda m, x: x + 1e-6 * m.branch(x).float() * 1e-6, branch=linear())
    return chain(norm, faint)


def residual_overflow():
    """Both terms of the sum in '2' are 40,000."""

    def term():
        layer = nn.Linear(16, 16)
        nn.init.constant_(layer.bias, 4e4)
        nn.init.normal_(layer.weight, std=500)
        return layer

    block = Calls(lambda m, x: m.left(x) + m.right(x), left=term(), right=term())
    return chain(block, nn.LayerNorm(16))


def swallowed_overflow():
    """The norm in '3' divides by inf, and gives zeros."""
    norm = Calls(lambda m, x: x * torch.rsqrt((x * x).mean(-1, keepdim=True)))
    model = chain(linear(3e3), norm)
    model[-1] = linear(5)
    return model


def rounding():
    return chain(Calls(lambda m, x: ((x + 3e4) - 3e4) * 5), linear(5))
