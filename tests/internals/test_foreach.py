"""What is assumed of torch's operations on lists."""

import torch

from halfstep.internals.foreach import copy_each


def test_a_copy_of_a_list_converts_follows_strides_and_moves_versions():
    targets = [torch.zeros(3, 2).t(), torch.zeros(4, dtype=torch.bfloat16)[::2]]
    sources = [torch.randn(2, 3), torch.tensor([1.0, 2.0])]
    copy_each(targets, sources)
    copy_each([], [])
    for target, source in zip(targets, sources, strict=True):
        assert torch.equal(target.float(), source) and target._version > 0
