"""A step does not make the host wait, and what is read late has the same effect as on a CPU."""

import copy
import itertools
import math
import pickle
import random
from contextlib import nullcontext

import pytest
import simulated
import torch
from support import Calls, assert_same, dot, loss_of, mlp, prepare
from torch.optim import lr_scheduler as schedules

import halfstep
from halfstep.integrations.driver import Driver
from halfstep.scaling import history
from halfstep.stepping import Options, outsiders

SKIPS = (False, True, False, False, True, True, False, True, False, False)


def counting_calls():
    calls = itertools.count()
    return lambda _: 1 / (1 + next(calls))


def through_a_helper():
    count = counting_calls()
    return lambda step: count(step)


def drawing():
    draw = random.Random(0).random
    return lambda _: draw()


class Counts(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.rate = torch.ones(())
        super().__init__(optimizer)

    def get_lr(self):
        return [self.halved() for _ in self.base_lrs]

    def halved(self):
        return self.rate.mul_(0.5).item()


class Cosine(schedules.LRScheduler):
    def get_lr(self):
        return [rate * self.factor() for rate in self.base_lrs]

    def factor(self):
        return math.cos(min(self.last_epoch / 8, 1))


SCHEDULES = {
    "helper": lambda o: schedules.LambdaLR(o, through_a_helper()),
    "random": lambda o: schedules.LambdaLR(o, drawing()),
    "method": Counts,
    "subclass": Cosine,
    "chained": lambda o: schedules.CosineAnnealingLR(o, 8),
    "ends": lambda o: schedules.OneCycleLR(o, 0.5, total_steps=SKIPS.count(False)),
    "nested": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=2), schedules.ExponentialLR(o, 0.5)], [3]
    ),
    "formula": lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    "stateful": lambda o: schedules.LambdaLR(o, counting_calls()),
}


def scheduled(make):
    model = dot().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5, dampening=0.5)
    scheduler = make(optimizer)
    return model, optimizer, scheduler


def feed(model, skip):
    return model(torch.full((1,), torch.nan if skip else 1.0, device="cuda"))


def stock(make, between=lambda index, optimizer: None):
    model, optimizer, scheduler = scheduled(make)
    for index, skip in enumerate(SKIPS):
        if not skip:
            feed(model, skip).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        between(index, optimizer)
    return model.w.item(), optimizer.param_groups[0]["lr"], scheduler.last_epoch


def ours(make, between=lambda index, optimizer: None):
    model, optimizer, scheduler = scheduled(make)
    run = prepare(model, optimizer, "fp32", scheduler=scheduler)
    with simulated.lagging():
        for index, skip in enumerate(SKIPS):
            run.backward(feed(model, skip))
            run.step()
            between(index, optimizer)
    return model.w.item(), optimizer.param_groups[0]["lr"], scheduler.last_epoch


@pytest.mark.parametrize(("precision", "first_scale"), [("fp16", 2.0**24), ("bf16", None)])
def test_no_step_waits(precision, first_scale, monkeypatch):
    monkeypatch.setattr(outsiders, "_SCANS", (16,))
    monkeypatch.setattr(history, "_PENDING", 8)
    model, x = mlp(norm=True).cuda(), torch.randn(12, 8).cuda()
    model[0].weight.register_hook(lambda grad: 2 * grad)
    model[4].bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = schedules.ExponentialLR(optimizer, 0.9)
    scaler = first_scale and halfstep.LossScaler(init_scale=first_scale, max_skips=20)
    run = prepare(model, optimizer, precision, scheduler=scheduler, scaler=scaler, clip_norm=1)
    steps = []
    with simulated.never_waiting():
        for index in range(33):
            for _ in range(1 + index % 2):
                run.backward(model(x).square().mean())
            if index == 5:
                run.unscale()
            steps.append(run.step())
    applied = [step.applied for step in steps]
    assert applied[-1] and applied[0] == (first_scale is None)
    assert scheduler.last_epoch == sum(applied) == optimizer.state[model[0].weight]["step"]


@pytest.mark.parametrize("name", SCHEDULES)
def test_updates_use_the_rates_of_a_loop_that_leaves_out_the_skipped_steps(name):
    assert ours(SCHEDULES[name]) == pytest.approx(stock(SCHEDULES[name]), rel=1e-6)


@pytest.mark.parametrize("name", ["formula", "subclass"])
def test_a_formula_without_state_does_not_wait(name):
    model, optimizer, scheduler = scheduled(SCHEDULES[name])
    run = prepare(model, optimizer, "fp32", scheduler=scheduler)
    with simulated.never_waiting():
        for skip in SKIPS:
            run.backward(feed(model, skip))
            run.step()


def test_so_they_do_beside_another_scheduler_or_a_loop_that_sets_the_rate():
    def halve(index, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.5

    others = {}

    def with_another(optimizer):
        others[optimizer] = schedules.ExponentialLR(optimizer, 0.5)
        return schedules.ExponentialLR(optimizer, 0.9)

    def step_the_other(index, optimizer):
        if index == 4:
            others[optimizer].step()

    for case in ((SCHEDULES["chained"], halve), (with_another, step_the_other)):
        assert ours(*case) == pytest.approx(stock(*case), rel=1e-6)


def test_a_first_edit_right_after_a_skipped_step_is_kept_with_a_warning():
    def assign(index, optimizer):
        if index == 4:
            optimizer.param_groups[0]["lr"] = 0.125

    with pytest.warns(UserWarning, match="lr.* was set after a skipped step"):
        found = ours(SCHEDULES["chained"], assign)
    assert found == pytest.approx(stock(SCHEDULES["chained"], assign), rel=1e-6)


class SavesItself(schedules.StepLR):
    def state_dict(self):
        return {"last_epoch": self.last_epoch}


@pytest.mark.parametrize("make", [SCHEDULES["nested"], lambda o: SavesItself(o, 2)])
@pytest.mark.parametrize(
    "duplicate", [None, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_scheduler_that_is_saved_first_has_not_moved_with_a_skipped_step(make, duplicate):
    model, optimizer, scheduler = scheduled(make)
    run = prepare(model, optimizer, "fp32", scheduler=scheduler)
    with simulated.lagging():
        run.backward(feed(model, skip=False))
        assert run.step().applied
        before = copy.deepcopy(scheduler.state_dict())
        run.backward(feed(model, skip=True))
        run.step()
        assert_same((duplicate(scheduler) if duplicate else scheduler).state_dict(), before)


LOOKS = {
    "applied": lambda run, step, model, optimizer: step.applied,
    "run": lambda run, step, model, optimizer: run.state_dict(),
    "model": lambda run, step, model, optimizer: model.state_dict(),
    "optimizer": lambda run, step, model, optimizer: optimizer.state_dict(),
    "detach": lambda run, step, model, optimizer: run.detach(),
}


@pytest.mark.parametrize("look", LOOKS)
def test_whoever_looks_finds_nothing_left_of_a_skipped_first_step(look):
    model, optimizer, scheduler = scheduled(SCHEDULES["nested"])
    before = scheduler.state_dict(), optimizer.param_groups[0]["lr"]
    run = prepare(model, optimizer, "fp32", scheduler=scheduler)
    with simulated.lagging():
        run.backward(feed(model, skip=True))
        step = run.step()
        assert not pickle.loads(pickle.dumps(step)).applied
        LOOKS[look](run, step, model, optimizer)
    assert_same((scheduler.state_dict(), optimizer.param_groups[0]["lr"]), before)
    assert not optimizer.state


@pytest.mark.parametrize("then", ["step", "save", "load"])
def test_ruined_weights_are_found_late_but_never_saved(then):
    model = dot().cuda()
    run = prepare(model, torch.optim.Adam(model.parameters(), eps=0), "fp32")
    start, zero = run.state_dict(), torch.zeros(1).cuda()
    with simulated.lagging():
        run.backward(model(zero))
        with simulated.never_waiting():
            run.step()
        run.backward(model(zero))
        with nullcontext() if then == "load" else pytest.raises(FloatingPointError, match="'w'"):
            {"step": run.step, "save": run.state_dict, "load": lambda: run.load_state_dict(start)}[
                then
            ]()
    if then != "load":
        with pytest.raises(RuntimeError, match="neither go on nor be saved"):
            run.state_dict()
        run.load_state_dict(start)
    assert run.export()["w"] == 1


@pytest.mark.simulated
def test_checks_that_are_read_late_still_warn():
    model = Calls(lambda m, x: (m.w * x).sum(), w=torch.randn(64)).cuda()
    model.w.register_hook(lambda grad: grad.clamp(-1, 1))
    run = prepare(model, torch.optim.SGD(model.parameters(), 1e-3), "fp16")
    average, x = model.w.detach().clone(), torch.ones(64).cuda()
    with pytest.warns(UserWarning) as said, simulated.never_waiting():
        for _ in range(52):
            run.backward(model(x))
            run.step()
            average.lerp_(model.w.detach(), 1e-3)
    assert [str(each.message)[:10] for each in said] == ["A hook on ", "A 16-bit c"]


def test_a_skipped_step_restores_buffers_of_every_kind():
    model = mlp(norm=True).cuda()
    model.register_buffer("total", torch.zeros(3, 2).cuda().t())
    model.register_forward_hook(lambda m, *_: setattr(m, "total", m.total + 1))
    run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16")
    for factor in (1, torch.nan):
        before = run.export()
        run.backward(loss_of(model) * factor)
        run.step()
    assert_same(run.export(), before)
    assert before["1.num_batches_tracked"] == 1 and before["total"].eq(1).all()


def test_a_trainers_scheduler_moves_only_with_applied_steps_and_does_not_wait():
    model, optimizer, scheduler = scheduled(SCHEDULES["chained"])
    driver = Driver(Options("fp32", "exact", None, None, None))
    driver.attach(model, [optimizer])
    for index, skip in enumerate(SKIPS):
        with simulated.never_waiting() if index else nullcontext():
            driver.backward(feed(model, skip))
            driver.step(optimizer)
            driver.unless_skipped(scheduler, scheduler.step)
    found = model.w.item(), optimizer.param_groups[0]["lr"], scheduler.last_epoch
    assert found == pytest.approx(stock(SCHEDULES["chained"]), rel=1e-6)


@pytest.mark.simulated
def test_rounding_is_sampled_without_waiting():
    model = Calls(lambda m, x: m.layer(x).sin(), layer=torch.nn.Linear(4, 4)).cuda()
    prepare(model)
    x = torch.full((8, 4), 1e4).cuda()
    with pytest.warns(UserWarning, match="angles so large"), simulated.never_waiting():
        for _ in range(3):
            model(x)
