"""apex's optimizers take a scaler's verdict on the device, and `--memory` holds a budget there."""

import pytest
import simulated
import torch
from support import assert_same
from torch import nn

from halfstep.compat._memory_flag import SETTING
from halfstep.compat.apex import amp, optimizers

OPTIONS = {
    "FusedAdagrad": {},
    "FusedNovoGrad": {},
    "FusedAdam": {"capturable": True, "master_weights": True},
    "FusedMixedPrecisionLamb": {"reduced_precision_dtype": torch.float16},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_does_not_wait(name):
    weight = nn.Parameter(torch.ones(5, dtype=torch.float16, device="cuda"))
    optimizer = getattr(optimizers, name)([weight], lr=0.1, **OPTIONS[name])
    weight.grad = torch.ones_like(weight)
    optimizer.step()  # the back end's trial run may wait
    before = weight.detach().clone()
    with simulated.never_waiting():
        if OPTIONS[name]:  # as a GradScaler does
            optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device="cuda")
            optimizer.step()
            skipped, optimizer.found_inf = weight.detach().clone(), torch.zeros((), device="cuda")
        optimizer.step()
    assert (weight < before).all()
    if OPTIONS[name]:
        assert_same(skipped, before)


@pytest.mark.filterwarnings("ignore:apex.amp is deprecated")
def test_a_budget_holds_and_changes_no_bit(monkeypatch):
    def train(memory):
        monkeypatch.setenv(SETTING, str(memory))
        torch.manual_seed(0)
        start = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        blocks = [(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(8)]
        model = nn.Sequential(*(nn.Sequential(*block) for block in blocks)).cuda()
        optimizer, x = optimizers.FusedAdam(model.parameters()), torch.randn(4096, 32).cuda()
        try:
            amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=64, verbosity=0)
            for _ in range(4):
                with amp.scale_loss(model(x).square().mean(), optimizer) as scaled:
                    scaled.backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            vars(amp._amp_state).clear()
            amp._amp_state.__init__()
        weights = [master.detach().cpu() for master in amp.master_params(optimizer)]
        return torch.cuda.max_memory_allocated() - start, weights

    plain, expected = train("")
    peak, found = train(budget := int(0.75 * plain))
    assert peak <= budget
    assert_same(found, expected)
