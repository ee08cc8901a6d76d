"""After an interrupt or an error at any call, a run is before it, after it, or refuses to go on."""

import itertools
import random
import signal
import threading

import pytest
import torch
from support import (
    assert_no_policy_is_active,
    assert_same,
    fails_at,
    full_run,
    loss_of,
    mlp,
    prepare,
    run_out_of_memory,
    train,
    unchanged,
)

import halfstep


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def _python_handles_ctrl_c():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def is_same(found, expected):
    try:
        assert_same(found, expected)
    except AssertionError:
        return False
    return True


# How many backward passes come first, and a function that makes the call to interrupt.
CALLS = {
    "first backward": (0, lambda run, model, _: bind(run.backward, loss_of(model, 7))),
    "later backward": (1, lambda run, model, _: bind(run.backward, loss_of(model, 7))),
    "unscale": (1, lambda run, *_: run.unscale),
    "step": (2, lambda run, *_: run.step),
    "load": (1, lambda run, _, other: bind(run.load_state_dict, other)),
    "state_dict": (1, lambda run, *_: run.state_dict),
    "export": (1, lambda run, *_: run.export),
}


def bind(function, argument):
    return lambda: function(argument)


@pytest.mark.parametrize("fail", [ctrl_c, run_out_of_memory])
@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "AdamW") for name in CALLS), ("step", "RMSprop")]
)
@pytest.mark.sampled
def test_a_failure_at_any_call_leaves_a_whole_state_or_a_refusal(name, kind, fail):
    run, model = full_run("fp16", kind=getattr(torch.optim, kind))
    other = run.state_dict()
    train(run, model, range(4))
    passes, make = CALLS[name]
    for seed in range(passes):
        run.backward(loss_of(model, seed))
    start = run.state_dict()
    work = make(run, model, other)
    before = run.state_dict()
    work()
    after, outcomes = run.state_dict(), []
    stride = 7 if name in ("load", "state_dict", "export") else 3  # --seed picks the others
    for call in itertools.count(random.randint(1, stride), stride):
        run.load_state_dict(start)
        if not fails_at(call, make(run, model, other), fail):
            break
        assert_no_policy_is_active()
        try:
            state = run.state_dict()
        except RuntimeError as refusal:
            assert fail is not ctrl_c and "failed when" in str(refusal)
            with pytest.raises(RuntimeError, match="failed when"):
                run.step()
            continue
        if name == "unscale":  # the overflows are noted first, and are the same either way
            for each in (state, before, after):
                each["unfinished_step"]["overflows"] = None
        outcomes.append(is_same(state, before) or is_same(state, after))
        if not outcomes[-1]:
            assert_same(state, before, f"after a failure at call {call}")
    assert outcomes


def test_ctrl_c_at_any_call_of_forward_leaves_no_policy_on():
    model = torch.nn.Sequential(mlp(), torch.nn.Tanh())
    run = prepare(model, torch.optim.SGD(model.parameters(), 0), memory="min")
    (expected,) = train(run, model, [0])
    for call in itertools.count(random.randint(1, 3), 3):
        if not fails_at(call, lambda: loss_of(model), ctrl_c):
            break
        assert_no_policy_is_active()
        assert train(run, model, [0])[0].grad_norm == expected.grad_norm, call
    assert call > 50


@pytest.mark.parametrize("fail", [ctrl_c, run_out_of_memory])
def test_a_detach_that_fails_is_finished_by_another(fail):
    for call in itertools.count(random.randint(1, 9), 9):
        run, model = full_run("bf16")
        train(run, model, [0])
        expected = run.export()
        if not fails_at(call, run.detach, fail):
            break
        run.detach()
        assert_same(dict(model.state_dict()), dict(expected))
    assert call > 50


def failing_loss(model):
    def fail(_):
        raise torch.OutOfMemoryError

    hidden = model[:3](torch.ones(4, 8))
    hidden.register_hook(fail)
    return model[3:](hidden).float().sum()


def test_zero_grad_mends_what_a_failed_backward_added_to(precision):
    runs = []
    for fails in (False, True):
        model = mlp()
        run = prepare(model, torch.optim.SGD(model.parameters(), 0.1), precision)
        if fails:
            run.backward(loss_of(model, 5))
            with pytest.raises(torch.OutOfMemoryError):
                run.backward(failing_loss(model))
            for call in (run.step, run.state_dict, lambda: run.backward(loss_of(model))):  # noqa: B023
                with pytest.raises(RuntimeError, match="zero_grad"):
                    call()
            model.zero_grad(set_to_none=False)
        train(run, model, [0, 1])
        runs.append(run.export())
    assert_same(*runs)


class GivesUp(torch.optim.Optimizer):
    """SGD with momentum through `.data`, which raises when it has updated `after` parameters."""

    after = None

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for index, weight in enumerate(self.param_groups[0]["params"]):
            if index == self.after:
                raise MemoryError
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            weight.data -= 0.1 * velocity.mul_(0.9).add_(weight.grad)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimizer_that_fails_halfway_stops_the_run_until_it_is_loaded(precision, tmp_path):
    model = mlp()
    run = prepare(model, optimizer := GivesUp(model.parameters()), precision)
    train(run, model, [0])
    run.backward(loss_of(model, 1))
    run.save(tmp_path / "good.pt")
    optimizer.after = 0
    with unchanged(run), pytest.raises(MemoryError):
        run.step()
    optimizer.after = 2
    with pytest.raises(MemoryError):
        run.step()
    optimizer.after = None
    for call in (run.step, run.export, model.state_dict, lambda: run.save(tmp_path / "good.pt")):
        with pytest.raises(RuntimeError, match=r"run\.load"):
            call()
    run.load(tmp_path / "good.pt")
    run.step()
    twin = mlp()
    train(expected := prepare(twin, GivesUp(twin.parameters()), precision), twin, [0, 1])
    assert_same(run.export(), expected.export())


def test_a_scheduler_that_refuses_leaves_a_whole_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=2)
    run = prepare(model, optimizer, scheduler=scheduler)
    with pytest.raises(ValueError, match="total steps"):
        train(run, model, range(5))
    assert run.state_dict()["unfinished_step"]["gradients"] == {}


def test_a_handler_of_sigterm_saves_a_whole_step():
    run, model = full_run("bf16", kind=torch.optim.RMSprop)
    saved = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: saved.append(run.state_dict()))
    try:
        run.backward(loss_of(model))
        assert fails_at(60, run.step, lambda: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert_same(saved, [run.state_dict()])


def test_a_second_ctrl_c_does_not_wait():
    reached = []

    class Stuck(GivesUp):
        def step(self):
            for count in range(3):
                reached.append(count)
                ctrl_c()

    model = mlp()
    run = halfstep.prepare(model, Stuck(model.parameters()))
    with pytest.raises(KeyboardInterrupt):
        train(run, model, [0])
    assert reached == [0, 1]


def test_a_run_steps_on_another_thread():
    run, model = full_run("bf16")
    steps = []
    thread = threading.Thread(target=lambda: steps.extend(train(run, model, [0])))
    thread.start()
    thread.join()
    assert steps[0].applied
