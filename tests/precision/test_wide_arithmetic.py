"""16-bit storage with fp32 arithmetic, for CPUs that have no 16-bit matrix unit."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact_and_reported, compute_dtype, prepare, python, relative_error
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from halfstep import internals
from halfstep.ops import wide

CASES = {
    "linear": (F.linear, [(2, 5, 300), (7, 300), (7,)]),
    "addmm": (torch.addmm, [(7,), (5, 300), (300, 7)]),
    "transposed matmul": (lambda a, b: a @ b.t(), [(5, 300), (7, 300)]),
    "matmul": (torch.matmul, [(300,), (300, 7)]),
    "broadcast matmul": (torch.matmul, [(2, 1, 5, 30), (3, 30, 4)]),
    "convolution": (F.conv2d, [(5, 6, 9, 9), (4, 6, 3, 3), (4,)]),
    "unbatched convolution": (F.conv1d, [(6, 9), (4, 6, 3)]),
    "transposed convolution": (
        lambda x, w, b: F.conv_transpose1d(x, w, bias=b, stride=2, groups=2),
        [(5, 6, 9), (6, 2, 3), (4,)],
    ),
    "attention": (F.scaled_dot_product_attention, [(2, 2, 9, 8)] * 3),
    "long attention": (F.scaled_dot_product_attention, [(2, 2, 20, 8)] * 3),
}


def wide_run(stored, monkeypatch, ours):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    monkeypatch.setattr(internals, "cpu_suits_our_kernels", lambda: ours)
    return prepare(nn.Identity(), None, stored)


@pytest.fixture
def by_torch(stored, monkeypatch):
    """On a CPU that our kernels do not suit."""
    return wide_run(stored, monkeypatch, ours=False).autocast


@pytest.fixture
def by_kernel(stored, monkeypatch):
    return wide_run(stored, monkeypatch, ours=True)


@pytest.fixture(params=["whole", "in tiles", "our kernel"])
def policy(request, stored, monkeypatch):
    if request.param == "in tiles":
        monkeypatch.setattr(wide, "TILE", 900)
        monkeypatch.setattr(wide, "samples_in_a_piece", lambda *_: 2)
    return wide_run(stored, monkeypatch, request.param == "our kernel").autocast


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
        if func.namespace == "halfstep":
            self.multiplied.add("by our kernel")
        elif any(word in func.__name__ for word in ("mm", "mv", "convolution", "attention")):
            self.multiplied.add(args[0].dtype)
        if func is torch.ops.aten._to_copy.default and result.dtype is torch.float32:
            self.made.append((weakref.ref(result.untyped_storage()), result.numel()))
        return result


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_results_and_gradients_are_rounded_once(name, stored, policy):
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
@pytest.mark.sampled
def test_nothing_is_multiplied_in_16_bits(name, stored, policy):
    given = operands(name, stored)
    with Watch() as watch:
        with policy():
            result = CASES[name][0](*given)
        result.sum().backward()
    assert watch.multiplied in ({torch.float32}, {"by our kernel"})


@pytest.mark.parametrize("name", ["linear", "transposed matmul", "convolution", "attention"])
def test_widened_copies_are_not_kept_for_backward(name, stored, by_torch):
    given = operands(name, stored)
    with Watch() as watch, by_torch():
        result = CASES[name][0](*given)
    assert result.grad_fn is not None
    assert len(watch.made) >= len(given)
    assert [size for storage, size in watch.made if storage() is not None] == []


def test_a_large_weight_is_never_widened_whole(stored, by_torch):
    weight = torch.ones(wide.TILE // 64 + 5, 64, dtype=compute_dtype(stored), requires_grad=True)
    with Watch() as watch:
        with by_torch():
            result = F.linear(torch.ones(2, 64), weight)
        result.sum().backward()
    assert (result == 64).all()
    assert (weight.grad == 2).all()
    assert max(size for _, size in watch.made) <= wide.TILE


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_batch_is_convolved_in_pieces(layout, stored, by_torch):
    images = torch.ones(128 * torch.get_num_threads() + 1, 8, 64, 64, dtype=compute_dtype(stored))
    weight = torch.ones(8, 8, 1, 1, dtype=images.dtype, requires_grad=True)
    with Watch() as watch:
        with by_torch():
            result = F.conv2d(images.contiguous(memory_format=layout), weight)
        assert [size for storage, size in watch.made if storage() is not None] == []
        result.backward(torch.full_like(result, 2**-12))
    assert result.is_contiguous(memory_format=layout) and (result == 8).all()
    assert (weight.grad == torch.tensor(len(images)).to(weight.dtype)).all()
    assert max(size for _, size in watch.made) <= images.numel() / 4


@pytest.mark.parametrize("name", ["linear", "broadcast matmul", "convolution"])
def test_double_backward(name, stored, policy):
    def penalty_gradient(result, given):
        (inner,) = torch.autograd.grad((result / 16).sin().sum(), given[0], create_graph=True)
        return torch.autograd.grad(inner.double().square().sum(), given[:2])

    function, given = CASES[name][0], operands(name, stored)
    exact = [tensor.detach().double().requires_grad_() for tensor in given]
    with policy():
        result = function(*given)
    found = penalty_gradient(result.float(), given)
    assert relative_error(found, penalty_gradient(function(*exact), exact)) < 0.02


def test_an_edit_before_backward_is_refused(stored, policy):
    given = operands("linear", stored)
    with policy():
        result = F.linear(*given)
    given[1].detach().add_(1)
    with pytest.raises(RuntimeError, match=r"inplace"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("function", "shapes", "route"),
    [
        (lambda x, w, b: F.linear(x, bias=b, weight=w), [(4, 6), (3, 6), (3,)], "halfstep's"),
        (lambda x, w: F.linear(input=x, weight=w), [(6,), (3, 6)], "halfstep's"),
        (lambda x, w: F.linear(x.transpose(0, 1), w), [(2, 4, 6), (3, 6)], "halfstep's"),
        (lambda x: x @ x, [(6, 6)], "halfstep's"),
        (torch.mm, [(4, 6), (6, 3)], "halfstep's"),
        (torch.linalg.matmul, [(2, 4, 6), (6, 3)], "halfstep's"),
        (lambda a, b: a.__rmatmul__(b), [(6, 6), (6, 6)], "torch's (not by one matrix"),
        (lambda *t: torch.addmm(*t, beta=2), [(3,), (4, 6), (6, 3)], "torch's (not by one matrix"),
        (torch.matmul, [(4, 6), (6,)], "torch's (not by one matrix"),
        (torch.addmm, [(3, 1), (3, 6), (6, 3)], "torch's (unusual shapes"),
        (F.linear, [(4, 6), (3, 6), (1,)], "torch's (unusual shapes"),
        (F.linear, [(4, 6), (6,)], "torch's (unusual shapes"),
        (F.linear, [(0, 6), (3, 6), (3,)], "torch's (nothing to sum"),
        (F.linear, [(4, 0), (3, 0), (3,)], "torch's (nothing to sum"),
        (lambda x, w: F.linear(x.double(), w.double()), [(4, 6), (3, 6)], "torch's (not dense"),
    ],
)
def test_each_spelling_is_right_and_reported(function, shapes, route, by_kernel):
    given = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in shapes]
    assert_exact_and_reported(function, given, 2, by_kernel, f"wide product: {route}")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(F.linear, [(4, 5), (3, 6)]), (torch.mm, [(2, 4, 6), (6, 3)]), (F.linear, [(), (3, 6)])],
)
def test_wrong_shapes_get_torchs_error(function, shapes, by_kernel):
    with by_kernel.autocast(), pytest.raises(RuntimeError, match=r"multiplied|matrix|at least 1D"):
        function(*map(torch.ones, shapes))


def test_a_last_sample_changes_no_convolutions_layout(stored, by_torch):
    volumes, weight = torch.randn(33, 8, 16, 16, 16), torch.randn(8, 8, 3, 3, 3)
    volumes = volumes.contiguous(memory_format=torch.channels_last_3d)
    with by_torch():
        result = F.conv3d(volumes, weight)
    assert result.stride() == F.conv3d(volumes, weight).stride()


def test_only_a_true_outer_product_stays_in_fp32(stored, by_torch):
    column, row = torch.ones(5, 1), torch.ones(1, 5)
    with by_torch():
        assert column.__rmatmul__(row).dtype is (row @ column).dtype is compute_dtype(stored)
        assert row.__rmatmul__(column).dtype is (column @ row).dtype is torch.float32


@pytest.mark.parametrize("name", ["linear", "long attention"])
def test_a_freed_storage_is_an_error(name, stored, by_kernel):
    function, given = CASES[name][0], operands(name, stored)
    with by_kernel.autocast():
        loss = function(*given).sum()
        given[1].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="has been freed"):
            function(*given)
    with pytest.raises(RuntimeError, match="has been freed"):
        loss.backward()


@pytest.mark.parametrize("name", ["linear", "long attention"])
def test_hooks_may_hand_back_another_dtype(name, stored, by_kernel):
    given, found = operands(name, stored), []
    for unpack in (torch.clone, torch.Tensor.float):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack), by_kernel.autocast():
            result = CASES[name][0](*given)
        found.append(torch.autograd.grad(result, given, result.detach().cos()))
    assert relative_error(*found) < 2**-8


def test_the_input_of_a_frozen_layer_is_not_kept(stored, by_kernel):
    source, weight, bias = operands("linear", stored)
    hidden = source + 1
    memory = weakref.ref(hidden.untyped_storage())
    with by_kernel.autocast():
        result = F.linear(hidden, weight.detach(), bias)
    del hidden
    assert memory() is None
    result.sum().backward()
    assert (bias.grad == 10).all()


def test_a_weight_that_is_replaced_before_backward_is_not_misread(stored, by_kernel):
    source, weight, _ = operands("linear", stored)
    with by_kernel.autocast():
        loss = F.linear(source, weight).sum()
    (expected,) = torch.autograd.grad(loss, source, retain_graph=True)
    weight.data = weight.data.float()
    assert relative_error(torch.autograd.grad(loss, source, retain_graph=True)[0], expected) < 1e-3
    weight.data = weight.data[:3].to(source.dtype)
    with pytest.raises(RuntimeError, match="Do not assign"):
        torch.autograd.grad(loss, source)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_transforms_and_traces_of_a_linear_layer(stored, by_kernel):
    def run(x):
        with by_kernel.autocast():
            return F.linear(x, weight)

    x, weight = torch.randn(6), torch.randn(3, 6).to(compute_dtype(stored))
    assert torch.equal(torch.autograd.functional.jacobian(run, x, vectorize=True), weight)
    assert torch.equal(torch.func.jacrev(run)(x), weight)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, torch.eye(6)[2]))).tangent
    assert torch.equal(tangent, weight[:, 2])
    if hasattr(torch.jit, "trace"):  # torch 2.16 has dropped it
        traced = torch.jit.trace(run, x, check_trace=False)
        assert torch.equal(traced(torch.eye(6)[1]), weight[:, 1])


def test_torch_counts_the_same_flops_on_our_kernel(stored, by_kernel):
    given, counts = operands("linear", stored), []
    for context in (torch.enable_grad, by_kernel.autocast):
        with FlopCounterMode(display=False) as counter, context():
            F.linear(*given).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [3 * 2 * 10 * 300 * 7] * 2


@pytest.mark.slow
def test_flops_are_counted_in_a_new_process():
    """Where no other test has defined an operator first."""
    program = """
        import torch, halfstep
        from torch.utils.flop_counter import FlopCounterMode

        halfstep.prepare(torch.nn.Linear(1, 1), None, precision="bf16")
        with FlopCounterMode(display=False) as counter:
            torch.ops.halfstep.linear.default(torch.ones(10, 300), torch.ones(7, 300), None)
        assert counter.get_total_flops() == 2 * 10 * 300 * 7
    """
    python(program)
