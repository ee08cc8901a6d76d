"""Operations that run in fp32 must not make a 16-bit model larger than an fp32 one."""

import ctypes

import pytest
import torch
from memory.watching import Alive, allocator_peak
from support import prepare
from torch import nn
from torch.utils.checkpoint import checkpoint

ATTENTIONS = {
    "plain": lambda s, v: s.softmax(-1) @ v,
    "cast by the model": lambda s, v: torch.bmm(s.softmax(-1, dtype=torch.float).to(v.dtype), v),
    "widened by the model": lambda s, v: torch.matmul(s.float().softmax(-1).type_as(s), v),
    "einsum": lambda s, v: torch.einsum("bij,bjd->bid", s.softmax(-1), v),
    "exp": lambda s, v: s.exp() @ v,
}
REDUCTIONS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: torch.mean(x, dim=(1, -1), keepdim=True),
    "var": lambda x: x.var(1, unbiased=False),
    "norm": lambda x: x.norm(dim=-1),
    "matrix norm": lambda x: torch.linalg.norm(x, "fro", (0, 2)),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, 3, 1, True),
    "logsumexp": lambda x: torch.special.logsumexp(x, [0, 1]),
}


def operands():
    return [torch.randn(4, 128, n).bfloat16().requires_grad_() for n in (128, 4)]


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_holds_its_probabilities_once(name, arithmetic):
    scores, values = operands()
    policy = prepare(nn.Identity(), None, "bf16").autocast
    with policy():
        with Alive() as alive:
            found = ATTENTIONS[name](scores, values)
        assert 4 <= alive.now() / scores.numel() < 4.2
        expected = checkpoint(ATTENTIONS[name], scores, values, use_reentrant=False)
    slope = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(y, (scores, values), slope) for y in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.detach().zero_(),
        lambda p: p[:].data.zero_(),
        lambda p: setattr(p, "data", torch.zeros_like(p)),
        lambda p: p.detach().numpy().fill(0),
        lambda p: ctypes.memset(p.data_ptr(), 0, p.nbytes),
    ],
)
def test_probabilities_that_were_edited_are_not_made_again(edit):
    scores, values = operands()
    with prepare(nn.Identity(), None, "fp16").autocast():
        edit(weights := scores.softmax(-1).half())
        (weights @ values).sum().backward()
    assert not values.grad.any()


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_large_reduction_is_in_fp32_and_takes_no_more_than_that(name):
    narrow = torch.randn(3, 250, 200).bfloat16().requires_grad_()
    wide, results = narrow.detach().float().requires_grad_(), []

    def step(leaf):
        with policy():
            result = REDUCTIONS[name](leaf.clone())
        result.sum().backward()
        results.append(result.detach())

    policy = prepare(nn.Identity(), None, "bf16").autocast
    assert allocator_peak(lambda: step(narrow)) <= 1.02 * allocator_peak(lambda: step(wide))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(narrow.grad, wide.grad.bfloat16())


@pytest.mark.parametrize(
    "add",
    [
        lambda total, index, ones: total.put_(index, ones, accumulate=True),
        lambda total, index, ones: total.put_(index, ones, True),
        lambda total, index, ones: total.put(index, ones, True),
        lambda total, index, ones: total.scatter_(0, index, 1.0, reduce="add"),
        lambda total, index, ones: total.scatter(0, index, 1.0, reduce="add"),
    ],
)
def test_the_older_sums_by_index_do_not_stop_at_256(add):
    with prepare(nn.Identity(), None, "bf16").autocast():
        total = add(
            torch.zeros(2).bfloat16(), torch.zeros(1024).long(), torch.ones(1024).bfloat16()
        )
    assert total.tolist() == [1024, 0]
