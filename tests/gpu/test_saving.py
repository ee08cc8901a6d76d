"""Saving takes no more of the device than a step, and keeps every generator."""

import pytest
import simulated
import torch
from support import assert_same, prepare
from torch import nn

from halfstep.devices import generators


def start(state="exact", kind=torch.optim.AdamW, precision="bf16", device="cuda:0", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Dropout(0.5)).to(device)
    run = prepare(model, kind(model.parameters()), precision, state=state)
    return run, model, torch.ones(1, 256, device=device)


def step(run, model, x):
    run.backward(model(x).square().mean())
    run.step()


@pytest.mark.parametrize(
    ("saved", "state", "kind", "precision"),
    [
        ("exact", "exact", torch.optim.AdamW, "bf16"),
        ("compact", "compact", torch.optim.AdamW, "fp16"),
        ("exact", "compact", torch.optim.AdamW, "fp32"),
        ("compact", "exact", torch.optim.AdamW, "bf16"),
        ("exact", "exact", torch.optim.RMSprop, "bf16"),
    ],
)
def test_no_call_needs_more_of_the_device_than_a_step(saved, state, kind, precision, tmp_path):
    other, *rest = start(saved, kind, precision)
    step(other, *rest)
    other.save(tmp_path / "other.pt")
    run, model, x = start(state, kind, precision)
    step(run, model, x)
    with simulated.counting() as counted:
        run.export()
        run.state_dict()
        run.save(tmp_path / "run.pt")
        run.load(tmp_path / "other.pt")
    assert counted.peak <= model[0].weight.nbytes  # a step holds at least a gradient
    exact = {} if saved != "exact" or state != "compact" else {"rtol": 1e-4, "atol": 0}
    torch.testing.assert_close(run.export(), other.export(), **exact)
    step(run, model, x)


def test_a_load_that_a_scheduler_refuses_leaves_the_state_on_the_device():
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = prepare(model, optimizer, scheduler=scheduler)
    broken = run.state_dict()
    broken["schedulers"][0]["state"] = 3
    step(run, model, torch.ones(4).cuda())
    before = run.state_dict()
    with pytest.raises(TypeError):
        run.load_state_dict(broken)
    assert_same(run.state_dict(), before)
    assert optimizer.state[model.weight]["exp_avg"].is_cuda


@pytest.mark.two_gpus
def test_a_process_on_another_device_goes_on_with_the_masks_or_with_its_own():
    def next_mask(seed, state=None):
        run, model, x = start(device="cuda:1", seed=seed)
        if state is not None:
            run.load_state_dict(state)
        return model(x).eq(0).tolist()

    run, model, x = start()
    step(run, model, x)
    state, following = run.state_dict(), model(x).eq(0).tolist()
    assert next_mask(0, state) == following
    masks = [following, *(next_mask(seed, s) for seed in (1, 2) for s in (None, state))]
    assert len({str(mask) for mask in [*masks, next_mask(0)]}) == 6
    assert next_mask(1, state) == masks[2]


@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_the_generators_of_other_kinds_of_device_are_saved(kind, monkeypatch):
    generator, module = torch.Generator(), getattr(torch, kind)
    functions = {
        **dict.fromkeys(("is_available", "is_initialized", "device_count"), lambda: 1),
        "get_rng_state": lambda index: generator.get_state(),
        "set_rng_state": lambda state, index: generator.set_state(state),
    }
    for name in functions.keys() & vars(module):
        monkeypatch.setattr(module, name, functions[name])
    state = generators.saved_state([], 0)
    expected = torch.rand(4, generator=generator)
    generators.load_state(state, [], 0)
    assert torch.equal(torch.rand(4, generator=generator), expected)
