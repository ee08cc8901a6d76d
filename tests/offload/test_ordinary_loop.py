"""A loop that was written for `GradScaler` gets offloading."""

import pytest
from offload.jobs import assert_like_resident, lies_in, loss_of
from torch import nn


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16-mixed"])
def test_it_has_the_bits_that_it_has_in_memory(folder, precision):
    def job(run, model):
        scaler, optimizer, norms = run.scaler, run._given[1], []
        for step in range(4):
            optimizer.zero_grad(set_to_none=step != 2)
            for batch in range(1 + step % 2):
                scaler.scale(loss_of(model, 10 * step + batch)).backward()
            if step < 3:
                scaler.unscale_(optimizer)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            scaler.step(optimizer)
            scaler.update()
        return norms, [weight.grad.clone() for weight in model.parameters()]

    _, model = assert_like_resident(folder, job, precision=precision, clip_norm=None)
    assert lies_in(folder, model.blocks[2].up.weight.grad)
