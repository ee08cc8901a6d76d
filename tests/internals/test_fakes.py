"""What a plan assumes about torch's dispatcher."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F

from halfstep import internals
from halfstep.internals import fakes

aten = torch.ops.aten


class Notes(internals.TorchDispatchMode):
    for_halfstep = staticmethod(nullcontext)

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_only_the_mode_of_a_plan_stays_on_when_modes_are_disabled():
    x, plan, other = torch.ones(2), Notes(), Notes()
    with fakes.faking(plan), other:
        assert fakes.faking_mode() is plan
        with fakes.disable_dispatch_modes():
            x.neg()
        with fakes.without_dispatch():
            x.exp()
        x.sin()
    assert plan.seen == [aten.neg.default, aten.sin.default]
    assert other.seen == [aten.sin.default]
    assert fakes.faking_mode() is None


def test_a_meta_tensor_has_its_own_memory_only_in_a_plan():
    x = torch.ones(2, device="meta")
    with fakes.faking(Notes()):
        assert internals.has_own_memory(x)
    assert not internals.has_own_memory(x)


def test_every_way_to_a_python_number_is_one_operation():
    x = torch.ones((), dtype=torch.long)
    with Notes() as mode:
        x.item(), bool(x), float(x), range(x)
    assert mode.seen == [fakes.READ_SCALAR] * 4


def test_the_parts_of_a_composite_operation_reach_the_mode():
    assert fakes.is_composite(aten.linear.default) and not fakes.is_composite(aten.mm.default)
    assert not fakes.is_composite(aten.silu_backward.default)  # it has kernels as well as parts
    x = torch.ones(2, 2)
    with Notes() as mode:
        fakes.run_parts(aten.linear.default, (x, x), {})
    assert mode.seen == [aten.t.default, aten.mm.default]


def test_fused_attention_on_the_meta_device_saves_what_the_real_one_does():
    def saved(attend, device):
        query, key = (torch.ones(1, n, 32, 8, device=device, requires_grad=True) for n in (4, 2))
        out = attend(query, key)
        shapes = [each.shape for each in internals.saved_by(out.grad_fn) if each is not None]
        out.sum().backward()
        return shapes, key.grad.shape

    real = saved(lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), "cpu")
    assert saved(lambda q, k: fakes.fused_attention(q, k, k, None, False), "meta") == real


def test_torch_says_whether_it_would_fuse_attention():
    x = torch.ones(1, 2, 16, 8)
    assert fakes.attention_is_fused(x, x, x, None, dropout=0.0, grouped=False)
    assert not fakes.attention_is_fused(x, x, x, None, dropout=0.5, grouped=False)
