"""GELU, SiLU and Mish by lookup, behind the ordinary calls."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Calls, assert_same, gradients, probe, relative_error, with_sgd
from torch import nn

import halfstep
from halfstep import internals
from halfstep.kernels import activations as definition
from halfstep.kernels.cpu import activations as kernel

FUNCTIONS = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    monkeypatch.setattr(internals, "cpu_suits_our_kernels", lambda: True)


def every_value(dtype, times=3):
    return torch.arange(times * 2**16 + 13).to(torch.int16).view(dtype)


def with_slopes(function, x, d_out):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, d_out.to(y.dtype))[0]


def taken(run):
    return {line for line in run.report().operations if line.startswith("activation")}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("precision", DTYPES)
def test_every_input_is_rounded_once_from_fp64(name, precision, arithmetic):
    function, dtype = FUNCTIONS[name], DTYPES[precision]
    x = every_value(dtype)
    d_out = torch.randn(x.shape).to(dtype)
    run = with_sgd(nn.Linear(1, 1), precision)
    with run.autocast():
        found = with_slopes(function, x, d_out)
    assert taken(run) == {"activation: halfstep's"}
    info, finite = torch.finfo(dtype), x.isfinite()
    for ours, exact in zip(found, with_slopes(function, x.double(), d_out), strict=True):
        assert ours.dtype is dtype
        allowed = 0.501 * info.eps * exact.abs().clamp(min=info.tiny)
        assert ((ours - exact).abs() <= allowed)[finite].all()
        assert torch.equal(ours.isfinite(), exact.isfinite())


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_kernel_has_the_bits_and_strides_of_its_definition(dtype, layout):
    x = (4 * torch.randn(3, 7, 41, 83)).to(dtype).contiguous(memory_format=layout)
    d_outs = [torch.randn(x.shape).to(dtype), x.new_full((), torch.inf).expand(x.shape)]
    for name in FUNCTIONS:
        results = [
            [each.forward(x, name), *(each.backward(d_out, x, name) for d_out in d_outs)]
            for each in (kernel, definition)
        ]
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert results[0][0].stride() == F.gelu(x).stride()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: F.silu(x, inplace=True), "in place, or with options"),
        (lambda x: F.gelu(x, out=torch.empty_like(x)), "in place, or with options"),
        (lambda x: F.gelu(x[:, ::2]), "not contiguous"),
    ],
)
def test_other_forms_go_to_torch(call, reason):
    x = torch.randn(512, 512).bfloat16()
    run = with_sgd(nn.Linear(1, 1), "bf16")
    with run.autocast():
        found = call(x.clone())
    assert_same(found, call(x.clone()))
    assert taken(run) == {f"activation: torch's ({reason})"}


def test_a_policy_may_still_name_the_dtype():
    x = torch.randn(512, 512).bfloat16()
    run = with_sgd(nn.Linear(1, 1), halfstep.Policy(operations={"gelu": "fp32"}))
    with run.autocast():
        found = F.gelu(x)
    assert_same(found, F.gelu(x.float()))


def test_second_derivatives_and_batched_gradients():
    def derivatives(x):
        x = x.detach().requires_grad_()
        y = F.silu(x)
        batch = torch.stack([torch.ones_like(y), y.detach()])
        (many,) = torch.autograd.grad(y, x, batch, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(y.float().sum(), x, create_graph=True)
        return [many, *torch.autograd.grad(first.float().square().sum(), x)]

    x = torch.randn(512, 256).bfloat16()
    run = with_sgd(nn.Linear(1, 1), "bf16")
    with run.autocast():
        found = derivatives(x)
    assert taken(run) == {"activation: halfstep's"}
    assert relative_error(found, derivatives(x.double())) < 0.02


def test_a_replay_gives_the_same_gradients():
    x, found = torch.randn(512, 8), []
    for memory in (None, "min"):
        torch.manual_seed(0)
        layers = {"up": nn.Linear(8, 256), "down": nn.Linear(256, 8)}
        model = Calls(lambda m, x: m.down(F.gelu(m.up(x))), **layers)
        run = with_sgd(model, "bf16", memory=memory)
        run.backward(probe(model(x)))
        found.append(gradients(model))
        assert taken(run) == {"activation: halfstep's"}
    assert_same(*found)
