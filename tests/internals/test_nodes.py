"""What adding straight into `.grad` assumes of autograd."""

from functools import partial

import torch

from halfstep.internals import nodes


def test_a_leafs_node_will_run_only_in_a_backward_that_adds_to_its_grad():
    weight, other = (torch.ones((), requires_grad=True) for _ in range(2))
    node, answers = torch.autograd.graph.get_gradient_edge(weight).node, []
    loss = weight * other
    loss.register_hook(lambda _: answers.append(nodes.will_accumulate(node)))
    for inputs in (None, [weight], [other]):
        loss.backward(inputs=inputs, retain_graph=True)
    for inputs in ([weight], [other]):
        torch.autograd.grad(loss, inputs, retain_graph=True)
    assert answers == [True, True, False, False, False]


class _Silent(torch.autograd.Function):
    """Returns no gradient."""

    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: None)


def test_a_nodes_hooks_share_one_table_and_run_without_a_gradient():
    weight, calls = torch.ones((), requires_grad=True), []
    loss = _Silent.apply(weight)
    for node in (loss.grad_fn, loss.grad_fn.next_functions[0][0]):
        for register in (node.register_prehook, node.register_hook):
            assert nodes.hooks_of(register) == []
            register(hook := lambda *_: calls.append("node"))
            assert nodes.hooks_of(register) == [hook]
    weight.register_hook(calls.append)
    loss.backward()
    assert calls == ["node", "node", None, "node", "node"] and weight.grad is None


def test_a_hook_can_go_before_the_others():
    loss, calls = torch.ones((), requires_grad=True).exp(), []
    earlier = [loss.grad_fn.register_hook(lambda *_, i=i: calls.append(i)) for i in range(3)]
    nodes.register_first(loss.grad_fn, lambda *_: calls.append("first"))
    earlier[1].remove()
    loss.backward()
    assert calls == ["first", 0, 2]


def test_a_hook_shows_where_it_was_written_through_a_partial():
    hook = partial(_Silent.forward, None)
    assert nodes.home_of(hook) == nodes.home_of(hook.func) == __name__


def test_a_running_backward_shows_its_roots_and_inputs():
    weight, found = torch.ones((), requires_grad=True), []
    loss = weight * 2
    loss.register_hook(lambda _: found.extend(nodes.running_backwards()))
    torch.autograd.grad(loss, weight, retain_graph=True)
    loss.backward()
    assert found == [([loss.grad_fn], (weight,)), ([loss.grad_fn], ())]
    assert nodes.running_backwards() == []


def test_new_hooks_are_listed_and_run():
    weight = torch.ones((), requires_grad=True)
    homes = nodes.homes_of_new_hooks(loss := weight * 2)
    loss.register_hook(torch.neg).remove()
    loss.register_hook(lambda grad: grad * 3)
    loss.backward()
    assert list(homes.values()) == [__name__] and weight.grad == 6
