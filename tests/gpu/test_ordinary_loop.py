"""A loop that was written for `GradScaler` never waits for the device on `run.scaler`."""

from contextlib import nullcontext

import pytest
import simulated
import torch
from support import mlp, relative_error, tolerance
from torch import nn

import halfstep


def train(models, optimizers, scaler, batches, factors):
    """The second optimizer adds its gradients up over two updates."""
    for step, (x, factor) in enumerate(zip(batches, factors, strict=True)):
        for rows in x.chunk(1 + step % 2):
            first, second = (model(rows).square().mean() for model in models)
            (scaler.scale(first * factor + second) / 2).backward()
        if step % 3:
            scaler.unscale_(optimizers[0])
            nn.utils.clip_grad_norm_(models[0].parameters(), 0.1)
        for optimizer in optimizers[: 1 + step % 2]:
            scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=step % 4 < 2)
        scaler.update()


@pytest.mark.parametrize("precision", ["fp16", "fp16-mixed", "bf16"])
def test_no_call_waits_and_the_weights_are_those_of_the_cpu(precision):
    batches, factors = torch.randn(10, 12, 8), [1, 1, torch.inf, 1, 1, 1, 1, torch.nan, 1, 1]
    found = []
    for device in ("cpu", "cuda"):
        models = [mlp(seed).to(device) for seed in range(2)]
        optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in models]
        scaler = halfstep.LossScaler(None, 64.0, growth_interval=2, enabled="fp16" in precision)
        run = halfstep.prepare(models, optimizers, precision=precision, scaler=scaler)
        start, inputs = run.export(), batches.to(device)
        with simulated.never_waiting() if device == "cuda" else nullcontext():
            train(models, optimizers, scaler, inputs, factors)
        pairs = zip(run.export(), start, strict=True)
        moved = [now[name] - old[name] for now, old in pairs for name in old]
        found.append((moved, scaler.get_scale(), run.report().skipped_steps))
    assert relative_error(found[1][0], found[0][0]) < tolerance(precision)
    assert found[1][1:] == found[0][1:] == (256 if "fp16" in precision else 1, 2)
