"""`halfstep.optim` without `prepare`."""

import copy
import functools
import pickle

import pytest
import torch
from support import DTYPES, assert_same, dot, prepare
from torch import nn

import halfstep

KINDS = {"AdamW": {"weight_decay": 0.1}, "SGD": {"momentum": 0.9}}


@pytest.fixture(params=KINDS)
def kinds(request):
    return [
        functools.partial(getattr(home, request.param), lr=1e-3, **KINDS[request.param])
        for home in (halfstep.optim, torch.optim)
    ]


def descend(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        weight.grad = torch.ones_like(weight) / 4
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("dtype", [*DTYPES.values(), torch.float64, torch.complex64])
@pytest.mark.sampled
def test_they_follow_torchs_on_wide_weights(dtype, kinds, kernels):
    wide = torch.promote_types(dtype, torch.float32)
    ours = kinds[0]([nn.Parameter(torch.ones(3, dtype=dtype))])
    theirs = kinds[1]([nn.Parameter(torch.ones(3, dtype=wide))])
    torch.testing.assert_close(descend(ours, 50), descend(theirs, 50).to(dtype))


def reloaded(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    fresh = type(optimizer)([copy.deepcopy(weight)])
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize(
    "duplicate", [reloaded, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
@pytest.mark.sampled
def test_a_copy_goes_on_bit_for_bit(duplicate, kinds, stored):
    optimizer = kinds[0]([nn.Parameter(torch.randn(9).to(DTYPES[stored]))])
    descend(optimizer, 3)
    twin = duplicate(optimizer)
    assert_same(descend(twin, 3), descend(optimizer, 3))
    assert_same(twin.state_dict(), optimizer.state_dict())


def test_prepare_keeps_their_masters_and_detach_gives_them_back(stored):
    model = dot().to(DTYPES[stored])
    optimizer = halfstep.optim.SGD(model.parameters(), lr=2**-14)
    descend(optimizer, 1)
    optimizer.zero_grad()
    run = prepare(model, optimizer, stored)
    run.backward(model(torch.ones(1) / 4))
    run.step()
    run.detach()
    assert descend(optimizer, 1) == 1 - 3 * 2**-16


def test_a_closure_and_hooks_run_once(kinds):
    calls = []
    optimizer = kinds[0]([weight := nn.Parameter(torch.ones(1, dtype=torch.float64))])
    kinds[1]([weight])  # the first of its kind has torch wrap the parent's `step` as well
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        weight.sum().backward()
        return 7

    assert (optimizer.step(closure), calls) == (7, ["closure", "hook"])


def test_an_unknown_state_is_refused(kinds):
    with pytest.raises(ValueError, match="Unknown state"):
        kinds[0](dot().parameters(), state="small")
