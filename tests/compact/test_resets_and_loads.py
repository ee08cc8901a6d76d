"""State that a user resets or loads in an unusual way."""

import copy

import pytest
import torch
from support import DTYPES, assert_same, prepare, relative_error
from torch import nn

import halfstep


def layer(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(70, 70, bias=False)


def step(model, optimizer, seeds):
    for seed in seeds:
        grad = 1 + torch.randn(70, 70, generator=torch.Generator().manual_seed(seed))
        model.weight.grad = grad.to(model.weight.dtype)
        optimizer.step()


@pytest.mark.parametrize("reloaded", [False, True])
def test_none_resets_momentum_as_in_torch(reloaded, kernels):
    def moved(kind, **options):
        model = layer()
        optimizer = kind(model.parameters(), lr=0.01, momentum=0.9, dampening=0.5, **options)
        step(model, optimizer, range(5))
        before = model.weight.detach().clone()
        optimizer.state[model.weight]["momentum_buffer"] = None
        if reloaded:
            optimizer.load_state_dict(optimizer.state_dict())
        step(model, optimizer, range(5, 8))
        return model.weight.detach() - before

    assert relative_error(moved(halfstep.optim.SGD, state="compact"), moved(torch.optim.SGD)) < 0.02


@pytest.mark.parametrize("state", ["compact", "exact"])
@pytest.mark.parametrize("then", ["step", "save", "copy", "prepare"])
def test_an_optimizer_alone_may_be_loaded_before_its_model(stored, state, then):
    def start(seed):
        model = layer(seed).to(DTYPES[stored])
        return model, halfstep.optim.AdamW(model.parameters(), lr=1e-4, state=state)

    def outcome(model, optimizer):
        if then == "prepare":
            return prepare(model, optimizer, stored).export()
        if then == "copy":
            model, optimizer = copy.deepcopy((model, optimizer))
        if then == "step":
            step(model, optimizer, [3, 4])
        return model.state_dict(), optimizer.state_dict()

    (model, optimizer), (twin, other) = start(0), start(1)
    step(model, optimizer, range(3))
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    twin.load_state_dict(model.state_dict())
    assert_same(outcome(twin, other), outcome(model, optimizer))


@pytest.mark.parametrize("state", ["compact", "exact"])
def test_the_hint_for_the_weights_alone_never_leads_to_rounded_ones(state):
    model = layer()
    run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16", state=state)
    saved = run.state_dict()
    with pytest.raises(ValueError, match="For the weights alone") as refusal:
        halfstep.prepare(layer(), precision="bf16").load_state_dict(saved)
    whole = torch.equal(saved["models"][0]["weight"].float().cpu(), run.export()["weight"].cpu())
    assert ("['models'][0]" in str(refusal.value)) == whole
    assert ("run.export()" in str(refusal.value)) != whole
