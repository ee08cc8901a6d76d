"""What a run puts on a model has one order, and comes off whole."""

import copy
import itertools
import random

import pytest
import torch
from support import assert_same, fails_at, mlp, run_out_of_memory, train, train_plain
from torch import nn

import halfstep
from halfstep.wrappers import Layer, Order, wrap


def everything_about(model, optimizer):
    owners = [*model.modules(), *model.parameters(), optimizer]
    return {
        "attributes": [sorted(vars(owner)) for owner in owners],
        "hooks": [len(v) for k, v in vars(optimizer).items() if k.startswith("_optimizer_")],
        "parameters": [
            (id(w), w.requires_grad, w.grad_dtype, w.grad, len(w._backward_hooks or ()))
            for w in model.parameters()
        ],
        "model": copy.deepcopy(model.state_dict()),
        "optimizer": copy.deepcopy(optimizer.state_dict()),
    }


def half_trained(kind):
    """With a frozen layer, statistics, moments, a weight large enough to be compact, and values
    that 16 bits do not hold."""
    model = nn.Sequential(mlp(norm=True), nn.Linear(4, 1024), nn.Linear(1024, 4))
    model[0][0].requires_grad_(False)
    optimizer = kind([w for w in model.parameters() if w.requires_grad])
    train_plain(model, optimizer, [0])
    model[0][0].weight.data[0, :2] = torch.tensor([1e-30, -3e-9])
    return model, optimizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"precision": "bf16", "state": "compact", "memory": "min"}),
        (torch.optim.RMSprop, {"precision": "fp16", "memory": "1GiB"}),
        (halfstep.optim.AdamW, {"precision": "fp16", "state": "compact"}),
    ],
)
def test_a_prepare_that_fails_at_any_point_changes_nothing(kind, options):
    expected, its_optimizer = half_trained(kind)
    reference = halfstep.prepare(expected, its_optimizer, **options)
    model, optimizer = half_trained(kind)
    before, runs = everything_about(model, optimizer), []

    def prepare():
        runs.append(halfstep.prepare(model, optimizer, **options))

    for call in itertools.count(random.randint(1, 13), 13):
        if not fails_at(call, prepare, run_out_of_memory):
            break
        assert_same(everything_about(model, optimizer), before, f"after a failure at call {call}")
    assert call > 500
    train(reference, expected, [1, 2])
    train(runs[0], model, [1, 2])
    assert_same(runs[0].export(), reference.export())


def test_detach_leaves_none_of_our_attributes():
    model, optimizer = half_trained(torch.optim.AdamW)
    before = everything_about(model, optimizer)
    run = halfstep.prepare(model, optimizer, precision="bf16", memory="min")
    assert everything_about(model, optimizer)["attributes"] != before["attributes"]
    run.detach()
    after = everything_about(model, optimizer)
    for part in ("attributes", "hooks", "parameters"):
        assert_same(after[part], before[part])


class Noting(Layer):
    def __init__(self, order, log):
        self.order, self.log = order, log

    def __call__(self, *args):
        self.log.append(self.order)
        return self.inner(*args)


def test_layers_run_in_their_declared_order_however_they_come_and_go():
    module, log, x = nn.Tanh(), [], torch.ones(1)
    layers = [wrap(module, Noting(order, log)) for order in random.sample(list(Order), len(Order))]
    while layers:
        log.clear()
        assert module(x) == x.tanh()
        assert log == sorted(layer.order for layer in layers)
        layers.pop(random.randrange(len(layers))).remove()
    assert vars(module).keys() == vars(nn.Tanh()).keys()
