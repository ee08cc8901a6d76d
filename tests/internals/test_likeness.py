"""What is assumed of how autograd hands out a tensor that hooks have packed."""

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor

from halfstep.internals import likeness


def saved_under(unpack, tensor):
    with saved_tensors_hooks(torch.Tensor.detach, unpack):
        return tensor.sin().grad_fn._saved_self


def test_hooks_lose_the_python_side_and_a_likeness_has_it():
    weight = nn.Parameter(torch.arange(3.0))
    weight.mark, weight.grad = 7, torch.ones(3)
    graph = weight.sum()  # keeps the weight's node alive, as a running backward does
    plain = saved_under(lambda data: data, weight)
    assert not vars(plain) and plain.grad is None
    like = saved_under(lambda data: likeness.resembling(data, likeness.original_of(weight)), weight)
    assert isinstance(like, nn.Parameter) and like.mark == 7 and like.grad is weight.grad
    like.grad, like.mark = None, 8
    assert weight.grad is None and weight.mark == 8 and "_original" not in vars(weight)
    (graph + like.square().sum()).backward()  # as a second derivative would
    assert weight.grad.tolist() == [1, 3, 5]
    like.data = like.data + 1
    assert weight.tolist() == [1, 2, 3]


def test_an_activation_is_not_held_for_its_attributes():
    tensor = torch.ones(2)
    assert likeness.original_of(tensor) is None
    tensor.mark = 1
    original: likeness.Original = likeness.original_of(tensor)
    assert original is vars(tensor)
    assert likeness.original_of(TwoTensor(tensor, tensor.clone())) is None


def test_another_hook_can_compute_with_a_likeness():
    assert (likeness.resembling(torch.ones(2), {}) * 2).tolist() == [2, 2]


def test_the_running_function_is_known_only_in_its_backward():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, d_out):
            seen.append(likeness.running_function())
            return d_out

    out = Noting.apply(torch.ones((), requires_grad=True)).sin()
    out.grad_fn.register_prehook(lambda _: seen.append(likeness.running_function()))
    out.backward()
    assert seen == [None, Noting] and likeness.running_function() is None
