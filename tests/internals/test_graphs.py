"""What `internals/graphs.py` assumes about autograd's engine, nodes and hooks."""

import pytest
import torch
from torch.autograd.graph import disable_saved_tensors_hooks, get_gradient_edge, saved_tensors_hooks

from halfstep import internals


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def leaf(**options):
    return torch.full((2,), 3.0, requires_grad=True, **options)


@pytest.mark.parametrize("retained", [True, False])
def test_the_engine_tells_a_hook_what_it_is_running(retained):
    loss, seen = leaf().sum(), []
    asked = (internals.in_backward, internals.graph_is_retained, internals.running_node)
    loss.register_hook(lambda _: seen.extend(ask() for ask in asked))
    loss.backward(retain_graph=retained)
    assert seen == [True, retained, loss.grad_fn]
    assert not internals.in_backward() and internals.running_node() is None


def test_a_queued_callback_runs_once_after_the_last_gradient():
    x, seen = leaf(), []
    loss = x.sum()
    loss.register_hook(lambda _: internals.after_backward(lambda: seen.append(x.grad.tolist())))
    loss.backward()
    assert seen == [[1, 1]]


def test_a_leafs_node_is_an_accumulator_that_names_it():
    x = leaf()
    node = x.exp().grad_fn.next_functions[0][0]
    assert type(node) is internals.AccumulateGrad and node.variable is x


def test_backward_runs_the_newest_ready_node_first():
    x, ran = leaf(), []
    terms = [x.sin(), Square.apply(x), x.cos()]
    for term in terms:
        term.register_hook(lambda _, node=term.grad_fn: ran.append(node))
    torch.stack([terms[1], terms[2], terms[0]]).sum().backward()
    assert ran == sorted(ran, key=internals.creation_order, reverse=True)
    assert ran == [term.grad_fn for term in reversed(terms)]


def test_the_order_of_the_next_node_is_known():
    expected = internals.next_creation_order()
    assert internals.creation_order(leaf().exp().grad_fn) == expected
    assert internals.next_creation_order() > expected


def test_a_node_knows_the_dtype_in_which_each_input_is_summed():
    x = leaf(dtype=torch.bfloat16)
    assert internals.gradient_dtype(x.exp().grad_fn, 0) is torch.bfloat16
    assert internals.gradient_dtype(x.float().split(1)[1].grad_fn, 1) is torch.float32


def test_nodes_show_what_they_hold_without_unpacking_it():
    x, rows = leaf(), torch.tensor([1])

    def addresses(result):
        return [t.data_ptr() for t in internals.saved_by(result.grad_fn) if t is not None]

    assert addresses(x.sin()) == addresses(Square.apply(x)) == [x.data_ptr()]
    assert addresses(x[rows]) == [rows.data_ptr()]  # a list of tensors
    with saved_tensors_hooks(lambda _: "packed", lambda _: pytest.fail("unpacked")):
        assert list(internals.saved_by(x.sin().grad_fn)) == ["packed"]
    for freed in (x.sin(), Square.apply(x)):
        freed.sum().backward()
        assert addresses(freed) == []


def test_the_innermost_saved_tensor_hooks_can_be_read():
    inner = (torch.clone, torch.detach)
    assert internals.saved_tensor_hooks() is None
    with saved_tensors_hooks(torch.neg, torch.neg), saved_tensors_hooks(*inner):
        assert internals.saved_tensor_hooks() == inner


def test_torch_says_when_it_would_refuse_saved_tensor_hooks():
    assert internals.can_hook_saved_tensors() and internals.graph_may_hook()
    with disable_saved_tensors_hooks("refused"):
        assert not (internals.can_hook_saved_tensors() or internals.graph_may_hook())


def test_autograd_reads_a_tensors_tables_of_hooks_at_each_call():
    x = leaf()
    assert internals.gradient_hook_table(x) == internals.accumulation_hook_table(x) == {}
    early, late = x.register_hook(torch.neg), x.register_post_accumulate_grad_hook(print)
    assert internals.gradient_hook_table(x) == {early.id: torch.neg}
    internals.gradient_hook_table(x)[early.id] = lambda grad: 5 * grad
    internals.accumulation_hook_table(x)[late.id] = lambda x: x.grad.add_(1).grad_fn
    x.sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_the_base_classs_apply_records_a_function():
    x = leaf()
    y = internals.untransformed_apply(Square)(x)
    assert type(y.grad_fn) is type(Square.apply(x).grad_fn)
    assert y.grad_fn.next_functions[0][0] is get_gradient_edge(x).node
    y.sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_a_node_shows_the_arguments_of_its_operation():
    node = torch.linalg.vector_norm(leaf(), torch.inf).grad_fn
    assert internals.argument_of(node, "ord") == torch.inf
    assert internals.argument_of(node, "approximate") is None


def test_a_node_shows_a_negative_argument_and_can_be_called_in_another_dtype():
    node = leaf(dtype=torch.bfloat16).unfold(-1, 1, 1).grad_fn
    copy = torch.unfold_copy(leaf(), 0, 1, 1).grad_fn
    assert [type(node), type(copy)] == internals.node_types("Unfold")
    assert internals.argument_of(node, "dimension") == -1
    assert node(torch.ones(2, 1)).dtype is torch.float32


@pytest.mark.slow
def test_the_compiler_can_tell_that_it_traces_within_backward():
    def compiled_anew():
        torch.compiler.reset()
        add = torch.compile(lambda x: x + int(internals.traced_in_backward()), backend="eager")
        return int(add(torch.zeros(())))

    loss, seen = leaf().sum(), []
    loss.register_hook(lambda _: seen.extend([compiled_anew(), internals.traced_in_backward()]))
    loss.backward()
    assert seen == [1, False] and compiled_anew() == 0


def test_an_unpack_hook_can_be_replaced_within_its_context():
    with saved_tensors_hooks(lambda _: 1.0, lambda packed: torch.full((2,), packed)):
        first = leaf().sin()
        internals.replace_unpack_hook(lambda packed: torch.full((2,), -packed))
        second = leaf().sin()
    assert internals.saved_tensor_hooks() is None
    assert [each.grad_fn._saved_self[0] for each in (first, second)] == [1, -1]
