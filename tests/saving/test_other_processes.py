"""Multiprocessing has a pickler of its own, and a prepared model must cross it like any other."""

import copy
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import Calls, assert_same, loss_of, mlp, prepare, train
from torch import nn


def trained(model, precision):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = prepare(model, optimizer, precision)
    train(run, model, range(2))
    return run, optimizer


def test_it_arrives_in_fp32_from_the_masters_and_works(stored):
    model = mlp(norm=True)
    model[4].bias.requires_grad = False
    run, _ = trained(model, stored)
    received, plain = pickle.loads(ForkingPickler.dumps(model)), mlp(norm=True)
    plain.load_state_dict(run.export())
    assert_same(received.state_dict(), plain.state_dict())
    for each in (received, plain):
        loss_of(each).backward()
    assert_same(received[0].weight.grad, plain[0].weight.grad)
    assert received[4].bias.grad is None
    assert model[0].weight.dtype.itemsize == 2
    assert train(run, model, [2])[0].applied


def forward_with_ties(model, x):
    return model.last(model.first(model.rnn(x)[0]))[:, :4]


def test_ties_and_an_optimizer_that_travels_with_it_stay():
    first, last = nn.Linear(8, 8), nn.Linear(8, 8)
    last.weight = first.weight
    model = Calls(forward_with_ties, rnn=nn.GRU(8, 8), first=first, last=last)
    run, optimizer = trained(model, "bf16")
    their_optimizer, received = pickle.loads(ForkingPickler.dumps((optimizer, model)))
    assert received.last.weight is received.first.weight
    stepped = their_optimizer.param_groups[0]["params"]
    assert list(map(id, stepped)) == list(map(id, received.parameters()))
    assert_same(received.state_dict(), run.export())
    assert_same(loss_of(received), loss_of(copy.deepcopy(model)))


@pytest.mark.slow
def test_a_spawned_process_gets_the_masters(tmp_path):
    model = mlp()
    run, _ = trained(model, "bf16")
    path = tmp_path / "model.pt"
    child = multiprocessing.get_context("spawn").Process(target=torch.save, args=(model, path))
    child.start()
    child.join()
    assert_same(torch.load(path, weights_only=False).state_dict(), run.export())
