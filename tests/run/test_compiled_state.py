"""A compiled region recomputes from its state as it was, though forward has updated that."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import COMPILES, gradients, relative_error
from torch import nn

import halfstep

pytestmark = COMPILES


def running_scale(block, h):
    with torch.no_grad():
        block.state.lerp_(h.square(), 0.5)
    return h / block.state.sqrt()


def then(edit):
    def forward(block, h):
        h = h + block.state
        edit(block, h.detach())
        return h

    return forward


def assign(block, h):
    block.state.data = 0.5 * block.state.data + h


def normed(block, h):
    centred = h - block.layer.running_mean
    return block.layer(h) * centred


def layer(block, h):
    return block.layer(h)


CASES = {
    "running scale": (running_scale, None),
    "through .data": (then(lambda block, h: block.state.data.add_(h)), None),
    "assigned to .data": (then(assign), None),
    "a slice": (then(lambda block, h: block.state[2:4].copy_(h[:2])), None),
    "in a list": (then(lambda block, h: torch._foreach_add_([block.state], [h])), None),
    "counter": (lambda block, h: h * block.count.add_(1).double(), None),
    "statistics": (normed, lambda: nn.BatchNorm1d(8)),
    "spectral norm": (layer, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "max_norm": (lambda b, h: h * b.layer(torch.arange(8)), lambda: nn.Embedding(9, 8, max_norm=1)),
}


class Block(nn.Module):
    def __init__(self, function, make_layer=None):
        super().__init__()
        self.first, self.function = nn.Linear(8, 8), function
        self.layer = make_layer and make_layer()
        self.state, self.count = nn.Buffer(torch.rand(8, 8) + 0.5), nn.Buffer(torch.tensor(1))

    def forward(self, x):
        return self.function(self, self.first(x)).tanh()


def compiled_like_stock(model, blocks, backend="aot_eager"):
    """Returns the graphs that were compiled."""
    stock, graphs = copy.deepcopy(model.double()), []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    for block in blocks:
        halfstep.recompute(block)
    for each in (stock, torch.compile(model, backend=compiler)):
        torch.manual_seed(0)
        for _ in range(2):
            each(torch.randn(8, 8).double()).square().mean().backward()
    assert relative_error(gradients(model), gradients(stock)) < 1e-12
    assert relative_error(model.state_dict(), stock.state_dict()) < 1e-12
    return graphs


@pytest.mark.filterwarnings("ignore:A recomputed")  # torch 2.11 breaks the graph at some of them
@pytest.mark.parametrize("name", CASES)
def test_gradients_and_state_are_stocks(name):
    model = nn.Sequential(Block(*CASES[name]), Block(*CASES[name]))
    compiled_like_stock(model, model)


def test_so_they_are_with_inductor():
    model = nn.Sequential(Block(*CASES["running scale"]), Block(*CASES["spectral norm"]))
    compiled_like_stock(model, model, "inductor")


@pytest.mark.parametrize(
    ("view", "compiler"),
    [(lambda state: state[:4], "inductor"), (lambda state: state[0].expand(8, 8), "aot_eager")],
)
def test_a_region_whose_state_has_two_views_is_not_recomputed(view, compiler):
    def forward(block, h):
        writable, read = sorted((block.state, block.view), key=lambda t: (0 in t.stride(), len(t)))
        writable.add_(1)
        return (h + read).sin()

    model = nn.Sequential(Block(forward), Block(forward)).double()
    for block in model:
        block.register_buffer("view", view(block.state))
    with pytest.warns(UserWarning, match="keeps its activations"):
        compiled_like_stock(model, model, compiler)


def test_nor_is_one_that_edits_an_activation_from_outside_its_graph():
    block = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.GELU())
    model, x = nn.Sequential(nn.Linear(8, 8), block), torch.randn(4, 8)
    (stock := copy.deepcopy(model))(x).sum().backward()
    halfstep.recompute(block).compile(backend="aot_eager")
    with pytest.warns(UserWarning, match="keeps its activations"):
        model(x).sum().backward()
    assert relative_error(gradients(model), gradients(stock)) < 1e-6


def test_a_state_that_the_parent_updates_after_its_blocks():
    class Parent(nn.Sequential):
        def forward(self, x):
            x = self[1](self[0](x))
            self[0].state.copy_(x.detach())
            return x

    model = Parent(*(Block(lambda block, h: (h + block.state).sin()) for _ in range(2)))
    compiled_like_stock(model, model)


@pytest.mark.parametrize(
    ("function", "copies"), [(layer, 0), (lambda b, h: F.relu(h + b.state), 0), (normed, 1)]
)
def test_only_state_that_is_both_read_and_updated_is_copied(function, copies):
    model = nn.Sequential(Block(function, lambda: nn.BatchNorm1d(8)))
    (graph,) = compiled_like_stock(model, model)
    assert sum("_renew" in str(node.target) for node in graph.graph.nodes) == copies
