"""One suite for every rule, format, dtype and back end. They must agree in every bit.

Without a GPU, Triton runs in its interpreter.
"""

import copy
import importlib.util
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import share_of
from support import DTYPES, assert_same, python

from halfstep import devices
from halfstep.kernels import (
    Kernels,
    Slot,
    backends,
    formats,
    moments,
    reference,
    self_test,
)
from halfstep.kernels.cpu import launch
from halfstep.kernels.rules.adam import Adam
from halfstep.kernels.rules.sgd import SGD

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
RULES = {
    "adamw": Adam(1e-2, (0.9, 0.999), 1e-8, 0.1, True, False, False),
    "adam": Adam(1e-2, (0.0, 0.5), 1e-3, 0.1, False, False, True),
    "amsgrad": Adam(1e-2, (0.9, 0.5), 1e-8, 0.0, False, True, False),
    "sgd": SGD(1e-2, 0.0, 0.0, 0.1, False, True),
    "momentum": SGD(1e-2, 0.9, 0.3, 0.0, False, False),
    "nesterov": SGD(1e-2, 0.9, 0.0, 0.1, True, False),
}
CASES = [(r, s) for r in RULES for s in ("exact", "compact") if (r, s) != ("amsgrad", "compact")]

pytestmark = pytest.mark.slow


@pytest.fixture(params=["numba", pytest.param("triton", marks=needs_triton)])
def device(request, monkeypatch):
    """Forces a back end, and gives the device that it runs on."""
    monkeypatch.setenv("HALFSTEP_KERNELS", request.param)
    return torch.device(
        "cuda:0" if request.param == "triton" and torch.cuda.is_available() else "cpu"
    )


def slot_for(rule, state, weight, grad, seed=0):
    is_adam, compact, count = isinstance(rule, Adam), state == "compact", len(rule.kept())
    extra = None if weight.dtype is torch.float32 else formats.blank_extra(weight, compact=compact)
    held = [torch.zeros_like(weight, dtype=torch.float32) for _ in range(count)]
    if compact:
        held = moments.blank(weight.numel(), count, weight.device)
    step = weight.new_zeros((), dtype=torch.float32) if is_adam or compact else None
    return Slot(weight, extra, grad, held, step, seed if compact else None)


def spread(size, low, high):
    return torch.randn(size).sign() * 10 ** torch.empty(size).uniform_(low, high)


def awkward(dtype, device):
    """Pairs of a weight and its gradient. Only the first has a gradient of another dtype."""
    torch.manual_seed(0)
    limits = torch.finfo(dtype)
    special = [0.0, -0.0, limits.tiny / 4, -limits.tiny, 3e-8, 1.0, limits.max, -limits.max]
    special = torch.tensor([*special, torch.inf, -torch.inf, torch.nan])
    weights = [
        special.repeat_interleave(11),
        spread(300, -9, 4),
        torch.zeros(128),
        spread(70, -9, -3),
    ]
    grads = [special.repeat(11), spread(300, -20, 10), torch.zeros(128), spread(70, -44, -18)]

    def new(*shape):
        return torch.randn(shape).to(device, dtype)

    return [
        (torch.cat(weights).to(device, dtype), torch.cat(grads).to(device)),
        (new(0, 3), new(0, 3)),
        (new(), new()),
        (new(4, 5, 2, 2).to(memory_format=torch.channels_last), new(4, 5, 2, 2)),
        (new(9, 14)[:, ::2], new(7, 9).T),
        (new(81)[1:], new(160)[::2]),
    ]


def assert_agrees(rule, slots, device, verdicts):
    expected = [Slot(s.weight.cpu(), *map(on_cpu, s[1:5]), s.seed) for s in copy.deepcopy(slots)]
    half = torch.tensor(0.5)
    for step, applied in enumerate(map(torch.tensor, verdicts)):
        now = replace(rule, first=step == 0)
        Kernels().update(now, slots, half.to(device), applied.to(device))
        reference.update(now, expected, half, applied)
    assert_same([on_cpu(slot[:5]) for slot in slots], [list(slot[:5]) for slot in expected])


def on_cpu(value):
    if isinstance(value, list | tuple):
        return list(map(on_cpu, value))
    return None if value is None else value.cpu()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rule", "state"), CASES)
@pytest.mark.sampled
def test_awkward_tensors(rule, state, dtype, device):
    pairs = awkward(DTYPES[dtype], device)
    slots = [slot_for(RULES[rule], state, *pair, seed) for seed, pair in enumerate(pairs)]
    assert_agrees(RULES[rule], slots, device, [True, True])
    if state == "compact":
        assert all(part.isfinite().all() for slot in slots for part in slot.moments)


@settings(max_examples=share_of(15))
@given(
    st.sampled_from(CASES),
    st.sampled_from(list(DTYPES.values())),
    st.lists(st.integers(0, 1100), min_size=1, max_size=2),
    st.integers(-8, 3),
)
def test_any_sizes_with_a_skipped_step(device, case, dtype, sizes, exponent):
    torch.manual_seed(0)
    pairs = [[spread(n, exponent - 2, exponent).to(device, dtype) for _ in "wg"] for n in sizes]
    slots = [slot_for(RULES[case[0]], case[1], *pair) for pair in pairs]
    assert_agrees(RULES[case[0]], slots, device, [True, False, True])


def test_tensors_of_several_chunks_late_in_a_run(device, monkeypatch):
    monkeypatch.setattr(devices, "piece", lambda _: 4096)
    pairs = [torch.randn(2, n).to(device, torch.bfloat16) for n in (33_001, 0, 8208, 16)]
    slots = [slot_for(RULES["adamw"], "compact", *pair.clone(), i) for i, pair in enumerate(pairs)]
    for slot, count in zip(slots, (700, 5, 2**24 - 1, 0), strict=True):
        slot.step.fill_(count)
    assert_agrees(RULES["adamw"], slots, device, [True])


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_a_tensor_of_several_cpu_chunks(state, monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", "numba")
    weight, grad = torch.randn(2, 2 * launch._CHUNK + 1037).bfloat16()
    slot = slot_for(RULES["adamw"], state, weight.clone(), grad)
    assert_agrees(RULES["adamw"], [slot], weight.device, [True, True])
    expected = grad.double().square().sum().item()
    assert Kernels().sum_squares([grad]).item() == pytest.approx(expected, rel=1e-12)


def test_sums_of_squares(device):
    tensors = [grad for dtype in DTYPES.values() for _, grad in awkward(dtype, device)]
    tensors += [spread(n, -20, 38).to(device) for n in (33_001, 8208)]
    tensors += [torch.randn(5, dtype=torch.float64, device=device)]
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors])
    found = Kernels().sum_squares(tensors)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)


def test_autograd_notices_an_update(device):
    slot = slot_for(RULES["adamw"], "compact", *torch.randn(2, 3, device=device).unbind())
    loss = (slot.weight * torch.ones(3, device=device, requires_grad=True)).sum()
    one = torch.ones((), device=device)
    Kernels().update(RULES["adamw"], [slot], one, one.bool())
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.fixture
def faulty_triton(monkeypatch):
    """Its update takes the gradients for a little larger than they are."""
    real = backends._triton().update
    monkeypatch.setattr(
        backends._triton(), "update", lambda r, s, factor, a: real(r, s, factor * 1.001, a)
    )
    for name in ("_triton_obstacle", "_default_for_cuda"):  # without their caches
        monkeypatch.setattr(backends, name, getattr(backends, name).__wrapped__)
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@needs_triton
def test_a_back_end_that_fails_its_trial_is_not_used(faulty_triton, monkeypatch):
    assert self_test.fault(reference, torch.device("cpu")) is None
    with pytest.warns(UserWarning, match="differs from the plain definition"):
        assert backends._default_for_cuda(faulty_triton) is reference
    monkeypatch.setenv("HALFSTEP_KERNELS", "triton")
    with pytest.raises(RuntimeError, match=r"differs from the plain definition.*'reference'"):
        Kernels().backend(faulty_triton)


@pytest.mark.parametrize("name", ["numba", "triton"])
def test_a_forced_back_end_that_cannot_run_lists_what_works(name, monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", name)
    with pytest.raises(RuntimeError, match="'numba' on the CPU, 'triton' on CUDA"):
        Kernels().backend(torch.device("meta"))


@needs_triton
def test_the_triton_kernels_compile_for_gpus_to_exact_arithmetic(tmp_path):
    script = Path(__file__).with_name("compile_for_gpus.py")
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    done = python(code, script, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    results = json.loads(done.stdout)
    assert {architecture for _, _, architecture, _ in results} == {80, 90}
    for kernel, constants, _, instructions in results:
        inexact = [i for i in instructions if {"approx", "full", "ftz", "fma"} & {*i.split(".")}]
        assert not inexact, (kernel, constants)
        if kernel in ("sum_chunks", "update") and constants[-1]:  # aligned
            assert "ld.global.v4.b32" in instructions, (kernel, constants)
