"""What the one table does to single operations."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    Calls,
    assert_learns_like_fp32,
    compute_dtype,
    prepare,
    probe,
    relative_error,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.precision import table

IN_16_BITS = {
    "linear": lambda x: F.linear(x, x),
    "linear by keyword": lambda x: F.linear(input=x, weight=x),
    "operator": lambda x: x @ x,
    "matmul by keyword": lambda x: torch.matmul(input=x, other=x),
    "bmm": lambda x: x[None].bmm(x[None]),
    "addmm": lambda x: torch.addmm(x, x, x, beta=0.5),
    "einsum": lambda x: torch.einsum("ij,jk->ik", x, x),
    "einsum of a list": lambda x: torch.einsum("ij,jk", [x, x]),
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "multi_dot": lambda x: torch.linalg.multi_dot([x, x, x]),
    "conv1d": lambda x: F.conv1d(x[None], x[..., None]),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x[None, None], x[None, None]),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
    "masked attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], x),
}
IN_FP32 = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: torch.mean(x, 0),
    "exp": torch.exp,
    "power": lambda x: x**2,
    "reversed power": lambda x: 2**x,
    "cumsum": lambda x: x.cumsum(0),
    "softmax": lambda x: F.softmax(x, -1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "norm": torch.linalg.vector_norm,
    "cross_entropy": lambda x: F.cross_entropy(x, torch.arange(4)),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x, x),
    "inverse": torch.linalg.inv,
    "fft": lambda x: torch.fft.rfft(x).abs(),
}


@pytest.mark.parametrize("name", IN_16_BITS)
def test_matrix_work_runs_in_16_bits(name, stored, arithmetic):
    x = torch.rand(4, 4)
    with prepare(nn.Identity(), None, stored).autocast():
        found = IN_16_BITS[name](x)
    assert found.dtype is compute_dtype(stored)
    assert relative_error(found, IN_16_BITS[name](x)) < 0.01


@pytest.mark.parametrize("name", IN_FP32)
def test_sums_and_exponentials_run_in_fp32(name, stored):
    x = torch.rand(4, 4).to(compute_dtype(stored))
    with prepare(nn.Identity(), None, stored).autocast():
        found = IN_FP32[name](x)
    torch.testing.assert_close(found, IN_FP32[name](x.float()), rtol=0, atol=0)


ROW = torch.stack([torch.zeros(1000).long(), torch.arange(1000)])


def constant(x):
    return torch.sparse_coo_tensor(ROW, x.detach())


LONG_SUMS = {
    "fold": lambda x: F.fold(x[:1].expand(1, 625, 625), 49, 25),
    "addbmm": lambda x: torch.addbmm(x[:1], x.view(-1, 1, 1), x.view(-1, 1, 1)),
    "addbmm_": lambda x: x[:1, None].clone().addbmm_(x.view(-1, 1, 1), x.view(-1, 1, 1)),
    "bilinear": lambda x: F.bilinear(x[None, :1], x[None, :1], x.view(-1, 1, 1)),
    "conv_tbc": lambda x: F.conv_tbc(x.view(-1, 1, 1), x.view(-1, 1, 1), x[:1]),
    "histc": lambda x: x.detach().repeat(70).histc(4, 0, 2) * x[0],
    "histogram": lambda x: x.detach().repeat(70).histogram(4).hist * x[0],
    "sparse product": lambda x: torch.sparse_coo_tensor(ROW, x) @ x[:, None],
    "sparse duplicates": lambda x: torch.sparse_coo_tensor(ROW * 0, x).to_dense(),
    "sparse softmax": lambda x: x * torch.sparse.softmax(constant(x), 1).to_dense(),
    "sparse sum": lambda x: torch.sparse.sum(x.repeat(70, 1).to_sparse(), 1).to_dense(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("operation", LONG_SUMS.values(), ids=LONG_SUMS)
def test_a_long_sum_of_ones_does_not_stall(operation, arithmetic):
    x, wide = (
        torch.ones(1000, dtype=d, requires_grad=True) for d in (torch.bfloat16, torch.double)
    )
    with prepare(nn.Identity(), None, "bf16").autocast():
        found = operation(x)
    (found.float().sum() + (expected := operation(wide)).sum()).backward()
    assert relative_error(found, expected) < 2**-7 and relative_error(x.grad, wide.grad) < 2**-6


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.distributions.Gamma(x, 1.0).rsample(),
        lambda x: torch.distributions.Beta(x, x).rsample(),
    ],
)
def test_draws_are_those_of_fp32(draw, stored):
    def drawn(dtype):
        torch.manual_seed(0)
        return draw(torch.full((500,), 2.0, dtype=dtype))

    with prepare(nn.Identity(), None, stored).autocast():
        found = drawn(compute_dtype(stored))
    assert torch.equal(found, drawn(torch.float32))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_shares_values_that_do_not_learn():
    values = torch.zeros(1000).bfloat16()
    with prepare(nn.Identity(), None, "bf16").autocast():
        matrix = constant(values)
    values.fill_(1)
    assert matrix.to_dense().eq(1).all()


FEW_WINDOWS = {
    "fold": lambda x: F.fold(x.view(1, 4, 16), 8, 2, stride=2),
    "one window": lambda x: F.avg_pool2d(x, 8, stride=1),
    "side by side": lambda x: F.max_pool2d(x, (2, 2)),
    "shrinking": lambda x: F.adaptive_avg_pool2d(x, np.array([4, 4])),
    "a norm without weights": torch.autocast("cpu", enabled=False)(lambda x: F.layer_norm(x, [8])),
}


@pytest.mark.parametrize("operation", FEW_WINDOWS.values(), ids=FEW_WINDOWS)
def test_what_sums_few_terms_gets_no_fp32_copy(operation):
    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.update(each.dtype for each in args if getattr(each, "ndim", 0) > 2)
            return func(*args, **kwargs or {})

    seen, model = set(), Calls(None, w=torch.randn(1, 1, 8, 8))
    run = with_sgd(model, "bf16")
    with Dtypes():
        with run.autocast():
            output = operation(model.w)
        run.backward(output.flatten()[0])
    assert seen - {torch.long} == {torch.bfloat16}


def test_a_few_keys_get_the_gradients_of_many_queries(arithmetic):
    torch.manual_seed(0)
    query, key = torch.randn(1, 16, 8192, 8), torch.randn(1, 1, 20, 8)

    def attend(model):
        return F.scaled_dot_product_attention(query, key, model.value, enable_gqa=True)

    model = Calls(attend, value=torch.randn(1, 1, 20, 8))
    assert_learns_like_fp32(model, lambda m: m().sum(), "bf16", 0.2)


def test_results_beyond_fp16_stay_finite():
    with prepare(nn.Identity(), None, "fp16").autocast():
        assert torch.full((1000,), 100.0).half().sum() == 100000
        assert torch.tensor(12.0).half().exp() == torch.tensor(12.0).exp()
        assert torch.ones(1).half().masked_fill(torch.tensor([True]), -1e9) == -65504


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64])
def test_other_dtypes_are_left_alone(dtype, narrow, arithmetic):
    x = (torch.rand(3, 3) * 9).to(dtype)
    with prepare(nn.Identity(), None, narrow).autocast():
        found = x @ x
    torch.testing.assert_close(found, x @ x, rtol=0, atol=0)


def test_inputs_reach_forward_unrounded(narrow):
    model = Calls(lambda m, t: (t + 0, m.layer(t)), layer=nn.Linear(2, 2))
    with_sgd(model, narrow)
    assert model(torch.tensor([750.0, 4999.0]))[0].tolist() == [750, 4999]


@pytest.mark.parametrize(
    "angles",
    [
        torch.outer,
        lambda p, f: p[:, None] @ f[None],
        lambda p, f: torch.einsum("i,j->ij", p, f),
        lambda p, f: p[:, None] * f,
    ],
    ids=["outer", "matmul", "einsum", "broadcast"],
)
def test_rotary_tables_keep_their_bits(angles, narrow, arithmetic):
    model = Calls(lambda m, positions: angles(positions, m.frequencies).cos())
    model.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, 32))
    expected = model(torch.arange(4096.0))
    prepare(model, None, narrow)
    assert torch.equal(model(torch.arange(4096.0)), expected)


@pytest.mark.parametrize("value", [0.6 + 0.8j, 1.001, 12345, True])
def test_buffers_keep_dtype_and_value(value, narrow):
    model = nn.Linear(2, 2)
    model.register_buffer("kept", torch.tensor(value))
    with_sgd(model, narrow)
    torch.testing.assert_close(model.kept, torch.tensor(value), rtol=0, atol=0)


LOOKUPS = {
    "embedding": lambda w, i: F.embedding(i, w),
    "embedding by keyword": lambda w, i: F.embedding(input=i, weight=w, padding_idx=0),
    "sparse embedding": lambda w, i: F.embedding(i, w, sparse=True),
    "bag": lambda w, i: F.embedding_bag(i[None], w, mode="sum"),
    "index": lambda w, i: w[i],
    "negative index": lambda w, i: w[i - len(w)],
    "index and slice": lambda w, i: w[i, :],
    "list": lambda w, i: w[i.tolist()],
    "index_select": lambda w, i: w.index_select(0, i),
    "gather": lambda w, i: w.gather(0, i[:, None].expand(-1, 2)),
}


@pytest.mark.parametrize("rows", [3, 600_000])
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.sampled
def test_a_row_seen_3000_times_has_gradient_3000(name, rows, stored):
    model = Calls(lambda m, index: LOOKUPS[name](m.w, index).sum(), w=torch.ones(rows, 2))
    run = with_sgd(model, stored)
    grad = true_gradients(run, model, model(torch.ones(3000, dtype=torch.long)))["w"]
    assert grad[1].tolist() == pytest.approx([3000, 3000], rel=2**-8)
    assert grad.count_nonzero() == 2


@pytest.mark.parametrize(
    "add",
    [
        lambda total, i, ones: total.index_add(0, i, ones),
        lambda total, i, ones: total.index_add_(0, i, ones),
        lambda total, i, ones: total.scatter_add_(0, i, ones),
        lambda total, i, ones: total.index_put_((i,), ones, accumulate=True),
        lambda total, i, ones: total.scatter_reduce(0, i, ones, "sum"),
    ],
)
def test_indexed_sums_keep_growing(add, stored):
    ones = torch.ones(3000, dtype=compute_dtype(stored))
    with prepare(nn.Identity(), None, stored).autocast():
        total = add(ones.new_zeros(1), torch.zeros(3000, dtype=torch.long), ones)
    assert total.item() == pytest.approx(3000, rel=2**-8)


def written(target, value):
    target = target.clone()
    target[torch.arange(2)] = value[:2]
    return target


MIXTURES = {
    "cat": lambda h, x: torch.cat([h, x]),
    "where": lambda h, x: torch.where(x > 0, h, x),
    "lerp": lambda h, x: torch.lerp(h, x, 0.5),
    "setitem into 16 bits": written,
    "setitem into fp32": lambda h, x: written(x, h),
    "index_add": lambda h, x: x.index_add(0, torch.arange(4), h),
    "dot": lambda h, x: h[0].dot(x[0]),
    "cdist": torch.cdist,
    "prelu": lambda h, x: F.prelu(h, x[0]),
    "sparse product": lambda h, x: torch.sparse.mm(x.to_sparse(), h),
    "sparse operator": lambda h, x: x.to_sparse() @ h,
}


@pytest.mark.parametrize("name", MIXTURES)
def test_code_written_for_fp32_may_mix_dtypes(name, stored, arithmetic):
    model = Calls(lambda m, x: MIXTURES[name](m.layer(x), x), layer=nn.Linear(4, 4))
    x = torch.randn(4, 4)
    assert_learns_like_fp32(model, lambda m: probe(m(x)), stored)


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, groups=2, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, stride=2),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm(6),
    "rms norm": lambda: nn.RMSNorm(6),
    "prelu": nn.PReLU,
    "upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "pool": lambda: nn.AdaptiveAvgPool2d(2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "spectral norm by hook": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(6, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled
def test_layers_learn_and_keep_statistics_as_in_fp32(name, narrow, arithmetic):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), LAYERS[name]())
    x = torch.randn(5, 3, 6, 6)
    _, plain = assert_learns_like_fp32(model, lambda m: probe(m(x)), narrow, slack=2)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()), rtol=0.02, atol=0.01)


LARGE = {
    "layer_norm": lambda h: F.layer_norm(h, (256,)),
    "log_softmax": lambda h: h.log_softmax(-1),
    "index_select": lambda h: h.index_select(0, torch.arange(256) // 2),
    "index_add_": lambda h: h.clone().index_add_(0, torch.arange(256) // 2, h),
    "scatter_reduce_": lambda h: (h * 2).scatter_reduce_(
        0, torch.zeros(1, 256).long(), h[1:2], "prod"
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_inputs_of_fp32_operations(name, stored):
    model = Calls(lambda m: LARGE[name](m.w), w=torch.randn(256, 256))
    assert_learns_like_fp32(model, lambda m: probe(m()), stored)


def test_torch_func_gives_per_sample_gradients(narrow, arithmetic):
    def per_sample(model):
        def loss(weights, tokens):
            return torch.func.functional_call(model, weights, tokens).square().sum()

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, torch.arange(6).view(3, 2))

    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4))
    expected = per_sample(model)
    with_sgd(model, narrow)
    assert relative_error(per_sample(model), expected) < 0.03


def test_no_function_stands_in_two_rows_of_the_table():
    """Two names can be one function to a dictionary, as `torch.spmm` and `torch.mm` are."""
    rows = {}
    for title, names in vars(table).items():
        for name in names if isinstance(names, tuple) and title[0] != "_" else ():
            for function in table.spellings(name):
                assert rows.setdefault(function, title) == title, name
    assert rows[torch.mm] == "PRODUCTS"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(8, 8), (3, 5, 8)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1), (3, 2, 4, 6, 6)),
        (lambda: nn.ConvTranspose1d(4, 6, 16, 8, 4), (3, 2, 4, 6)),
        (
            lambda: Calls(lambda m, x: (x @ m.weight).softmax(-1) @ x, weight=torch.randn(8, 8)),
            (3, 8, 8),
        ),
    ],
)
def test_a_layer_under_vmap_has_fp64s_gradients(layer, shape, arithmetic):
    model = Calls(lambda m, x: torch.vmap(m.layer)(x), layer=layer())
    exact, inputs = copy.deepcopy(model).double(), torch.randn(shape, requires_grad=True)
    prepare(model, None, "bf16-mixed")
    found, expected = (
        torch.autograd.grad(each(x).square().sum(), [inputs, *each.parameters()])
        for each, x in ((model, inputs), (exact, inputs.double()))
    )
    assert relative_error(found, expected) < 0.03
