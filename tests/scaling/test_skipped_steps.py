"""A step whose gradients are not finite leaves no trace."""

import pytest
import torch
from support import Calls, assert_same, dot, loss_of, mlp, prepare, train, with_sgd
from torch import nn

import halfstep

ONE = torch.ones(1)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.sampled
def test_weights_state_schedule_and_statistics_stay(kind, steps_before, precision, kernels):
    model = mlp(norm=True)
    optimizer = kind(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = prepare(model, optimizer, precision, scheduler=scheduler, clip_norm=1)
    train(run, model, range(steps_before))
    before = run.state_dict()
    for poison in (torch.nan, torch.inf):
        run.backward(loss_of(model))
        run.backward(model(torch.full((2, 8), poison)).sum())
        assert not run.step().applied
    assert_same({**run.state_dict(), "scaler": None}, {**before, "scaler": None})
    assert train(run, model, [5])[0].applied
    assert scheduler.last_epoch == model[1].num_batches_tracked == steps_before + 1


def test_a_statistic_that_is_replaced_goes_back_too(precision):
    def forward(model, x):
        model.seen = model.seen + x
        return (model.w * x).sum()

    model = Calls(forward, w=torch.ones(1))
    model.register_buffer("seen", torch.zeros(1))
    run = with_sgd(model, precision)
    for x in (1, torch.nan, 2):
        run.backward(model(ONE * x))
        run.step()
    assert model.seen == 3


@pytest.mark.parametrize("first", [None, torch.zeros(0)])
@pytest.mark.parametrize("values", [(torch.nan, 1, 2), (1, torch.inf, 2), (-torch.inf, 1, 2)])
def test_a_buffer_that_grows_keeps_no_overflow(first, values):
    def forward(model, x):
        model.queue = x if model.queue is None else torch.cat([model.queue, x])
        return (model.w * model.queue).sum()

    model = Calls(forward, w=torch.ones(1))
    model.register_buffer("queue", first)
    run, applied = with_sgd(model, "bf16"), []
    for x in values:
        run.backward(model(ONE * x))
        applied.append(bool(run.step().applied))
    assert model.queue.tolist() == [1, 2] and applied == [x in (1, 2) for x in values]


def test_a_sum_that_was_none_goes_back_with_its_count():
    def forward(model, x):
        model.total = x if model.total is None else model.total + x
        model.count += 1
        return (model.w * x).sum()

    model = Calls(forward, w=torch.ones(1))
    model.register_buffer("total", None)
    model.register_buffer("count", torch.tensor(0))
    run = with_sgd(model, "bf16")
    for factor in (torch.nan, torch.nan, 1, 1):
        run.backward(model(ONE) * factor)
        run.step()
    assert model.total == model.count == 2


def test_a_skip_leaves_a_buffer_that_was_set_before_the_step():
    model = Calls(lambda m, x: (m.w * x + m.bias).logsumexp(0), w=torch.ones(1))
    model.register_buffer("bias", None)
    run = with_sgd(model, "bf16")
    model.bias = torch.tensor([0, -torch.inf])
    run.backward(model(ONE * torch.nan))
    assert not run.step().applied and model.bias.tolist() == [0, -torch.inf]


def test_a_skip_leaves_a_mask_that_was_made_in_it():
    def forward(model, x):
        if not model.size:
            model.size, model.mask = 2, torch.tensor([[0, -torch.inf]])
        return (model.w * x + model.mask).logsumexp((0, 1))

    model = Calls(forward, w=torch.ones(1))
    model.size = 0
    model.register_buffer("mask", None)
    run = with_sgd(model, "bf16")
    for x in (torch.nan, 1):
        run.backward(model(ONE * x))
        assert run.step().applied == (x == 1)


def test_a_skip_restores_an_expanded_buffer():
    model, row = mlp(norm=True), torch.arange(4.0)
    model.register_buffer("rows", row.expand(3, -1))
    run = with_sgd(model, "bf16")
    loss = loss_of(model)
    model.rows[0].add_(1)
    run.backward(loss * torch.nan)
    assert not run.step().applied
    assert_same(model.rows, torch.arange(4.0).expand(3, -1))


def test_a_skip_does_not_undo_a_load():
    model = mlp(norm=True)
    run = with_sgd(model, "bf16")
    loss_of(model)
    model.load_state_dict({"1.running_mean": torch.full((16,), 5.0)}, strict=False)
    run.backward(loss_of(model) * torch.nan)
    run.step()
    assert (model[1].running_mean == 5).all()


def test_a_hopeless_run_names_the_parameter_and_can_go_on(precision, kernels):
    model = Calls(lambda m, x: (m.sound + m.broken * x).sum(), sound=ONE * 1, broken=ONE * 1)
    run = with_sgd(model, precision, lr=0.5)
    for _ in range(49):
        run.backward(model(ONE * torch.nan))
        run.step()
    run.backward(model(ONE * torch.nan))
    with pytest.raises(FloatingPointError, match=r"50 steps.* of 'broken' are not finite"):
        run.step()
    assert run.scaler.get_scale() == 1
    run.backward(model(ONE))
    assert run.step().applied
    assert (model.sound, model.broken) == (0.5, 0.5)


def test_the_scale_backs_off_until_fp16_holds_the_gradient():
    model = dot()
    run = halfstep.prepare(model, torch.optim.SGD(model.parameters()), precision="fp16")
    steps = []
    for _ in range(4):
        run.backward(model(ONE * 3))
        steps.append(run.step())
    expected = [(False, 65536), (False, 32768), (True, 16384), (True, 16384)]
    assert [(step.applied, step.loss_scale) for step in steps] == expected


def test_an_edit_cannot_hide_an_overflow():
    model = dot()
    run = with_sgd(model, "fp16")
    run.backward(model(ONE * 1e4))
    run.unscale()
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    assert not run.step().applied
    assert run.scaler.get_scale() == 4


def test_runs_can_share_a_scaler():
    models, scaler = [dot(), dot()], halfstep.LossScaler(init_scale=4, growth_interval=1)
    runs = [with_sgd(model, "fp16", scaler=scaler) for model in models]
    for run, model in zip(runs, models, strict=True):
        run.backward(model(ONE))
    assert [run.step().grad_norm for run in runs] == [1, 1]


def test_huge_finite_gradients_are_clipped_and_not_skipped(kernels):
    model = dot(0.0, 4)
    run = with_sgd(model, "bf16", lr=1, clip_norm=1)
    run.backward(model(torch.full((4,), 2.0**100)))
    assert run.step().applied
    assert model.w.tolist() == [-0.5] * 4
