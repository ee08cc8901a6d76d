"""What a replay assumes of the dispatcher."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.internals import replays


def test_below_autograd_no_graph_is_built_and_grad_mode_stays_on():
    weight = torch.arange(6.0).requires_grad_()
    with replays.below_autograd():
        square, part = weight * weight, weight.as_strided((2,), (2,), 1)
        assert torch.is_grad_enabled()
    assert not square.requires_grad and not part.requires_grad
    assert part.tolist() == [1, 3] and part.untyped_storage() is weight.untyped_storage()
    assert (weight * weight).requires_grad


def test_no_dispatch_mode_sees_an_unseen_detach_and_edits_still_show():
    replays.check_detaching()
    original = torch.ones(2, 3, requires_grad=True).exp().t()

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    with Refusing():
        alias = replays.detach_unseen(original)
        assert torch._C._len_torch_dispatch_stack() == 1
    assert type(alias) is torch.Tensor and alias.grad_fn is None and not alias.requires_grad
    assert alias.stride() == original.stride() and alias.data_ptr() == original.data_ptr()
    original.detach().add_(1)
    assert alias._version == 1


def test_silu_is_that_of_the_functional_module():
    x = torch.randn(5)
    assert torch.equal(replays.silu(x), torch.nn.functional.silu(x))


def test_the_saved_version_counts_edits():
    tensor = torch.zeros(2)
    assert [replays.saved_version(each.add_(1)) for each in (tensor, tensor[:1])] == [1, 2]


def test_to_copy_copies_even_if_nothing_changes():
    original = torch.arange(3.0)
    copy = replays.to_copy(original)
    assert torch.equal(copy, original) and copy.data_ptr() != original.data_ptr()
