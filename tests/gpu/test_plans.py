"""A plan for a GPU, and the report, against the device's own count."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfstep
from halfstep.cli.language_model import ByteTransformer, next_byte_loss

pytestmark = pytest.mark.simulated  # a real GPU's libraries take workspaces


def transformer():
    model, windows = ByteTransformer(64, 2, 64).cuda(), torch.randint(256, (8, 65)).cuda()
    return model, lambda: next_byte_loss(model, windows)


def convolutions():
    layers = [each for _ in range(4) for each in (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())]
    model, images = nn.Sequential(*layers).cuda(), torch.ones(8, 8, 32, 32).cuda()
    return model, lambda: model(images).float().mean()


def large_head():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 16384, bias=False)).cuda()
    tokens = torch.randint(8, (2048,)).cuda()
    return model, lambda: F.cross_entropy(model(tokens).float(), tokens)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("build", "micro_batches", "options"),
    [
        (transformer, 1, {"precision": "fp32"}),
        (transformer, 2, {"precision": "bf16-mixed"}),
        (transformer, 1, {"precision": "bf16", "state": "compact", "memory": "min"}),
        (convolutions, 1, {"precision": "fp32"}),
        pytest.param(large_head, 1, {"precision": "bf16"}, marks=pytest.mark.long),
    ],
)
def test_the_peak_is_the_devices(build, micro_batches, options):
    before = torch.cuda.memory_allocated()
    model, closure = build()
    optimizer = torch.optim.AdamW(model.parameters())
    plan = halfstep.plan(model, closure, optimizer, micro_batches=micro_batches, **options)
    run = halfstep.prepare(model, optimizer, **options)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(micro_batches):
            run.backward(closure())
        run.step()
    peak = torch.cuda.max_memory_allocated() - before
    checksums = 200_000 * ("memory" in options)  # of replays; a plan has no values to sum
    assert plan.device == "cuda:0" and plan.peak == pytest.approx(peak, rel=0.03, abs=checksums)
    assert run.report().measured_peak == pytest.approx(peak, rel=0.08)
