"""`LossScaler` used alone."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import assert_same, with_sgd
from torch import nn

from halfstep import LossScaler


def scalar(value=0.0, dtype=torch.float32, kind=torch.optim.SGD, lr=0.5):
    weight = nn.Parameter(torch.tensor([value], dtype=dtype))
    return weight, kind([weight], lr=lr)


def step(scaler, weight, optimizer, gradient):
    optimizer.zero_grad()
    scaler.scale((weight * gradient).real.sum()).backward()
    scaler.step(optimizer)
    scaler.update()


@given(
    gradients=st.lists(st.sampled_from([0.3, -2.0, 1e36, torch.inf, torch.nan]), max_size=20),
    growth=st.sampled_from([1.5, 2.0, 1e10]),
    backoff=st.sampled_from([0.5, 0.7]),
    interval=st.integers(1, 3),
)
def test_it_follows_grad_scaler_above_the_floor(gradients, growth, backoff, interval):
    options = ("cpu", 2.0**30, growth, backoff, interval)
    ours, theirs = (LossScaler(*options), *scalar()), (torch.amp.GradScaler(*options), *scalar())
    for gradient in gradients:
        step(*ours, gradient)
        step(*theirs, gradient)
        assert ours[0].get_scale() == pytest.approx(theirs[0].get_scale(), rel=1e-6)
        assert ours[1].item() == pytest.approx(theirs[1].item(), abs=1e-5)


class Schedule(RuleBasedStateMachine):
    """The scaler beside the same rules in plain Python."""

    @initialize(growth=st.integers(1, 3), backoff=st.integers(1, 3), patience=st.integers(2, 6))
    def start(self, growth, backoff, patience):
        self.growth, self.backoff, self.patience = growth, backoff, patience
        bounds = {"min_scale": 2, "max_scale": 100, "max_skips": patience}
        self.scaler = LossScaler("cpu", 16, 4, 0.5, growth, backoff_interval=backoff, **bounds)
        self.weight, self.optimizer = scalar()
        self.scale, self.good, self.bad, self.applied = 16, 0, 0, 0

    @rule()
    def finite_step(self):
        step(self.scaler, self.weight, self.optimizer, 1.0)
        self.good, self.bad, self.applied = self.good + 1, 0, self.applied + 1
        if self.good % self.growth == 0:
            self.scale = min(self.scale * 4, 100)

    @rule(gradient=st.sampled_from([torch.inf, torch.nan]))
    def overflow(self, gradient):
        self.good, self.bad = 0, self.bad + 1
        if self.bad % self.backoff == 0:
            self.scale = max(self.scale / 2, 2)
        if self.bad < self.patience:
            step(self.scaler, self.weight, self.optimizer, gradient)
        else:
            with pytest.raises(FloatingPointError, match=f"{self.bad} steps in a row"):
                step(self.scaler, self.weight, self.optimizer, gradient)

    @rule()
    def resume(self):
        state, self.scaler = self.scaler.state_dict(), LossScaler()
        self.scaler.load_state_dict(state)

    @rule()
    def duplicate(self):
        self.scaler = copy.deepcopy(self.scaler)

    @invariant()
    def agrees(self):
        assert self.scaler.get_scale() == self.scale
        assert self.weight.item() == pytest.approx(-0.5 * self.applied)


TestSchedule = Schedule.TestCase
TestSchedule.settings = settings(stateful_step_count=30)


def test_state_moves_to_and_from_grad_scaler():
    ours, theirs = LossScaler(init_scale=8, growth_interval=7), torch.amp.GradScaler("cpu")
    step(ours, *scalar(), 1.0)
    theirs.load_state_dict(ours.state_dict())
    again = LossScaler()
    again.load_state_dict(theirs.state_dict())
    assert again.state_dict() == ours.state_dict()
    again.load_state_dict({**theirs.state_dict(), "scale": 0.0})
    assert again.get_scale() == 1


def test_it_has_every_method_of_grad_scaler():
    assert {name for name in dir(torch.amp.GradScaler) if name[0] != "_"} <= set(dir(LossScaler))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_parameters_of_any_dtype(dtype, kernels):
    scaler, (weight, optimizer) = LossScaler(init_scale=1024), scalar(1.0, dtype)
    step(scaler, weight, optimizer, 1.0)
    step(scaler, weight, optimizer, torch.inf)
    assert (weight.item(), scaler.get_scale()) == (0.5, 512)


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize(
    ("kind", "lr", "expected"), [(torch.optim.LBFGS, 1, 3), (torch.optim.SGD, 0.1, 0.6)]
)
def test_closures(kind, lr, expected, by_keyword):
    scaler, (weight, optimizer) = LossScaler(), scalar(kind=kind, lr=lr)

    def closure():
        optimizer.zero_grad()
        loss = (weight - 3).square().sum()
        scaler.scale(loss).backward()
        return loss

    loss = (
        scaler.step(optimizer, closure=closure) if by_keyword else scaler.step(optimizer, closure)
    )
    assert (loss.item(), weight.item()) == pytest.approx((9, expected))


def test_a_disabled_scaler_does_nothing():
    scaler, (weight, optimizer) = LossScaler(enabled=False), scalar()
    assert scaler.scale(weight) is weight
    step(scaler, weight, optimizer, 1.0)
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (-0.5, 1, {})


def test_collections_are_scaled_in_fp32():
    one = torch.ones(()).half()
    assert_same(LossScaler().scale([one, (one,)]), [one.float() * 65536, (one.float() * 65536,)])


@pytest.mark.parametrize(
    "options",
    [
        {"device": 1024.0},
        {"init_scale": 0},
        {"init_scale": torch.nan},
        {"growth_factor": 0.5},
        {"backoff_factor": 2},
        {"growth_interval": 0},
        {"backoff_interval": 1.5},
        {"min_scale": 0},
        {"max_scale": 16},
        {"max_skips": "3"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}|The scale"):
        LossScaler(**options)


def test_calls_out_of_order_are_refused():
    scaler, (weight, optimizer) = LossScaler(), scalar()
    with pytest.raises(RuntimeError, match="no step"):
        scaler.update()
    with pytest.raises(RuntimeError, match="no gradients"):
        scaler.step(optimizer)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already unscaled"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already stepped"):
        scaler.step(optimizer)
    assert weight == -0.5


def test_the_optimizer_of_a_run_is_refused():
    model = nn.Linear(1, 1)
    run = with_sgd(model, "fp16")
    run.backward(model(torch.zeros(1)).sum())
    with pytest.raises(RuntimeError, match=r"run\.unscale"):
        run.scaler.unscale_(torch.optim.SGD(model.parameters()))
    with pytest.raises(RuntimeError, match=r"scaler = run\.scaler"):
        LossScaler().step(run._given[1])
    assert run.step().grad_norm == 1
