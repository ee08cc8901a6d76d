"""The offload schedule, over a link whose copies are garbage until somebody waits for them."""

import copy

import pytest
import torch
from memory.watching import Alive, assert_same, gradients
from torch import nn

import halfstep
from halfstep.memory.regions import region_of


class SlowLink:
    def __init__(self):
        self.log = []

    def to_host(self, data):
        return self.start("out", data)

    def to_device(self, data):
        return self.start("in", data)

    def start(self, direction, data):
        self.log.append((direction, data.numel()))
        target = torch.full_like(data, 0xFF)
        return target, [target, data]

    def wait(self, ticket):
        if ticket:
            ticket[0].copy_(ticket[1])
            ticket.clear()

    def moved(self, direction):
        return [size for kind, size in self.log if kind == direction]


def offloaded(modules):
    link = SlowLink()
    for module in modules:
        region_of(halfstep.recompute(module, offload=True)).links[torch.device("cpu")] = link
    return link


def block():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))


def test_a_shared_input_moves_once_with_its_strides_and_no_weight_moves():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
    plain, link = copy.deepcopy(layers), offloaded(layers)
    x = torch.randn(64, 4).t().requires_grad_()
    outputs = [layer(x) for layer in layers]
    assert link.moved("out") == [x.nbytes]
    assert outputs[0].grad_fn._saved_mat1.stride() == x.stride()
    sum(outputs).square().sum().backward()
    sum(layer(x) for layer in plain).square().sum().backward()
    assert_same(gradients(layers), gradients(plain))


@pytest.mark.parametrize("retained", [False, True])
def test_inputs_leave_the_device_and_come_back_one_region_early(retained):
    model = nn.Sequential(*(each for _ in range(4) for each in (block(), nn.Identity())))
    plain, link = copy.deepcopy(model), offloaded(model[::2])
    x = torch.randn(256, 64)
    with Alive() as alive:
        loss = model(x).sum()
    assert alive.now() < x.nbytes and link.moved("out") == [x.nbytes] * 4
    fetched = []
    for each in model[::2]:
        each[1].weight.register_hook(lambda _: fetched.append(len(link.moved("in"))))
    for _ in range(1 + retained):
        loss.backward(retain_graph=retained)
        plain(x).sum().backward()
    assert fetched[:4] == [2, 3, 4, 4]
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("edit", [lambda x: x.mul_(2), lambda x: x.data.mul_(2)])
def test_an_input_that_the_region_edits_is_sent_as_it_ends_up(edit):
    class Editing(nn.Linear):
        def forward(self, x):
            edit(x)
            return super().forward(x).sin()

    layer, x = Editing(64, 64), torch.randn(256, 64)
    plain = copy.deepcopy(layer)
    offloaded([layer])
    layer(x.clone()).sum().backward()
    plain(x.clone()).sum().backward()
    assert_same(gradients(layer), gradients(plain))


def test_an_edit_after_the_region_cannot_reach_the_gradient():
    model, x = block(), torch.randn(256, 64)
    plain = copy.deepcopy(model)
    offloaded([model])
    plain(x).square().sum().backward()
    loss = model(x).square().sum()
    x.zero_()
    loss.backward()
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU")),
    ],
)
def test_on_a_real_device(device):
    model = nn.Sequential(block(), block(), block()).to(device)
    plain, x = copy.deepcopy(model), torch.randn(256, 64, device=device)
    for each in model:
        halfstep.recompute(each, offload=True)
    for each in (model, plain):
        each(x).square().sum().backward()
    assert_same(gradients(model), gradients(plain))
