"""Every optimizer of torch steps the masters as it would step a plain fp32 model."""

import copy
import functools

import pytest
import torch
from support import Calls, assert_same, dot, prepare
from torch import optim

STOCK = {
    name: getattr(optim, name)
    for name in optim.__all__
    if isinstance(getattr(optim, name), type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
VARIANTS = {
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "fused": functools.partial(optim.AdamW, fused=True),
    "foreach": functools.partial(optim.RAdam, foreach=True),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": functools.partial(optim.SGD, momentum=0.9, dampening=0.5),
    "tensor lr": lambda weights, lr: optim.AdamW(weights, torch.tensor(lr)),
}


def pair():
    model = Calls(dot().function, w=torch.randn(4, 5))
    return model, copy.deepcopy(model)


def exact_gradients(count):
    """Values that every format holds."""
    return torch.randint(-8, 9, (count, 4, 5)) / 4


@pytest.mark.parametrize("name", [*STOCK, *VARIANTS])
@pytest.mark.parametrize("precision", ["fp16-mixed", "bf16", "fp16"])
@pytest.mark.sampled
def test_steps_equal_those_on_an_fp32_copy(name, precision):
    model, plain = pair()
    ours, theirs = ({**STOCK, **VARIANTS}[name](m.parameters(), lr=0.01) for m in (model, plain))
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (ours, theirs)]
    run = prepare(model, ours, precision, scheduler=schedulers[0])
    for gradient in exact_gradients(7):
        run.backward(model(gradient))
        run.step()
        plain.w.grad = gradient
        theirs.step()
        schedulers[1].step()
    torch.testing.assert_close(run.export(), plain.state_dict())
    torch.testing.assert_close(dict(ours.state[model.w]), dict(theirs.state[plain.w]))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_prepare_adopts_existing_state(kind, precision):
    model, plain = pair()
    ours, theirs = kind(model.parameters()), kind(plain.parameters())
    early, late = exact_gradients(2)
    for each, optimizer in ((model, ours), (plain, theirs)):
        each.w.grad = early
        optimizer.step()
        optimizer.zero_grad()
    run = prepare(model, ours, precision)
    run.backward(model(late))
    run.step()
    plain.w.grad = late
    theirs.step()
    torch.testing.assert_close(run.export(), plain.state_dict())


def minimising(run, model, poisoned=()):
    calls = []

    def closure():
        calls.append(None)
        loss = model() * (torch.nan if len(calls) in poisoned else 1)
        run.backward(loss)
        return loss

    return closure


def parabola():
    return Calls(lambda m: (m.w - 3).square().sum(), w=torch.zeros(1))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (optim.LBFGS, 3),
        (functools.partial(optim.LBFGS, line_search_fn="strong_wolfe"), 3),
        (functools.partial(optim.SGD, lr=0.1), 0.6),
        (functools.partial(optim.ASGD, lr=0.1), 0.6),
    ],
)
def test_closures(kind, expected, precision):
    model = parabola()
    run = prepare(model, kind(model.parameters()), precision)
    with torch.no_grad():
        step = run.step(minimising(run, model))
    assert (step.applied, step.grad_norm) == (True, 6)
    assert run.export()["w"].item() == pytest.approx(expected)


def test_lbfgs_takes_the_steps_of_the_plain_one():
    model = Calls(lambda m: (m.w.cumsum(0) - 1).pow(4).sum(), w=torch.randn(6))
    plain = copy.deepcopy(model)
    ours, theirs = (optim.LBFGS(m.parameters(), max_iter=4) for m in (model, plain))
    run = prepare(model, ours, "fp16-mixed")

    def closure():
        theirs.zero_grad()
        (loss := plain()).backward()
        return loss

    for _ in range(3):
        run.step(minimising(run, model))
        theirs.step(closure)
    assert_same(run.export(), plain.state_dict())


@pytest.mark.parametrize("evaluation", [1, 2])
def test_an_overflow_inside_lbfgs_takes_the_whole_step_back(evaluation, precision):
    model = parabola()
    optimizer = optim.LBFGS(model.parameters())
    run = prepare(model, optimizer, precision)
    assert not run.step(minimising(run, model, [evaluation])).applied
    assert (run.export()["w"], dict(optimizer.state)) == (0, {})
    assert run.step(minimising(run, model)).applied
    assert model.w == 3


def test_hooks_and_subclasses_see_masters_and_true_gradients(precision):
    seen = []

    def look(optimizer, *_):
        (weight,) = optimizer.param_groups[0]["params"]
        seen.append((weight.item(), weight.grad.item()))

    class Looking(optim.SGD):
        def step(self):
            look(self)
            super().step()

    for kind in (optim.SGD, Looking):
        model = dot(1 + 2**-14)
        optimizer = kind(model.parameters(), lr=0.5)
        if kind is optim.SGD:
            optimizer.register_step_pre_hook(look)
        run = prepare(model, optimizer, precision)
        run.backward(model(torch.ones(1)))
        run.step()
        assert run.export()["w"] == 0.5 + 2**-14
    assert seen == [(1 + 2**-14, 1)] * 2


def test_naming_an_optimizer_steps_only_it_and_its_scheduler(precision):
    model = Calls(lambda m: (m.a + m.b).sum(), a=torch.ones(1), b=torch.ones(1))
    optimizers = [optim.SGD([model.a], lr=0.5), optim.Rprop([model.b], lr=0.25)]
    schedulers = [optim.lr_scheduler.StepLR(each, 9) for each in optimizers]
    run = prepare(model, optimizers, precision, scheduler=schedulers)
    run.backward(model())
    assert run.step(optimizer=optimizers[0]).grad_norm == 1
    assert (model.a, model.b, model.b.grad) == (0.5, 1, None)
    run.backward(model())
    run.step()
    assert (model.a, model.b) == (0, 0.75)
    assert [each.last_epoch for each in schedulers] == [2, 1]


class Summing(torch.optim.Optimizer):
    """Makes its state as a group is added."""

    def add_param_group(self, group):
        super().add_param_group(group)
        for weight in group["params"]:
            self.state[weight]["total"] = torch.zeros_like(weight)

    def step(self):
        for weight, entry in self.state.items():
            entry["total"] += weight.grad


def test_the_state_of_a_group_that_is_added_later_is_in_fp32():
    model = Calls(lambda m: m.a + m.b, a=torch.ones(()), b=torch.ones(()))
    run = prepare(model, optimizer := Summing([model.a], {}), "bf16")
    optimizer.add_param_group({"params": [model.b]})
    for _ in range(300):
        run.backward(model())
        run.step()
    assert [entry["total"].item() for entry in optimizer.state.values()] == [300, 300]
