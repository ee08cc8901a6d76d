"""What a replay assumes of the dispatcher."""

import torch

from halfstep.internals import replays


def test_below_autograd_no_graph_is_built_and_grad_mode_stays_on():
    weight = torch.arange(6.0).requires_grad_()
    with replays.below_autograd():
        square, part = weight * weight, weight.as_strided((2,), (2,), 1)
        assert torch.is_grad_enabled()
    assert not square.requires_grad and not part.requires_grad
    assert part.tolist() == [1, 3] and part.untyped_storage() is weight.untyped_storage()
    assert (weight * weight).requires_grad
