"""What `internals/modes.py` assumes about torch function modes and the dispatcher."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from halfstep import internals

aten = torch.ops.aten


class Functions(TorchFunctionMode):
    """Lists what it is handed."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Operators(internals.TorchDispatchMode):
    """Lists what it is handed."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def test_the_stack_of_function_modes_has_the_innermost_last():
    with Functions(), Functions() as inner, torch.device("cpu"):
        assert internals.top_function_mode(Functions) is inner
    assert internals.top_function_mode(Functions) is None


def test_the_stack_of_dispatch_modes_has_the_innermost_last():
    with Operators(), Operators() as inner:
        assert internals.top_dispatch_mode(Operators) is inner
        assert internals.has_dispatch_modes()
    assert internals.top_dispatch_mode(internals.TorchDispatchMode) is None
    assert not internals.has_dispatch_modes()


def test_each_guard_switches_off_its_own_kind_of_mode_for_a_while():
    x = torch.ones(1)
    with Functions() as functions, Operators() as operators:
        with internals.disable_function_modes():
            x.sin()
        with internals.disable_dispatch_modes():
            x.cos()
        x.exp()
    assert functions.seen == [torch.Tensor.cos, torch.Tensor.exp]
    assert operators.seen == [aten.sin.default, aten.exp.default]


def test_the_guard_against_autocast_keeps_its_dtype_and_puts_it_back():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.float16):
        with internals.disable_autocast():
            assert (x @ x).dtype is torch.float32
            assert torch.get_autocast_dtype("cpu") is torch.float16
        assert (x @ x).dtype is torch.float16


def test_attention_hands_itself_to_a_mode_only_through_has_torch_function():
    x, weight, out = torch.randn(3, 1, 4), torch.randn(12, 4), torch.randn(4, 4)
    args = (x, x, x, 4, 2, weight, None, None, None, False, 0.0, out, None)
    with Functions() as hidden:
        expected = F.multi_head_attention_forward(*args)
    with Functions() as shown:
        found = internals.see_through(F.multi_head_attention_forward)(*args)
    assert hidden.seen == [F.multi_head_attention_forward]
    assert F.linear in shown.seen and F.multi_head_attention_forward not in shown.seen
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("function", [torch.autograd.backward, torch.autograd.grad])
def test_backward_hands_itself_to_a_mode_only_through_has_torch_function(function):
    x, active = torch.ones(1, requires_grad=True), []
    loss = x.exp()
    loss.register_hook(lambda _: active.append(internals.top_function_mode(Functions)))
    with Functions() as mode:
        internals.see_through(function)(loss, inputs=[x])
    assert active == [mode]


def test_a_dispatch_mode_may_decline_the_guard_against_the_compiler():
    def dispatch(self, func, types, args=(), kwargs=None):
        return 2 * func(*args, **kwargs or {})

    quick = type("Quick", (internals.QuickDispatchMode,), {"__torch_dispatch__": dispatch})
    assert quick.__torch_dispatch__ is dispatch
    x = torch.ones(1)
    with quick():
        y = x.neg()
    assert y.tolist() == [-2]


def test_an_operator_passes_its_arguments_straight_on():
    call, x = internals.direct_call(aten.add.Tensor), torch.ones(1)
    assert call is not aten.add.Tensor
    with Operators() as mode:
        y = call(x, x, alpha=2)
    assert (y.tolist(), mode.seen) == ([3], [aten.add.Tensor])
    assert internals.direct_call(torch.add) is torch.add


def test_unfused_attention_is_the_math_back_end():
    named = {name: torch.randn(1, 2, 5, 8) for name in ("key", "value")}
    named |= {"query": torch.randn(1, 4, 3, 8), "attn_mask": torch.randn(3, 5), "dropout_p": 0.0}
    named |= {"is_causal": False, "scale": 0.3, "enable_gqa": True}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(**named)
    assert torch.equal(internals.unfused_attention(**named), expected)


def test_a_schema_says_what_an_operator_writes():
    schema = internals.schema(aten.add_.Tensor)
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    assert (schema.name, written) == ("aten::add_", ["self"])
