"""Functions whose results or inputs 16 bits would destroy."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    Calls,
    assert_learns_like_fp32,
    assert_same,
    compute_dtype,
    gradients,
    prepare,
    probe,
    relative_error,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep

LARGE = 1 << 16
# Each is exact in fp32 at these values, which both 16-bit dtypes hold.
NEAR_A_LIMIT = {
    "bce": (9.0, lambda x: F.binary_cross_entropy(torch.sigmoid(x), torch.zeros(x.shape).to(x))),
    "log(1 - p)": (9.0, lambda x: (1 - F.sigmoid(x).view(-1)).log()),
    "expit": (9.0, lambda x: torch.log1p(-torch.special.expit(x))),
    "squashed gaussian": (5.0, lambda x: (1 - x.tanh() ** 2).log()),
    "bin of a normal": (3.0, lambda x: (torch.special.ndtr(x + 1) - torch.special.ndtr(x)).log()),
    "erf": (2.5, lambda x: (1 - x.erf()).log()),
    "erfc": (-2.5, lambda x: (2 - x.erfc()).log()),
    "softsign": (512.0, lambda x: (1 - F.softsign(x)).log()),
    "arctan": (512.0, lambda x: (torch.pi / 2 - x.arctan()).log()),
    "cos": (2.0**-5, lambda x: (1 - x.cos()).log()),
    "tanhshrink": (2.0**-4, lambda x: F.tanhshrink(x).log()),
}


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("name", NEAR_A_LIMIT)
@pytest.mark.sampled
def test_the_distance_from_a_limit_survives(name, size, stored):
    value, function = NEAR_A_LIMIT[name]
    exact = torch.full((size,), value, dtype=torch.float64, requires_grad=True)
    x = exact.detach().to(compute_dtype(stored)).requires_grad_()
    with prepare(nn.Identity(), None, stored).autocast():
        found = function(x)
    expected = function(exact)
    for result in (found, expected):
        (result.mean() * size).backward()
    assert relative_error(found, expected) < 0.01 and relative_error(x.grad, exact.grad) < 0.02


def test_every_special_function_is_as_accurate_as_in_fp32(stored):
    x = torch.tensor([0.03125, 0.5, 0.96875, 1.5, 14.0]).to(compute_dtype(stored))
    aliases = "arccos arcsin arccosh acosh arctanh atanh arctan i0 sinc lgamma erfc"
    functions = [getattr(torch.special, name) for name in torch.special.__all__ if name != "round"]
    functions += [
        getattr(owner, name) for name in aliases.split() for owner in (torch, torch.Tensor)
    ]
    run, checked = prepare(nn.Identity(), None, stored), 0
    for function in functions:
        for call in (lambda f, x: f(x), lambda f, x: f(x, x)):
            try:
                expected = call(function, x.float())
            except TypeError:
                continue
            with run.autocast():
                found = call(function, x)
            torch.testing.assert_close(found, expected, equal_nan=True, msg=function.__name__)
            checked += 1
    assert checked > 65


def saved_bytes(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


def edits_its_input(h):
    gate = h.sigmoid()
    return h.add_(1) * gate


USES = {
    "hidden": torch.tanh,
    "quick gelu": lambda h: h * torch.sigmoid(1.702 * h),
    "excite": lambda h: h * h[:1].sigmoid().view(1, -1).expand_as(h),
    "transposed": lambda h: (h.t().sigmoid() * h.t()).t(),
    "residual": lambda h: h + h.tanh(),
    "both": lambda h: h.tanh() * h.sigmoid(),
    "in place": lambda h: h.clone().mul_(h.sigmoid()),
    "edited": edits_its_input,
}


def around(use):
    def forward(m, x):
        between = use(m.first(x))
        m.seen = between.dtype
        return m.last(between)

    return Calls(forward, first=nn.Linear(8, 64), last=nn.Linear(64, 8))


@pytest.mark.parametrize("name", USES)
@pytest.mark.sampled
def test_gates_and_hidden_layers_take_no_more_memory(name, arithmetic):
    model, x = around(USES[name]), torch.randn(LARGE // 64, 8)
    stock = copy.deepcopy(model).bfloat16()
    assert_learns_like_fp32(model, lambda m: probe(m(x)), "bf16")
    assert saved_bytes(model, x) <= 1.01 * saved_bytes(stock, x.bfloat16())
    assert model.seen is (torch.float32 if name in ("hidden", "both") else torch.bfloat16)


@pytest.mark.parametrize("name", ["hidden", "quick gelu", "excite"])
def test_recomputing_changes_no_gradient(name):
    model, x = around(USES[name]), torch.randn(LARGE // 64, 8, requires_grad=True)
    run = with_sgd(model, "bf16")
    expected = true_gradients(run, model, probe(model(x)))
    for reentrant in (False, True):
        loss = probe(checkpoint(model, x, use_reentrant=reentrant))
        assert_same(true_gradients(run, model, loss), expected)
    halfstep.recompute(model)
    for _ in range(2):
        assert_same(true_gradients(run, model, probe(model(x))), expected)


@pytest.mark.parametrize("name", ["hidden", "quick gelu"])
def test_second_derivatives_and_torch_func(name):
    model, x = around(USES[name]), torch.randn(LARGE // 64, 8, requires_grad=True)
    plain = copy.deepcopy(model)

    def penalty(m):
        return torch.autograd.grad(probe(m(x)), x, create_graph=True)[0].square().sum()

    penalty(plain).backward()
    run = with_sgd(model, "bf16")
    assert relative_error(true_gradients(run, model, penalty(model)), gradients(plain)) < 0.04
    found, expected = (torch.func.grad(lambda x, m=m: probe(m(x)))(x) for m in (model, plain))
    assert relative_error(found, expected) < 0.04


def test_only_an_activation_that_a_layer_rounds_anyway_stays_in_16_bits():
    shared = nn.Sigmoid()
    layers = [nn.Linear(2, 2), nn.Tanh(), nn.Dropout(), nn.Linear(2, 2), shared, nn.Linear(2, 2)]
    model, seen = nn.Sequential(*layers, shared), []
    for module in (model[1], shared):
        module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    with prepare(model, None, "bf16").autocast():
        model(torch.ones(2))
    assert seen == [torch.bfloat16, torch.float32, torch.float32]


UNCURABLE = {
    "sigmoid_": (lambda m, h: h.sigmoid_(), "in place"),
    "tanh_": (lambda m, h: h.tanh_(), "in place"),
    "fourier": (lambda m, h: (h * 8).sin() + (h * 8).cos(), "angles"),
    "bce": (lambda m, h: F.binary_cross_entropy(h.sigmoid().to(h), 0 * h.detach()), "rounded to 1"),
}


@pytest.mark.parametrize("name", UNCURABLE)
def test_what_no_cast_cures_is_warned_of_once(name):
    function, words = UNCURABLE[name]
    model = Calls(lambda m, x: m.head(m.layer(x)), layer=nn.Linear(8, 8), head=Calls(function))
    run, x = with_sgd(halfstep.recompute(model), "bf16-mixed"), torch.randn(64, 8)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        model(x / 2)
        assert not told
        for _ in range(3):
            run.backward(model(x * 10).sum())
    assert len(told) == 1 and words in str(told[0].message) and "Policy(" in str(told[0].message)
    run.detach()
    prepare(model, None, halfstep.Policy("bf16", modules={"layer": "fp32"}))
    model(x * 10)


@pytest.mark.parametrize("factor", ["mask", "parameter"])
def test_a_masked_or_scaled_probability_keeps_its_loss_and_gradient(factor, narrow):
    def forward(model, x):
        z = model.layer(x)
        return z.sigmoid() * (torch.ones(4).type_as(z) if factor == "mask" else model.scale)

    model = Calls(forward, layer=nn.Linear(4, 4), scale=torch.ones(4))
    model.scale.requires_grad_(False)
    nn.init.constant_(model.layer.bias, 9.0)
    x = torch.rand(8, 4) / 10
    assert_learns_like_fp32(model, lambda m: -(1 - m(x)).log().mean(), narrow)


TABLES = {  # each with a size at which it is harmless, and one at which it is not
    "arange": (lambda n, dtype: torch.arange(n, dtype=dtype), 257, 2100),
    "linspace": (lambda n, dtype: torch.linspace(-1, 1, n, dtype=dtype), 64, 9000),
    "exp": (lambda n, dtype: (torch.arange(32).to(dtype) * -n).exp(), 0.25, 9.21 / 31),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_that_has_lost_its_values_is_warned_of_once(name, stored):
    make, harmless, harmful = TABLES[name]
    model = Calls(lambda m, size: make(size, m.w.dtype) * m.w, w=torch.ones(()))
    with_sgd(model, stored)
    model(harmless)
    with pytest.warns(UserWarning, match=f"16-bit rounding: {name} ") as told:
        model(harmful), model(harmful)
    assert len(told) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda gated, x: torch.meshgrid(x[0], gated[0], indexing="ij")[1],
        lambda gated, x: torch.cartesian_prod(x[0], gated[0]),
        lambda gated, x: F.grouped_mm(gated, x.view(2, 8, 8), offs=torch.tensor([8, 16]).int()),
    ],
    ids=["meshgrid", "cartesian_prod", "grouped_mm"],
)
def test_a_small_gated_matrix_meets_16_bit_operands(use):
    def loss(model):
        return probe(model(x))

    def forward(model, x):
        return use((hidden := model.layer(x)) * hidden.sigmoid(), hidden)

    x = torch.randn(16, 8)
    assert_learns_like_fp32(Calls(forward, layer=nn.Linear(8, 8)), loss, "bf16")
