"""What `internals/scalers.py` assumes about `GradScaler`."""

import pytest
import torch

from halfstep.internals.scalers import idle_grad_scales


@pytest.mark.parametrize("gradient", [1.0, torch.inf])
def test_a_grad_scaler_is_idle_from_its_first_loss_until_it_unscales(gradient):
    weight = torch.ones((), requires_grad=True)
    scaler, optimizer = torch.amp.GradScaler("cpu", 24.0), torch.optim.SGD([weight])
    seen = [idle_grad_scales()]
    for call in (
        lambda: scaler.scale(weight * gradient).backward(),
        lambda: scaler.step(optimizer),
        scaler.update,
    ):
        call()
        seen.append(idle_grad_scales())
    assert seen == [[], [24], [], []]
