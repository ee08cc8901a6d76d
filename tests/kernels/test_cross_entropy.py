"""The loss kernel and its definition, against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F

from halfstep.kernels import Kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [7, 64, 1003])
def test_losses_and_gradients(kernels, dtype, width):
    logits, target = (torch.randn(9, width) * 9).to(dtype), torch.randint(1, width, (9,))
    logits[0, 0], logits[1, 0], logits[2, -1], logits[3] = -torch.inf, torch.inf, torch.nan, 3e4
    logits[4, target[4]], target[5] = -500, -100
    for weight in (None, torch.rand(width)):
        exact = logits.double().requires_grad_()
        losses = F.cross_entropy(
            exact, target, None if weight is None else weight.double(), reduction="none"
        )
        losses.sum().backward()
        found = Kernels().operation("cross_entropy").forward(logits, target, weight, -100)
        expected = losses.float(), exact.grad.to(dtype)
        torch.testing.assert_close(found[0], expected[0], rtol=1e-6, atol=1e-6, equal_nan=True)
        torch.testing.assert_close(found[1], expected[1], equal_nan=True)


@pytest.mark.parametrize("wrong", [-1, 7])
def test_a_target_out_of_range_is_refused(kernels, wrong):
    forward = Kernels().operation("cross_entropy").forward
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        forward(torch.zeros(2, 7), torch.tensor([0, wrong]), None, -100)
