"""The tape calls some operators through torch's Python functions, which must do the same."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep
from halfstep.memory.bindings import BINDINGS


def every_operator(x, w):
    y = (x.transpose(0, 1) @ w.t()).permute(1, 0, 2).clone(memory_format=torch.contiguous_format)
    y = nn.functional.linear(y, w, w[0]) + torch.addmm(w, w, w, beta=2, alpha=0.5).mm(w).mean(0)
    y = torch.bmm(y, w.unsqueeze(0).expand(2, -1, -1)).clone().add(x, alpha=3) - 2
    y = (1 - y.relu().pow(2) / 3).tanh() * (-y).sigmoid().rsqrt().mean(-1, True, dtype=torch.double)
    y = nn.functional.gelu(y, approximate="tanh") / nn.functional.silu(y.float()).sigmoid()
    return torch.where(y > 0, 0.5, y.to(y.device, torch.half)) * (torch.arange(4) * 2.0 + True)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_binding_gives_what_its_operator_gives(dtype):
    with Operators() as seen:
        every_operator(torch.randn(2, 3, 4, dtype=dtype), torch.randn(4, 4, dtype=dtype))
        torch.ops.aten._to_copy(2.0, dtype=dtype)
    calls = [call for call in seen.calls if str(call[0]) in BINDINGS]
    assert {str(func) for func, _, _ in calls} == set(BINDINGS)
    for func, args, kwargs in calls:
        found, expected = BINDINGS[str(func)](*args, **kwargs), func(*args, **kwargs)
        torch.testing.assert_close(
            found, expected, rtol=0, atol=0, check_stride=True, equal_nan=True
        )
        if isinstance(args[0], torch.Tensor):
            given = args[0].untyped_storage()
            assert (found.untyped_storage() is given) == (expected.untyped_storage() is given)


class Block(nn.Linear):
    def forward(self, x):
        return every_operator(x, self.weight)


def test_a_dispatch_mode_around_a_region_sees_the_operators_themselves():
    block, x, names = Block(4, 4), torch.randn(2, 3, 4), []
    for _ in range(2):
        with Operators() as seen:
            block(x)
        names.append([func for func, _, _ in seen.calls if "detach" not in str(func)])
        halfstep.recompute(block)
    assert names[0] == names[1]


def test_a_function_mode_is_not_shown_the_bindings():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Scripted(nn.Module):  # TorchScript reaches the dispatcher with the mode still on
        def forward(self, x):
            return unit.square(x)

    seen, unit = [], torch.jit.CompilationUnit("def square(x):\n  return x * x\n")
    region, x = halfstep.recompute(Scripted()), torch.randn(3, requires_grad=True)
    with Functions():
        region(x)
    assert torch.mul not in seen
