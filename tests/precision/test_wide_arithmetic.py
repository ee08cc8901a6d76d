"""16-bit storage with fp32 arithmetic, for CPUs that have no 16-bit matrix unit."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from support import compute_dtype, prepare, relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.ops import wide

CASES = {
    "linear": (F.linear, [(2, 5, 300), (7, 300), (7,)]),
    "transposed matmul": (lambda a, b: a @ b.t(), [(5, 300), (7, 300)]),
    "matmul": (torch.matmul, [(300,), (300, 7)]),
    "broadcast matmul": (torch.matmul, [(2, 1, 5, 30), (3, 30, 4)]),
    "convolution": (F.conv2d, [(2, 6, 9, 9), (4, 6, 3, 3), (4,)]),
    "attention": (F.scaled_dot_product_attention, [(2, 2, 9, 8)] * 3),
}


@pytest.fixture
def policy(stored, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    return prepare(nn.Identity(), None, stored).autocast


@pytest.fixture(params=["whole", "in tiles"])
def tiles(request, monkeypatch):
    if request.param == "in tiles":
        monkeypatch.setattr(wide, "TILE", 900)


def operands(name, stored):
    return [
        torch.randn(shape).to(compute_dtype(stored)).requires_grad_() for shape in CASES[name][1]
    ]


class Watch(TorchDispatchMode):
    """Notes the dtypes that are multiplied, and the fp32 memory that is made."""

    def __init__(self):
        super().__init__()
        self.multiplied, self.made = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(word in func.__name__ for word in ("mm", "mv", "convolution", "attention")):
            self.multiplied.add(args[0].dtype)
        if func is torch.ops.aten._to_copy.default and result.dtype is torch.float32:
            self.made.append((weakref.ref(result.untyped_storage()), result.numel()))
        return result


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_rounded_once(name, stored, policy, tiles):
    function, given = CASES[name][0], operands(name, stored)
    exact = [tensor.detach().double().requires_grad_() for tensor in given]
    with policy():
        result = function(*given)
    upstream, expected = torch.randn_like(result), function(*exact)
    found = [result, *torch.autograd.grad(result, given, upstream)]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype is compute_dtype(stored)
        half_a_step = torch.finfo(ours.dtype).eps / 2
        torch.testing.assert_close(ours.double(), theirs, rtol=half_a_step, atol=5e-5)


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_multiplied_in_16_bits(name, stored, policy, tiles):
    given = operands(name, stored)
    with Watch() as watch:
        with policy():
            result = CASES[name][0](*given)
        result.sum().backward()
    assert watch.multiplied == {torch.float32}


@pytest.mark.parametrize("name", ["linear", "transposed matmul", "convolution", "attention"])
def test_widened_copies_are_not_kept_for_backward(name, stored, policy):
    given = operands(name, stored)
    with Watch() as watch, policy():
        result = CASES[name][0](*given)
    assert result.grad_fn is not None
    assert len(watch.made) >= len(given)
    assert [size for storage, size in watch.made if storage() is not None] == []


def test_a_large_weight_is_never_widened_whole(stored, policy):
    weight = torch.ones(wide.TILE // 64 + 5, 64, dtype=compute_dtype(stored), requires_grad=True)
    with Watch() as watch:
        with policy():
            result = F.linear(torch.ones(2, 64), weight)
        result.sum().backward()
    assert (result == 64).all()
    assert (weight.grad == 2).all()
    assert max(size for _, size in watch.made) <= wide.TILE


@pytest.mark.parametrize("name", ["linear", "broadcast matmul", "convolution"])
def test_double_backward(name, stored, policy, tiles):
    def penalty_gradient(result, given):
        (inner,) = torch.autograd.grad((result / 16).sin().sum(), given[0], create_graph=True)
        return torch.autograd.grad(inner.double().square().sum(), given[:2])

    function, given = CASES[name][0], operands(name, stored)
    exact = [tensor.detach().double().requires_grad_() for tensor in given]
    with policy():
        result = function(*given)
    found = penalty_gradient(result.float(), given)
    assert relative_error(found, penalty_gradient(function(*exact), exact)) < 0.02


def test_an_edit_before_backward_is_refused(stored, policy, tiles):
    given = operands("linear", stored)
    with policy():
        result = F.linear(*given)
    given[1].detach().add_(1)
    with pytest.raises(RuntimeError, match=r"inplace"):
        result.sum().backward()
