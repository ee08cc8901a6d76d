"""amp and `halfstep.prepare` refuse each other, and leave things as they were."""

import pytest
import torch
from torch import nn

import halfstep
from halfstep.compat.apex import amp

LEVELS = ["O0", "O1", "O2", "O3"]


def pair():
    model = nn.Linear(2, 1)
    nn.init.ones_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.25)


def assert_trains(run, model):
    run.backward(model(torch.ones(1, 2)).sum())
    run.step()
    assert model.weight.tolist() == [[0.75, 0.75]]


@pytest.mark.parametrize("level", LEVELS)
def test_prepare_refuses_an_optimizer_of_amp(level):
    model, optimizer = amp.initialize(*pair(), opt_level=level, verbosity=0)
    dtype = model.weight.dtype
    with pytest.raises(RuntimeError, match="cannot work beside"):
        halfstep.prepare(model, optimizer, precision="bf16")
    assert model.weight.dtype is dtype


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_prepare_refuses_a_part_that_amp_converted(level):
    part = amp.initialize(nn.Linear(2, 1), opt_level=level, verbosity=0)
    with pytest.raises(RuntimeError, match="cannot work beside"):
        halfstep.prepare(nn.Sequential(part), precision="fp32")


def test_prepare_waits_for_the_end_of_o1():
    model, optimizer = pair()
    handle = amp.init()
    with pytest.raises(RuntimeError, match="_deactivate"):
        halfstep.prepare(model, optimizer, precision="fp32")
    handle._deactivate()
    assert_trains(halfstep.prepare(model, optimizer, precision="fp32"), model)


def test_a_run_does_not_train_under_a_later_o1():
    model, optimizer = pair()
    run = halfstep.prepare(model, optimizer, precision="fp32")
    handle = amp.init()
    with pytest.raises(RuntimeError, match="_deactivate"):
        assert_trains(run, model)
    handle._deactivate()
    assert_trains(run, model)


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16"])
@pytest.mark.parametrize("level", LEVELS)
def test_amp_refuses_what_is_prepared(level, precision):
    model, optimizer = pair()
    run = halfstep.prepare(model, optimizer, precision=precision)
    for given in ((model,), (nn.Linear(2, 1), optimizer)):
        with pytest.raises(RuntimeError, match="detach"):
            amp.initialize(*given, opt_level=level, verbosity=0)
    assert_trains(run, model)
    amp.initialize(*run.detach(), opt_level=level, verbosity=0)
