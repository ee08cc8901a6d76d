"""A budget and the report count a graph that outlives a backward pass."""

import gc
import weakref
from itertools import pairwise

import pytest
import torch
from memory.test_budget import MIB, Block
from memory.watching import Alive, allocated, allocator_peak, asked_for, assert_same
from torch import nn

import halfstep


def stack(width=32):
    return nn.Sequential(
        nn.Linear(8, width), *(Block(width) for _ in range(5)), nn.Linear(width, 8)
    )


def start(memory, width=32, device="cpu"):
    torch.manual_seed(0)
    models = [stack(width).to(device), stack().to(device)]
    for model in models:
        model.optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizers = [model.optimizer for model in models]
    return halfstep.prepare(models, optimizers, precision="fp32", memory=memory), *models


def noise(model, rows=1024):
    return torch.randn(rows, 8, device=model[0].weight.device)


def score(values):
    return values.square().mean()


def gan(run, maker, critic):
    fake = maker(noise(maker).view(4, -1, 8)).flatten(0, 1)
    run.backward(score(critic(fake.detach()[:128])))
    run.step(optimizer=critic.optimizer)
    run.backward(score(critic(fake)))


def gan_in_three_passes(run, maker, critic):
    fake = maker(noise(maker).view(4, -1, 8)).flatten(0, 1)
    run.backward(score(critic(noise(critic))))
    run.backward(score(critic(fake.detach())))
    run.backward(score(critic(fake)))


def gan_that_generates_twice(run, maker, critic):
    fake = maker(noise(maker))
    run.backward(score(critic(noise(critic))) + score(critic(fake.detach())))
    del fake
    run.backward(score(critic(maker(noise(maker)))))


def retained_trunk(run, maker, critic):
    features = maker(noise(maker).view(4, -1, 8)).flatten(0, 1)
    run.backward(score(features), retain_graph=True)
    run.backward(score(critic(features)))


def forward_ahead(run, maker, critic):
    loss = score(critic(noise(critic)))
    for _ in range(2):
        following = score(critic(noise(critic)))
        run.backward(loss)
        loss = following
    run.backward(loss)


def forwards_first(run, maker, critic):
    for loss in [score(model(noise(model))) for model in (critic, maker, critic, critic)]:
        run.backward(loss)


def wide_loss(values):
    return values.repeat(1, 24).log_softmax(-1).mean()


def waiting_losses(run, maker, critic):
    for loss in [wide_loss(critic(noise(critic))) for _ in range(4)]:
        run.backward(loss)


def losses_on_one_trunk(run, maker, critic):
    features = critic(maker(noise(maker)))
    for loss in [wide_loss(features) for _ in range(4)]:
        run.backward(loss, retain_graph=True)


def retained_for_no_reason(run, maker, critic):
    run.backward(loss := wide_loss(critic(maker(noise(maker))).repeat(1, 2)), retain_graph=True)
    maker.last_loss = loss


def weighted_by_a_gradient(run, maker, critic):
    loss = score(critic(maker(noise(maker))))
    (slope,) = torch.autograd.grad(loss, maker[-1].weight, retain_graph=True)
    run.backward(loss / slope.norm())


def one_after_the_other(run, maker, critic):
    for model in (maker, critic):
        run.backward(score(model(noise(model))))


LOOPS = [
    *(gan, gan_in_three_passes, gan_that_generates_twice),
    *(retained_trunk, forward_ahead, forwards_first, waiting_losses, losses_on_one_trunk),
]


def train(loop, memory, rounds=5, **options):
    """The run, and the allocator's peak."""
    runs = []

    def work():
        run, *models = start(memory, **options)
        for _ in range(rounds):
            loop(run, *models)
            run.step()
        runs.append(run)

    peak = allocator_peak(work)
    return runs[0], peak


@pytest.mark.parametrize("loop", LOOPS)
def test_the_budget_holds_and_is_used(loop):
    limit = 9 * MIB
    (plain, unbounded), (run, peak) = train(loop, None), train(loop, limit)
    assert 0.8 * limit < peak <= limit < unbounded
    assert_same(run.export(), plain.export())
    assert run.report().measured_peak == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    ("loop", "limit"), [(retained_for_no_reason, 11 * MIB), (weighted_by_a_gradient, 6 * MIB)]
)
def test_the_budget_holds_between_forward_and_backward(loop, limit):
    (plain, unbounded), (run, peak) = train(loop, None), train(loop, limit)
    assert 0.7 * limit < peak <= limit < unbounded
    assert_same(run.export(), plain.export())


@pytest.mark.parametrize("loop", [each for each in LOOPS if each is not gan_that_generates_twice])
def test_without_a_budget_the_report_counts_a_graph_once_a_backward_reaches_it(loop):
    run, peak = train(loop, None, rounds=2)
    assert run.report().measured_peak == pytest.approx(peak, rel=0.07)


@pytest.mark.parametrize("loop", [*LOOPS, one_after_the_other])
def test_with_room_to_spare_the_loop_comes_to_recompute_nothing(loop):
    def tensors_made(memory):
        run, *models = start(memory)
        for _ in range(4):
            loop(run, *models)
            run.step()
        levels = allocated(lambda: loop(run, *models))
        return sum(after > before for before, after in pairwise(levels))

    assert tensors_made("1GiB") <= 1.02 * tensors_made(None) < tensors_made("min")


@pytest.mark.parametrize("loop", [gan, forwards_first, waiting_losses])
def test_a_refusal_knows_the_replay_of_an_earlier_pass(loop):
    limit = 6 * MIB
    for _ in range(6):  # each error knows one pass
        try:
            _, peak = train(loop, limit, width=96)
            break
        except torch.OutOfMemoryError as refusal:
            limit = asked_for(pytest.ExceptionInfo.from_exception(refusal))
    assert 6 * MIB < 0.8 * limit < peak <= limit


def test_a_critic_keeps_its_plan_for_the_backward_of_another_run():
    torch.manual_seed(0)
    maker, critic = stack(), stack()
    runs = [
        halfstep.prepare(each, torch.optim.SGD(each.parameters()), precision="fp32", memory="1GiB")
        for each in (maker, critic)
    ]
    held = []
    for _ in range(3):
        fake = maker(noise(maker))
        runs[1].backward(score(critic(fake.detach())))
        runs[1].step()
        with Alive() as alive:
            loss = score(critic(fake))
        held.append(alive.now())
        runs[0].backward(loss)
        del loss
        runs[0].step()
    assert min(held) > 5 * MIB


def test_an_edit_to_an_abandoned_graph_does_not_stop_the_next_pass():
    run, model, _ = start(9 * MIB)
    stashed = []
    model[5].down.register_forward_pre_hook(lambda module, args: stashed.append(args[0].detach()))
    for _ in range(3):
        stashed.clear()
        loss = score(model(noise(model)))
        run.backward(loss, retain_graph=True)
        stashed[0].zero_()
        assert run.step().applied
    with pytest.raises(RuntimeError, match="modified"):
        run.backward(loss)


def test_graphs_that_pile_up_are_counted_without_measuring_every_step():
    run, model, other = start(4 * MIB)
    budget, kept, measurements = run._engine.groups[0].memory.budget, [], []

    def leak():
        for _ in range(200):
            loss = score(model(noise(model, 64)))
            kept.append(score(other(noise(other, 64))))
            run.backward(loss)
            run.step()
            measurements.append(budget.measurements)

    def work():
        with pytest.raises(torch.OutOfMemoryError), pytest.warns(match="detach"):
            leak()

    assert 3.5 * MIB < allocator_peak(work) <= 4 * MIB
    assert len(measurements) > 50 and measurements[50] == 2


def test_no_graph_is_kept_alive():
    run, maker, critic = start(9 * MIB)
    gc.disable()
    try:
        fake = maker(given := noise(maker))
        run.backward(score(critic(fake.detach())))
        saved = weakref.ref(given.untyped_storage())
        del given
        assert saved() is not None
        del fake
        assert saved() is None
    finally:
        gc.enable()


def test_retained_losses_that_pile_up_are_counted_once_and_named():
    run, model, _ = start(12 * MIB)
    losses = []

    def leak():
        for _ in range(200):
            losses.append(model(noise(model, 16)).repeat(1, 512).tanh().mean())  # saves 256 KiB
            run.backward(losses[-1], retain_graph=True)
            run.step()

    def work():
        named = pytest.raises(torch.OutOfMemoryError, match="earlier passes whose autograd graphs")
        with named, pytest.warns(match="detach"):
            leak()

    assert 11 * MIB < allocator_peak(work) < 12.5 * MIB
