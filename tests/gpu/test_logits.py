"""Deferred logits and the chunked loss on a device."""

import pytest
import simulated
import torch
import torch.nn.functional as F
from logits.heads import (
    CLASSES,
    NEVER_WHOLE,
    Language,
    assert_as_exact_as_real_logits,
    shrink,
    tokens,
    verdict,
    with_and_without,
)
from support import prepare, relative_error, with_sgd

LOSSES = {
    "mean": lambda x, ids: F.cross_entropy(x.flatten(0, 1), ids.flatten()),
    "shifted": lambda x, ids: F.cross_entropy(x[:, :-1].tanh().mT, ids[:, 1:], label_smoothing=0.1),
    "chosen": lambda x, ids: x.log_softmax(-1).gather(-1, ids[..., None]).square().mean(),
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)


@pytest.mark.parametrize("precision", ["bf16", "fp16-mixed"])
@pytest.mark.parametrize("name", LOSSES)
def test_they_learn_the_same_and_never_wait(name, precision):
    model, ids = Language(tied=True, bias=True).cuda(), tokens().cuda()
    run = assert_as_exact_as_real_logits(model, lambda m: LOSSES[name](m(ids), ids), precision)
    assert verdict(run) == NEVER_WHOLE
    model, run = next(with_and_without(model))
    with simulated.never_waiting():
        logits = model(ids)
        LOSSES[name](logits, ids).backward()
        logits.argmax(-1)
    assert logits.cpu().is_cpu


def test_the_peak_is_far_below_that_of_real_logits():
    peaks, ids = [], tokens(0, (1, 400), 10 * CLASSES).cuda()
    for model, run in with_and_without(Language(classes=10 * CLASSES).cuda()):
        with simulated.counting() as counted:
            run.backward(LOSSES["mean"](model(ids), ids))
        peaks.append(counted.peak)
    assert peaks[0] < peaks[1] / 8


def test_real_logits_get_the_chunked_loss():
    logits, target = torch.randn(200, CLASSES).cuda().requires_grad_(), tokens(0, (200,)).cuda()
    run = prepare(torch.nn.Linear(1, 1).cuda())
    with simulated.never_waiting(), run.autocast():
        (found,) = torch.autograd.grad(F.cross_entropy(logits, target), logits)
    assert "cross_entropy: halfstep's" in run.report().operations
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, target), logits)
    assert relative_error(found, expected) < 1e-6


def test_a_write_that_the_host_cannot_see_gives_nan_and_then_an_error():
    model, ids = Language().cuda(), tokens().cuda()
    run = with_sgd(model, "bf16")
    logits = model(ids)
    model.head.weight.data.neg_()
    with simulated.never_waiting():
        loss = LOSSES["mean"](logits, ids)
    assert loss.isnan()
    with pytest.raises(RuntimeError, match="found out late"):
        model(ids)
    logits, expected = model(ids), model(ids).data
    run.backward(LOSSES["mean"](logits, ids))
    with simulated.never_waiting():
        run.step()
        after = logits.argmax(-1)
    assert torch.equal(after, expected.argmax(-1))
    logits = model(ids)
    torch.nn.init.zeros_(model.head.weight)
    with pytest.raises(RuntimeError, match="edited in place"):
        logits.argmax(-1)
