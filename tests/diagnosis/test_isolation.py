import functools
import gc
import itertools
import random

import numpy as np
import pytest
import torch
from diagnosis import planted
from memory.watching import allocator_peak
from support import Calls, assert_no_policy_is_active, assert_same, loss_of, mlp, prepare
from torch import nn

import halfstep


def attributes(model):
    """By identity, with the hooks."""
    return [
        {k: list(v) if k.endswith("hooks") else id(v) for k, v in vars(each).items()}
        for each in (*model.modules(), *model.parameters())
    ]


@pytest.mark.parametrize(
    ("state", "memory"), [("exact", None), ("compact", "min"), ("exact", "1GiB")]
)
@pytest.mark.sampled
def test_a_run_goes_on_as_if_nothing_had_happened(precision, state, memory):
    def train(diagnosing):
        model = mlp(norm=True, dropout=0.3).extend([nn.Linear(4, 1024), nn.Linear(1024, 4)])
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        run = prepare(model, optimizer, precision, state=state, memory=memory)
        for seed in range(3):
            run.backward(loss_of(model, seed))
            loss = loss_of(model, seed + 5)  # a graph and gradients are both waiting
            if diagnosing and seed == 1:
                diagnosis = halfstep.diagnose(model, lambda: loss_of(model), optimizer=optimizer)
                expected = precision[:4] if precision != "fp32" else "fp16"
                assert not diagnosis.findings and diagnosis.modules[0].dtype == expected
            run.backward(loss)
            run.step()
        return run.state_dict()

    assert_same(train(diagnosing=True), train(diagnosing=False))


@pytest.mark.parametrize("memory", [None, "min", "1GiB"])
def test_a_prepared_model_is_diagnosed_like_its_masters(stored, memory):
    model = planted.forward_overflow()
    plain = halfstep.diagnose(model, lambda: planted.loss_of(model), "fp16")
    prepare(model, torch.optim.SGD(model.parameters()), stored, memory=memory)
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: inner(x))  # as other libraries do
    prepared = halfstep.diagnose(model, lambda: planted.loss_of(model), "fp16")
    assert prepared.to_dict() == plain.to_dict() and plain.first_overflow == "3"


def test_a_closure_with_side_effects_leaves_none():
    model = nn.Sequential(nn.Embedding(9, 8, max_norm=0.1), mlp(norm=True, dropout=0.5))
    other, extra = nn.Linear(4, 1), torch.ones(12, 4, requires_grad=True)
    earlier = extra.exp()
    model[0].weight.grad = grad = torch.ones(9, 8)

    def closure():
        model.zero_grad(set_to_none=False)
        model.calls = getattr(model, "calls", 0) + 1
        noise = random.random() + np.random.rand()
        return other(model(torch.randint(9, (12,))) * earlier).square().mean() + noise

    def state():
        values = {key: value.clone() for key, value in model.state_dict().items()}
        generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
        return values, generators, np.random.get_state()[2], attributes(model)

    before = state()
    with torch.no_grad():
        assert not halfstep.diagnose(model, closure).findings
    assert_same(state(), before)
    assert model[0].weight.grad is grad and grad.eq(1).all()
    assert extra.grad is other.weight.grad is model[1][0].weight.grad is None
    earlier.sum().backward()
    assert extra.grad is not None


def test_the_fp32_pass_ignores_an_autocast_in_the_closure():
    model = planted.forward_overflow()
    closure = torch.autocast("cpu", torch.float16)(lambda: planted.loss_of(model))
    assert halfstep.diagnose(model, closure).first_overflow == "3"


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 2, 3, 4])
def test_an_exception_leaves_no_hook(error, failing_call):
    model, calls = planted.forward_overflow(), []
    prepare(model, None, "fp16", memory="min")

    def fail(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise error

    model[4].register_forward_hook(fail)
    before = attributes(model)
    with pytest.raises(error):
        halfstep.diagnose(model, lambda: planted.loss_of(model))
    assert attributes(model) == before
    assert_no_policy_is_active()
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    assert planted.loss_of(model).isnan()  # the run's own policy is back


def test_bad_closures():
    model = mlp()
    earlier, batches = loss_of(model), iter(range(9))
    before = attributes(model)
    for closure, error, words in (
        (earlier, TypeError, "must be a function"),
        (model, TypeError, "must be a function"),
        (lambda: None, TypeError, "returned None"),
        (lambda: loss_of(model).item(), TypeError, "returned a float"),
        (lambda: model(torch.ones(3, 8)), TypeError, r"shape \[3, 4\]"),
        (lambda: loss_of(model).detach(), ValueError, "does not require grad"),
        (lambda: earlier, ValueError, "never called the model"),
        (lambda: loss_of(model).backward(), ValueError, "called backward"),
        (lambda: loss_of(model, next(batches)), ValueError, "other inputs"),
    ):
        with pytest.raises(error, match=words):
            halfstep.diagnose(model, closure)
        assert attributes(model) == before and model[0].weight.grad is None
    with pytest.raises(ValueError, match="Unknown precision"):
        halfstep.diagnose(model, lambda: loss_of(model), "fp61")


def test_a_frozen_model_is_examined_forward():
    model = planted.forward_overflow().requires_grad_(False)
    diagnosis = halfstep.diagnose(model, lambda: planted.loss_of(model))
    assert diagnosis.first_overflow == "3" and diagnosis.verified


def test_it_holds_statistics_and_not_activations():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)))
    inputs = torch.randn(4096, 64)

    def closure():
        return model(inputs).square().mean()

    gc.disable()
    try:
        plain = allocator_peak(lambda: closure().backward())
        assert allocator_peak(lambda: halfstep.diagnose(model, closure, "bf16")) < 1.1 * plain
        prepare(model, None, "bf16", memory="min")
        assert allocator_peak(lambda: halfstep.diagnose(model, closure, "bf16")) < 1.1 * plain
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.zeros(()), lambda source: source.add_(1).item()),
        (lambda: torch.Generator().manual_seed(0), lambda s: torch.rand((), generator=s).item()),
        (lambda: np.random.default_rng(0), lambda source: source.random()),
        (lambda: np.random.RandomState(0), lambda source: source.rand()),
        (lambda: random.Random(0), lambda source: source.random()),
    ],
)
def test_a_modules_own_state_is_the_same_in_every_pass_and_after(make, draw):
    model = Calls(lambda m, x: m.body(x) + 9 * draw(m.source), body=planted.healthy())
    model.source = source = make()
    assert not halfstep.diagnose(model, lambda: planted.loss_of(model)).findings
    assert model.source is source and draw(source) == draw(make())


def test_state_that_cannot_be_put_back_is_not_called_rounding():
    calls = itertools.count()
    model = nn.Sequential(planted.healthy(), Calls(lambda m, x: x + next(calls)))
    with pytest.raises(ValueError, match=r"'1' .* other outputs each time"):
        halfstep.diagnose(model, lambda: planted.loss_of(model))


def test_a_model_that_edits_its_input_is_told_the_cure():
    model, inputs = Calls(lambda m, x: m.body(x.div_(255)), body=planted.healthy()), planted.batch()
    with pytest.raises(ValueError, match="hand it a clone"):
        halfstep.diagnose(model, lambda: planted.loss_of(model, inputs))
    assert not halfstep.diagnose(model, lambda: planted.loss_of(model, inputs.clone())).findings
