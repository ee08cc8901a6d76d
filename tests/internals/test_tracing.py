"""What `internals/tracing.py` assumes about torch.compile, torch.func and torch.jit."""

import sys
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from halfstep import internals
from halfstep.internals import assumptions, generated, traced_checkpoints, traced_writes, tracing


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


@pytest.mark.slow
def test_a_function_can_stay_python_and_switch_the_compiler_for_what_it_calls():
    def first(x):
        return x.sin()

    def second(x):
        return x.cos()

    @tracing.starts_no_graph
    def outer(x):
        compiler = tracing.switch_compiler(None)
        x = first(x)
        tracing.switch_compiler(compiler)
        return second(x).exp()

    graphs = []
    compiled(outer, graphs)(torch.ones(1))
    traced = [n.target for graph in graphs for n in graph.graph.nodes if n.op == "call_method"]
    assert traced == ["cos"]


@pytest.mark.slow
def test_code_can_run_once_in_a_trace_and_deepen_the_stack_for_its_length():
    limits, before = [], sys.getrecursionlimit()

    @tracing.while_tracing
    def note():
        limits.append(sys.getrecursionlimit())

    def function(x):
        tracing.deepen_stack()
        tracing.deepen_stack()
        note()
        return x + tracing.compiler_takes_operators()

    call = torch.compile(function, backend="eager", fullgraph=True)
    assert call(torch.zeros(1)) == call(torch.zeros(1)) == 1
    assert limits == [before + 1000] and sys.getrecursionlimit() == before


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_generated_code_shows_its_buffers(backend):
    x, sizes = torch.ones(3, 5, requires_grad=True), []
    out = torch.compile(lambda x: (x @ x.T).relu() @ x, backend=backend)(x)
    assert generated.is_compiled_node(out.grad_fn)
    assert generated.outputs_of(out.grad_fn) == [((3, 5), torch.float32)]

    def look(values):
        sizes.extend(each.shape for each in values if isinstance(each, torch.Tensor))

    with ExitStack() as hooks:
        generated.LineWatch(look, reads=True).around(out.grad_fn, hooks)
        out.sum().backward()
    assert sizes.count((3, 3)) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("fullgraph", "looped"), [(False, False), (True, False), (False, True)])
def test_a_graph_is_broken_only_where_the_rest_stays_compiled(fullgraph, looped):
    def part(x):
        tracing.break_graph_if_harmless()
        return x.cos()

    def function(x):
        x = x.sin()
        for _ in range(2 * looped):
            x = part(x)
        return x if looped else part(x)

    graphs, x = [], torch.ones(2)
    torch.compiler.reset()
    call = torch.compile(function, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    assert torch.equal(call(x), x.sin().cos().cos() if looped else x.sin().cos())
    assert len(graphs) == (1 if fullgraph or looped else 2)


@pytest.mark.slow
def test_a_side_effect_in_a_compiled_checkpoint_happens_once():
    calls, x = [], torch.ones(2, requires_grad=True)

    def noting(x):
        calls.append(1)
        return x.sin()

    def function(x):
        return checkpoint(tracing.with_side_effects, noting, x, use_reentrant=False)

    torch.compile(function, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert calls == [1] and torch.equal(x.grad, x.detach().cos())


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


@pytest.mark.slow
def test_a_function_can_be_kept_out_of_its_callers_graph():
    @internals.outside_graphs
    def marked(x):
        return x.cos()

    graphs = []
    compiled(lambda x: marked(x.sin()).exp(), graphs)(torch.ones(1))
    traced = [[n.target for n in each.graph.nodes if n.op == "call_method"] for each in graphs]
    assert traced == [["sin"], ["exp"]]


@pytest.mark.slow
def test_a_trace_knows_its_subgraphs_and_hands_out_its_graph_once():
    finished, nested, graphs = [], [], []

    @tracing.while_tracing
    def note():
        tracing.finish_graph_with(finished.append)
        nested.append(tracing.is_in_subgraph())

    def inner(x):
        note()
        return x.sin()

    def outer(x):
        return checkpoint(inner, inner(x), use_reentrant=False)

    compiled(outer, graphs)(torch.ones(1, requires_grad=True))
    assert nested == [False, True]
    assert finished == graphs


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_trace_knows_whether_it_may_break(fullgraph):
    def function(x):
        return x + tracing.can_resume()

    torch.compiler.reset()
    found = torch.compile(function, backend="eager", fullgraph=fullgraph)(torch.zeros(1))
    assert found == (not fullgraph)


@pytest.mark.slow
def test_a_graph_shows_its_writes_and_a_checkpoint_can_be_undone():
    def function(x, written, untouched):
        result = checkpoint(lambda: (x + written + untouched).sin(), use_reentrant=False)
        written.add_(1)
        return result

    def backend(graph, _):
        (found,) = traced_writes.overwritten_inputs(graph)
        assert found.is_simple and "written" in found.inputs[0].name
        traced_checkpoints.undo_checkpoint(*found.checkpoints)
        assert isinstance(found, traced_writes.Overwritten)
        return graph

    x, written, untouched = torch.ones(1, requires_grad=True), torch.ones(1), torch.ones(1).mul_(2)
    torch.compile(function, backend=backend, fullgraph=True)(x, written, untouched).backward()
    assert x.grad == torch.tensor(4.0).cos()


@pytest.mark.slow
def test_a_checkpoint_takes_a_policy_for_the_operations_of_its_nested_regions():
    inner, asked = torch.compiler.nested_compile_region(lambda x: x.exp().sin()), []

    def backend(graph, inputs):
        (body,) = filter(None, map(traced_checkpoints.body_of, graph.graph.nodes))
        traced_checkpoints.inline_nested_regions(body)
        assert "exp" in [node.target for node in traced_checkpoints.nodes_within(body)]
        assert not any(map(traced_checkpoints.calls_untraced_code, body.graph.nodes))
        traced_checkpoints.keep_results(body, lambda operator, *_: bool(asked.append(operator)))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    x = torch.zeros(1, requires_grad=True)
    function = torch.compile(lambda: checkpoint(inner, x, use_reentrant=False), backend=backend)
    function().backward()
    assert torch.ops.aten.exp.default in asked and x.grad == torch.tensor(1.0).cos()


@pytest.mark.slow
def test_a_graph_shows_where_it_differentiates():
    graphs = []
    compiled(lambda x: torch.func.grad(torch.sin)(x), graphs)(torch.ones(()))
    assert sum(map(traced_checkpoints.differentiates, graphs[0].graph.nodes)) == 1


@pytest.mark.slow
def test_nested_regions_can_be_traced_one_by_one():
    traces, graphs = [], []
    count = tracing.while_tracing(lambda: traces.append(None))
    inner = torch.compiler.nested_compile_region(lambda x: count() or x.sin())

    def function(x):
        tracing.trace_each_nested_region()
        return inner(inner(inner(x)))

    compiled(function, graphs)(torch.ones(1))
    assert len(traces) >= 3 and len(list(graphs[0].children())) == 1


@pytest.mark.slow
def test_compiled_autograd_can_be_switched_off_for_a_while():
    graphs, x = [], torch.ones(1, requires_grad=True)
    assert tracing.eager_autograd() is None and not assumptions.compiles_backward()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        assert assumptions.compiles_backward()
        with tracing.eager_autograd():
            x.sin().backward()
        assert not graphs
        x.sin().backward()
    assert graphs


@pytest.mark.slow
def test_a_graph_can_trace_its_backward_without_autocast():
    def function(x):
        tracing.trace_backward_without_autocast()
        with torch.autocast("cpu", enabled=False):
            return x @ x

    x = torch.full((1, 1), 1.001, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        result = torch.compile(function, backend="aot_eager")(x)
    result.backward()
    assert x.grad == 2 * x
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"
    assert torch.ops.higher_order.invoke_subgraph.__name__ == tracing.NESTED_REGION


def test_attributes_are_shown_wherever_they_can_be_walked():
    class Entries(dict):
        def __init__(self, x):
            self.x = x

    def function(x):
        return [*Entries(x + 1).__dict__.values()] if tracing.shows_attributes() else [x + 1]

    assert tracing.shows_attributes()
    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(())) == [2]
