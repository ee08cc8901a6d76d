"""The same promises on a GPU."""

import pytest
import simulated
import torch
from support import (
    Calls,
    assert_learns_like_fp32,
    assert_same,
    gradients,
    loss_of,
    mlp,
    prepare,
    probe,
    train,
)
from torch import nn

import halfstep


def start(precision, **options):
    model = mlp(**options).cuda()
    return prepare(model, torch.optim.AdamW(model.parameters()), precision, clip_norm=1), model


def test_gradients_follow_fp32(narrow):
    x = torch.randn(5, 3, 8, device="cuda")
    assert_learns_like_fp32(mlp(norm=True).cuda(), loss_of, narrow)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu").cuda()
    assert_learns_like_fp32(layer, lambda m: probe(m(x)), narrow)


def test_a_skipped_step_changes_no_weight_or_statistic(precision):
    run, model = start(precision, norm=True)
    train(run, model, [0])
    before = run.export()
    run.backward(loss_of(model) * torch.nan)
    assert not run.step().applied
    assert_same(run.export(), before)


def test_a_fused_step_does_not_wait_for_the_device(precision):
    run, model = start(precision)
    train(run, model, range(2))
    run.backward(loss_of(model))
    with simulated.never_waiting():
        step = run.step()
    assert step.applied


def test_a_resumed_run_is_bit_identical(precision, tmp_path):
    run, model = start(precision, dropout=0.1)
    train(run, model, range(2))
    run.save(tmp_path / "run.pt")
    train(run, model, [2])
    resumed, twin = start(precision, dropout=0.1, seed=1)
    resumed.load(tmp_path / "run.pt")
    train(resumed, twin, [2])
    assert_same(resumed.export(), run.export())


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
def test_a_replay_draws_the_same_numbers_from_any_generator(device):
    def trained(wrap):
        def noisy(model, x):
            hidden = model.inner(x)
            return (hidden * torch.empty_like(hidden).bernoulli_(generator=own)).sin()

        own = torch.Generator(device).manual_seed(3)
        model = wrap(Calls(noisy, inner=mlp(dropout=0.5)).to(device))
        for seed in range(3):
            loss_of(model, seed).backward()
        return gradients(model), own.get_state(), torch.cuda.get_rng_state(device)

    assert_same(trained(halfstep.recompute), trained(lambda model: model))
