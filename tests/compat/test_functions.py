"""The norm functions and the loss that programs call once apex imports."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from memory.watching import Alive
from support import assert_same, probe, relative_error
from torch import nn

from halfstep.compat.apex import amp, normalization
from halfstep.compat.apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from halfstep.compat.apex.normalization import fused_layer_norm as norms

HALF, FLOAT, BF16 = torch.float16, torch.float32, torch.bfloat16
# The class, the function, and how many weights they take.
FORMS = [
    ("FusedLayerNormFunction", "fused_layer_norm", 0),
    ("FusedLayerNormAffineFunction", "fused_layer_norm_affine", 2),
    ("FusedLayerNormAffineMixedDtypesFunction", "mixed_dtype_fused_layer_norm_affine", 2),
    ("FusedRMSNormFunction", "fused_rms_norm", 0),
    ("FusedRMSNormAffineFunction", "fused_rms_norm_affine", 1),
    ("FusedRMSNormAffineMixedDtypesFunction", "mixed_dtype_fused_rms_norm_affine", 1),
]


def defined(centred, x, gain=1, shift=0, *, eps):
    x = x - x.mean((-2, -1), keepdim=True) if centred else x
    return x / (x.square().mean((-2, -1), keepdim=True) + eps).sqrt() * gain + shift


def with_gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return [result, *torch.autograd.grad(probe(result), leaves)]


@pytest.mark.parametrize(
    ("given", "stored"), [(FLOAT, FLOAT), (HALF, FLOAT), (FLOAT, BF16)], ids=str
)
@pytest.mark.parametrize(("kind", "name", "count"), FORMS)
def test_a_norm_function_follows_its_definition(kind, name, count, given, stored):
    tensors = [(torch.randn(5, 3, 4) / 100).to(given), *torch.randn(count, 3, 4).to(stored)]
    kind, shape = getattr(norms, kind), torch.Size([3, 4])
    for eps, function in [
        (1e-4, lambda *t: kind.apply(*t, shape, 1e-4, True)),
        (1e-6, lambda *t: getattr(norms, name)(*t, shape)),
    ]:
        found = with_gradients(function, *tensors)
        expected = with_gradients(
            lambda *t, eps=eps: defined("layer" in name, *t, eps=eps),
            *(t.double() for t in tensors),
        )
        assert found[0].dtype is (stored if "mixed" in name else given)
        for ours, exact in zip(found, expected, strict=True):
            assert relative_error(ours, exact) < (1e-5 if given is stored else 1e-2)
    assert "memory_efficient" in inspect.getfullargspec(kind.forward).args  # as Megatron asks


def test_under_autocast_the_functions_keep_to_its_dtype():
    x, gain = torch.randn(2, 8), torch.randn(8)
    with torch.autocast(x.device.type, BF16):
        found = [
            norms.fused_layer_norm_affine(x, None, None, (8,)),
            norms.fused_rms_norm_affine(x, gain, 8),
        ]
    x, gain = x.to(BF16), gain.to(BF16)
    assert_same(found, [F.layer_norm(x, [8], eps=1e-6), F.rms_norm(x, [8], gain, 1e-6)])


def test_the_manual_rms_norm_takes_its_mean_in_fp32():
    x, gain = (torch.randn(5, 3, 4) * 1000).half(), torch.randn(3, 4).half()
    found = norms.manual_rms_norm(x, (3, 4), gain, 1e-5)
    assert found.dtype is HALF
    assert relative_error(found, defined(False, x.double(), gain.double(), eps=1e-5)) < 1e-3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("name", normalization.__all__)
def test_a_norm_can_be_scripted_and_traced_as_torchs_can(name, affine):
    norm, x = getattr(normalization, name)(8, elementwise_affine=affine), torch.randn(2, 8).half()
    for weight in norm.parameters():
        nn.init.normal_(weight)
    for compiled in (torch.jit.script(norm), torch.fx.symbolic_trace(norm)):
        assert_same(compiled(x), norm(x))


def smoothed(logits, labels, smoothing, padding):
    logs = logits - logits.logsumexp(1, keepdim=True)
    losses = (smoothing - 1) * logs.gather(1, labels.clamp(0)[:, None])[
        :, 0
    ] - smoothing * logs.mean(1)
    return losses * (labels != padding)


@pytest.mark.parametrize(("smoothing", "padding"), [(0.0, 0), (0.1, -1)])
@pytest.mark.parametrize("classes", [7, 1 << 15])
def test_the_cross_entropy_follows_its_definition_also_under_o1(classes, smoothing, padding):
    logits, labels = (3 * torch.randn(64, classes)).half(), torch.randint(classes, (64,))
    labels[::5] = padding
    expected = with_gradients(
        lambda x: 64 * smoothed(x, labels, smoothing, padding), logits.double()
    )
    for start in (lambda: None, amp.init):
        start()
        losses, grad = with_gradients(
            lambda x: 64 * SoftmaxCrossEntropyLoss.apply(x, labels, smoothing, padding, True),
            logits,
        )
        assert (losses.dtype, grad.dtype) == (FLOAT, HALF)
        assert relative_error(losses, expected[0]) < 1e-6
        assert relative_error(grad, expected[1]) < 1e-3


def test_a_large_cross_entropy_keeps_no_copy_of_the_logits():
    logits, labels = torch.randn(64, 1 << 15).half().requires_grad_(), torch.arange(64)
    with Alive() as alive:
        losses = SoftmaxCrossEntropyLoss.apply(logits, labels)
    assert losses.requires_grad
    assert alive.now() < logits.nbytes / 100
    with pytest.raises(RuntimeError, match="Flatten"):
        SoftmaxCrossEntropyLoss.apply(logits[None], labels[None])


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(normalization.FusedLayerNorm, nn.LayerNorm), (normalization.FusedRMSNorm, nn.RMSNorm)],
)
def test_a_reset_leaves_a_programs_own_parameters_as_torchs_does(ours, stock):
    states = []
    for layer in (ours(3), stock(3)):
        layer.gate = nn.Parameter(torch.empty(3))
        for weight in layer.parameters():
            nn.init.constant_(weight, 2)
        layer.reset_parameters()
        states.append(dict(layer.state_dict()))
    assert_same(*states)
