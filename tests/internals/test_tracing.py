"""What `internals/tracing.py` assumes about torch.compile, torch.func and torch.jit."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from halfstep import internals


def compiled(function, graphs):
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)


@pytest.mark.slow
def test_the_compiler_skips_marked_code_and_what_that_calls():
    def called(x):
        return x.sin()

    @internals.never_compiled
    def marked(x):
        torch._dynamo.graph_break()
        return called(x.cos())

    graphs = []
    compiled(lambda x: marked(x).exp(), graphs)(torch.ones(1))
    traced = [n.target for graph in graphs for n in graph.graph.nodes if n.op == "call_method"]
    assert traced == ["exp"]


@pytest.mark.slow
def test_the_compiler_counts_its_graphs_and_can_be_told_to_stand_by(monkeypatch):
    graphs = []
    function = compiled(lambda x: x.sin() * internals.is_transforming(), graphs)
    monkeypatch.delitem(torch._dynamo.utils.counters, "stats", raising=False)
    with internals.uncompiled():
        assert function(torch.ones(1)) == 0
    assert not graphs and not internals.has_compiled()
    assert function(torch.ones(1)) > 0
    assert graphs and internals.has_compiled()


def test_both_ways_of_compiling_a_module_leave_a_sign():
    layer = nn.Linear(2, 2)
    wrapped = torch.compile(layer, backend="eager")
    assert internals.inside_compiled(wrapped) is internals.inside_compiled(layer) is layer
    assert internals.is_compiled(wrapped) and not internals.is_compiled(layer)
    layer.compile(backend="eager")
    assert internals.is_compiled(layer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_tracing_and_forward_derivatives_show():
    seen, x = [], torch.ones(2)

    def look(x):
        seen.append((internals.is_transforming(), internals.needs_stock_operations()))
        return x.sum()

    look(x)
    torch.func.vmap(look)(x)
    torch.func.grad(look)(x)
    torch.jit._trace.trace(look, x, check_trace=False)
    with forward_ad.dual_level():
        look(x)
    assert seen == [(False, False), (True, True), (True, True), (False, True), (False, True)]


@pytest.mark.parametrize("legacy", [True, False])
def test_random_operations_can_step_outside_a_batch_of_gradients(legacy):
    x, drawn = torch.ones(2, requires_grad=True), []
    y = x.exp()

    def draw(_):
        with pytest.raises(RuntimeError, match="random"):
            torch.rand(3)
        with internals.outside_vmap():
            drawn.append(torch.rand(3))

    y.register_hook(draw)
    if legacy:
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    else:
        torch.func.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(2))
    assert len(drawn) == 1 and internals.has_own_memory(drawn[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_finds_operators_by_the_id_of_a_function(monkeypatch):
    def stand_in(x):
        raise NotImplementedError

    def program(x):
        return stand_in(x)

    table = internals.script_builtins()
    monkeypatch.setitem(table, id(stand_in), table[id(torch.neg)])
    stand_in.__prepare_scriptable__ = lambda: torch.neg
    assert torch.jit._script.script(program)(torch.ones(1)).tolist() == [-1]
