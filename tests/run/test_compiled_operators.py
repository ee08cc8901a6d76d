"""Our product and attention inside compiled graphs."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Calls, gradients, relative_error, true_gradients, with_sgd
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from halfstep.ops import compiled

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]


@pytest.fixture(autouse=True)
def _wide_and_fresh(monkeypatch, our_products):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    yield
    torch.compiler.reset()


class Block(nn.Module):
    """Grouped attention on slices of one projection, and products of all kinds."""

    def __init__(self, masked):
        super().__init__()
        self.masked = masked
        self.projection, self.frozen = nn.Linear(16, 32), nn.Linear(16, 16).requires_grad_(False)
        self.matrix, self.bias = nn.Parameter(torch.randn(16, 16) / 4), nn.Parameter(torch.ones(16))

    def forward(self, x):
        heads = self.projection(x).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        options = {"is_causal": True}
        if self.masked:
            seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu()
            options = {"attn_mask": seen, "scale": 0.3}
        y = F.scaled_dot_product_attention(*heads, enable_gqa=True, **options)
        y = self.frozen(y.transpose(1, 2).flatten(2)) @ self.matrix
        return x + torch.addmm(self.bias, F.gelu(y).flatten(0, 1), self.matrix).view_as(x)


def blocks():
    return nn.Sequential(Block(False), Block(True))


def operators_in(graphs):
    parts = (part for graph in graphs for part in graph.modules() if hasattr(part, "graph"))
    return [str(node.target) for part in parts for node in part.graph.nodes]


@pytest.mark.parametrize(
    ("backend", "precision", "memory"),
    [
        ("aot_eager", "bf16", "min"),
        ("eager", "fp16-mixed", None),
        pytest.param("inductor", "bf16", None, marks=pytest.mark.long),
        pytest.param("inductor", "bf16-mixed", "min", marks=pytest.mark.long),
    ],
)
def test_one_graph_has_them_for_all_shapes(backend, precision, memory):
    model, counter = blocks(), CompileCounterWithBackend(backend)
    exact = copy.deepcopy(model).double()
    run = with_sgd(model, precision, memory=memory)
    call = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for shape in ((3, 21, 16), (2, 5, 16), (5, 130, 16)):
        x = torch.randn(shape)
        exact.zero_grad()
        exact(x.double()).square().mean().backward()
        found = true_gradients(run, model, call(x).square().mean())
        assert relative_error(found, gradients(exact)) < 0.01
    assert counter.frame_count == 1
    names = [name.rpartition(".")[0] for name in operators_in(counter.graphs)]
    assert (names.count("halfstep.linear"), names.count("halfstep.attention")) == (8, 2)
    assert {"attention: halfstep's", "wide product: halfstep's"} <= set(run.report().operations)


def test_sizes_may_depend_on_data_and_be_zero():
    def forward(model, x):
        rows = model.layer(x[x[:, 0] > 0])[None, None]
        return F.scaled_dot_product_attention(rows, rows, rows).float().sum() + model.layer(x).sum()

    model, counter = Calls(forward, layer=nn.Linear(8, 8)), CompileCounterWithBackend("aot_eager")
    exact = copy.deepcopy(model)
    run, call = with_sgd(model, "bf16"), torch.compile(model, backend=counter, fullgraph=True)
    for chosen in (5, 1, 0):
        x = torch.randn(6, 8)
        x[:, 0] = torch.arange(6) < chosen
        exact.zero_grad()
        exact(x).backward()
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            assert relative_error(true_gradients(run, model, call(x)), gradients(exact)) < 0.01
    assert counter.frame_count == 1


@pytest.mark.sampled
@pytest.mark.parametrize("turned", [False, True])
def test_the_compiler_is_told_the_true_strides(turned, kernels):
    def leaf(*shape):
        tensor = torch.randn(shape).bfloat16()
        return (tensor.mT.contiguous().mT if turned else tensor).requires_grad_()

    check = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
    input, weight, d_out = leaf(2, 3, 4), leaf(5, 4), leaf(2, 3, 5).detach()
    check(compiled.linear, (input, weight, None))
    check(compiled._linear_backward, (d_out, input.detach(), weight.detach(), turned, True))
    for heads in (2, 4):
        query = leaf(2, 7, 4, 8).transpose(1, 2).detach()
        operands = query, *(leaf(2, heads, 9, 8).detach() for _ in range(2)), None
        check(compiled._attention, (*operands, True, None))
        out, stats = compiled._attention(*operands, True, None)
        check(compiled._attention_backward, (out, *operands, stats, True, None))


def test_second_derivatives_work_where_the_backend_has_them():
    model, x = Block(False), torch.randn(2, 20, 16, requires_grad=True)
    exact = copy.deepcopy(model)
    run = with_sgd(model, "bf16")

    def penalty(call):
        return torch.autograd.grad(call(x).square().sum(), x, create_graph=True)[0].square().mean()

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        penalty(exact).backward()
    found = true_gradients(run, model, penalty(torch.compile(model, backend="eager")))
    assert relative_error(found, gradients(exact)) < 0.02


def test_transforms_in_a_graph_get_stock_operations():
    model = Calls(lambda m, x: torch.vmap(m.layer)(x), layer=nn.Linear(4, 4))
    x, counter = torch.randn(3, 2, 4), CompileCounterWithBackend("aot_eager")
    expected = model(x)
    with_sgd(model, "bf16")
    found = torch.compile(model, backend=counter, fullgraph=True)(x)
    assert relative_error(found, expected) < 0.02
    assert not any("halfstep" in name for name in operators_in(counter.graphs))


def test_an_edited_operator_has_another_name_in_the_compilers_caches(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = set()
    for factor in (2, 3):
        (tmp_path / f"times_{factor}.py").write_text(
            "from halfstep.ops.compiling import define\n"
            "times = define('times', '(Tensor x) -> Tensor', lambda x: x + 0, lambda x: x + 0,\n"
            f"    (lambda ctx, inputs, output: None, lambda ctx, grad: {factor} * grad))"
        )
        names.add(str(pytest.importorskip(f"times_{factor}").times))
    assert len(names) == 2 and all(re.match(r"halfstep\.times\.", name) for name in names)


def test_a_single_query_under_a_finite_mask_weighs_its_values_equally():
    def attend(m, query):
        return F.scaled_dot_product_attention(query, m.keys, m.values, torch.full((1, 5), -1e9))

    model = Calls(attend, keys=torch.randn(1, 2, 5, 8), values=torch.randn(1, 2, 5, 8))
    run = with_sgd(model, "bf16")
    loss = torch.compile(model, backend="aot_eager")(torch.randn(1, 2, 1, 8)).sum()
    found = true_gradients(run, model, loss)["values"]
    assert relative_error(found, torch.full(found.shape, 1 / 5)) < 2**-8
