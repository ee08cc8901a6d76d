"""A `forward` that is assigned after `prepare` runs as if it had been assigned before."""

import copy
import functools
import pickle
from types import MethodType

import pytest
import torch
from torch import nn

import halfstep


def build():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.last(self.first(x).relu())

    class Net(Block):
        def __init__(self):
            nn.Module.__init__(self)
            self.first, self.last = Block(), Block()

        def forward(self, x):
            return self.last(self.first(x))

    torch.manual_seed(0)
    return Net()


def fused(self, x):
    weight = next(self.last.parameters())
    return (self.first(x).exp() @ weight.t()).softmax(-1)


WAYS = {
    "method": lambda module: setattr(module, "forward", MethodType(fused, module)),
    "partial": lambda module: setattr(module, "forward", functools.partial(fused, module)),
    "closure": lambda module: setattr(module, "forward", lambda x: fused(module, x)),
    "class": lambda module: setattr(type(module), "forward", fused),
    "original kept": lambda module: vars(module).update(
        old_forward=module.forward, forward=MethodType(fused, module)
    ),
}


def prepared(model, **options):
    return halfstep.prepare(model, torch.optim.SGD(model.parameters(), 0.1), **options)


def gradients(run, model):
    output = model(torch.linspace(-1, 1, 32).view(4, 8))
    run.backward(output.square().sum())
    return [output, *(w.grad for w in model.parameters() if w.grad is not None)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("part", ["", "first"])
@pytest.mark.parametrize("modules", [{}, {"first": "fp32"}])
def test_the_policy_holds_in_the_new_method(way, part, modules):
    policy = halfstep.Policy(compute="bf16", weights="bf16", modules=modules)
    early, late = build(), build()
    WAYS[way](early.get_submodule(part))
    wanted = gradients(prepared(early, precision=policy), early)
    run = prepared(late, precision=policy)
    WAYS[way](late.get_submodule(part))
    torch.testing.assert_close(gradients(run, late), wanted, rtol=0, atol=0)
    run.detach()
    x = torch.ones(1, 8)
    assert torch.equal(late.get_submodule(part)(x), fused(late.get_submodule(part), x))
    assert not any("__deepcopy__" in vars(module) for module in late.modules())


def test_a_replaced_block_is_still_recomputed():
    model = build()
    run = prepared(model, precision="fp32", memory="min")
    WAYS["method"](model.first)
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(seen.append, print):
        model(torch.ones(4, 8))
        in_regions = len(seen)
        run.detach()
        model(torch.ones(4, 8))
    assert in_regions == 0 < len(seen)


@pytest.mark.parametrize("kept_in", ["closure", "attribute", "object"])
def test_code_around_the_old_method_stays_outside_the_policy(kept_in):
    model = build()
    prepared(model, precision="bf16")
    old = model.old_forward = model.forward

    class Around:
        def __call__(self, x):
            return self.inner(x).detach().numpy()  # NumPy has no bf16

    around = Around()
    around.inner = old
    model.forward = {
        "closure": lambda x: old(x).detach().numpy(),
        "attribute": lambda x: model.old_forward(x).detach().numpy(),
        "object": around,
    }[kept_in]
    assert model(torch.ones(1, 8)).dtype == "float32"


def test_the_old_method_can_be_put_back():
    model = build()
    run = prepared(model, precision="bf16")
    wanted, old = gradients(run, model), model.forward
    for forward in (MethodType(fused, model), old):
        model.zero_grad()
        model.forward = forward
        found = gradients(run, model)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def doubled(module, x):
    return 2 * module.old_forward(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("called", [False, True])
def test_a_copy_has_its_own_of_a_method_that_was_kept(duplicate, called):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.ones(1, 8)
    prepared(model, precision="bf16", memory="min")
    for module in (model, model[0]):  # as Accelerate's hooks do
        module.old_forward, module.forward = module.forward, functools.partial(doubled, module)
    if called:
        model(x)
    twin = duplicate(model)
    nn.init.normal_(twin[0].weight)
    assert torch.equal(twin(x), 4 * nn.functional.linear(x, twin[0].weight, twin[0].bias))
