"""A region in which torch.compile breaks the graph still runs its Python code once."""

import copy
import random

import pytest
import torch
from memory.watching import allocated
from support import COMPILES, Calls, assert_same, gradients, relative_error, with_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep

pytestmark = COMPILES


class Stateful(nn.Module):
    """Each thing that it does comes out otherwise if it runs twice."""

    def __init__(self, breaks):
        super().__init__()
        self.recurrent, self.norm = nn.GRU(8, 8), nn.BatchNorm1d(8)
        self.state, self.breaks = torch.zeros(1, 8), breaks

    def forward(self, x):
        y = self.norm(x + self.state)
        if self.breaks == "recurrent":
            y = self.recurrent(y)[0]
        elif not y.isfinite().all():
            y = y.nan_to_num()
        self.state = y.detach()[-1:].float()
        return x + y.tanh() * random.uniform(0.5, 1.5)


def blocks(breaks):
    def forward(model, x):
        for block in model.blocks:
            x = block(x)
        return x

    stack = nn.ModuleList(Stateful(breaks) for _ in range(2))
    return Calls(forward, blocks=stack)


def two_passes(model, backward):
    torch.manual_seed(0), random.seed(0)
    for _ in range(2):
        backward((model(torch.randn(16, 8)) - 1).square().mean())


def outcome(model):
    return gradients(model), list(model.buffers())


@pytest.mark.parametrize("memory", ["min", "64MiB"])
@pytest.mark.parametrize("part", ["model", "blocks"])
@pytest.mark.parametrize("breaks", ["recurrent", "branch"])
def test_gradients_and_buffers_are_stocks(breaks, part, memory):
    model = blocks(breaks)
    two_passes(stock := copy.deepcopy(model), torch.Tensor.backward)
    run = with_sgd(model, "fp32", memory=memory)
    for each in [model] if part == "model" else model.blocks:
        each.compile(backend="aot_eager")
    with pytest.warns(UserWarning, match="A recomputed Stateful runs uncompiled"):
        two_passes(model, run.backward)
    assert_same(outcome(model), outcome(stock))


def test_a_break_keeps_the_policy_of_16_bits():
    model = blocks("recurrent")
    twin = copy.deepcopy(model)
    two_passes(twin, with_sgd(twin, "bf16").backward)
    run = with_sgd(model, "bf16", memory="min")
    with pytest.warns(UserWarning, match="runs uncompiled"):
        two_passes(torch.compile(model, backend="aot_eager"), run.backward)
    assert relative_error(outcome(model)[0], outcome(twin)[0]) < 1e-2
    assert_same(outcome(model)[1], outcome(twin)[1])


def test_a_long_chain_with_a_break_is_right_and_still_saves():
    layers = [each for _ in range(12) for each in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())]
    model, x = nn.Sequential(*layers, Stateful("branch")), torch.randn(4096, 8)
    stock, held, losses = copy.deepcopy(model), [], []
    compiled = torch.compile(halfstep.recompute(model), backend="aot_eager")
    with pytest.warns(UserWarning, match="runs uncompiled"):
        for each in (stock, compiled):
            two_passes(each, torch.Tensor.backward)
    assert_same(outcome(model), outcome(stock))
    for each in (stock, compiled):
        held.append(allocated(lambda each=each: losses.append(each(x)))[-1])
    assert held[1] < 0.5 * held[0]


@pytest.mark.filterwarnings("ignore:A recomputed")
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_a_branch_with_backward_in_the_compiled_function(in_checkpoint):
    def branching(module, x):
        hidden = module.layer(x)
        return (2 * hidden if hidden.sum() > 0 else hidden).tanh().sin()

    def step(block, x):
        (checkpoint(block, x, use_reentrant=False) if in_checkpoint else block(x)).sum().backward()

    block, x = Calls(branching, layer=nn.Linear(8, 8)), torch.randn(4, 8)
    step(stock := copy.deepcopy(block), x)
    torch.compile(step, backend="aot_eager")(halfstep.recompute(block), x)
    assert_same(gradients(block), gradients(stock))


def test_a_regions_keywords_are_not_taken_for_a_checkpoints():
    class Scaled(nn.Linear):
        def forward(self, x, debug=False, early_stop=1):
            return super().forward(x).sin() * (early_stop + debug)

    layer, x = Scaled(4, 4), torch.randn(3, 4)
    expected = layer(x, debug=True, early_stop=5)
    compiled = torch.compile(halfstep.recompute(layer), backend="aot_eager", fullgraph=True)
    assert_same(compiled(x, debug=True, early_stop=5), expected)
