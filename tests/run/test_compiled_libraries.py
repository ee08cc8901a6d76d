"""Nested compile regions, and operators that the compiler cannot see into. Stock is the oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import COMPILES, Calls, gradients, relative_error, with_sgd
from torch import nn

import halfstep

pytestmark = COMPILES
GENERATOR = torch.Generator()


@torch.library.custom_op("halfstep_tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)


def jitter(h):
    return h * torch.rand(h.shape, generator=GENERATOR)


class Block(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(8, 32), nn.Linear(32, 8), middle

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)))


@pytest.fixture
def nested():
    """Decorating imports the compiler."""
    return torch.compiler.nested_compile_region


def error_of(model, attach, backend):
    """Of the compiled model's gradients, and how many hidden activations it has saved."""
    stock, run, saved = copy.deepcopy(model), attach(model), []
    for each in (stock, torch.compile(model, backend=backend, fullgraph=True)):
        torch.manual_seed(0), GENERATOR.manual_seed(0), saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = each(torch.randn(6, 8)).square().mean()
        run.backward(loss) if run and each is not stock else loss.backward()
    hidden = sum(tensor.shape == (6, 32) for tensor in saved)
    return relative_error(gradients(model), gradients(stock)), hidden


def recompute_all(model):
    for block in model:
        halfstep.recompute(block)


@pytest.mark.parametrize(
    ("attach", "tolerance"),
    [
        (lambda model: with_sgd(model, "bf16"), 0.03),
        (lambda model: with_sgd(model, "fp32", memory="min"), 1e-6),
        (recompute_all, 1e-6),
    ],
    ids=["bf16", "min", "recompute"],
)
def test_each_nested_region_has_its_own_weights(nested, backend, attach, tolerance):
    class Nested(Block):
        @nested
        def forward(self, x):
            return Block.forward(self, x)

    model = nn.Sequential(*(Nested() for _ in range(4)))
    assert error_of(model, attach, backend)[0] < tolerance


@pytest.mark.parametrize("source", ["operator", "generator", "nested region"])
def test_backward_sees_the_random_numbers_of_forward(nested, backend, source):
    if source == "operator":
        middle = lambda h: h.tanh() * noise(h.detach())  # noqa: E731
    elif source == "generator":
        if torch.__version__ < "2.13":
            pytest.skip("this torch cannot trace a generator")
        torch.compiler.allow_in_graph(jitter)
        middle = lambda h: jitter(h.tanh())  # noqa: E731
    else:
        middle = nested(lambda h: F.dropout(h.tanh()))
    error, hidden = error_of(nn.Sequential(Block(middle), Block(middle)), recompute_all, backend)
    assert error < 1e-6
    assert hidden == (0 if source == "nested region" else 2)  # only the noise is kept


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_run_steps_beside_compiled_autograd(backend):
    model = nn.Sequential(Block(), Block())
    stock, run, x = copy.deepcopy(model), with_sgd(model, "bf16"), torch.randn(6, 8)
    with torch._dynamo.config.patch(compiled_autograd=True):
        step = torch.compile(lambda: run.backward(model(x).square().mean()), backend=backend)
        with pytest.warns(UserWarning, match="does not use compiled autograd"):
            step(), step()
    (2 * stock(x).square().mean()).backward()
    assert relative_error(gradients(model), gradients(stock)) < 0.03


def test_a_nested_region_follows_the_policy(nested, backend):
    def build(wrap):
        torch.manual_seed(0)
        return nn.Sequential(*(Block(wrap(lambda h: (1 - (h + 7).sigmoid()).log())) for _ in "12"))

    assert error_of(build(nested), lambda model: with_sgd(model, "bf16"), backend)[0] < 0.03


@pytest.mark.parametrize("name", ["cond", "doubled"])
def test_code_that_the_policy_cannot_see_gets_a_warning(backend, name):
    def doubled(h):
        return 2 * h

    def branching(h):
        return torch.cond(h.sum() > 0, doubled, lambda h: 3 * h, (h,))

    model = Block(branching if name == "cond" else torch.compiler.allow_in_graph(doubled))
    with_sgd(model, "bf16")
    with pytest.warns(UserWarning, match=f"within '{name}' get the casts of torch's"):
        torch.compile(model, backend=backend)(torch.randn(6, 8))


@pytest.mark.parametrize("how", ["block", "graph break"])
def test_an_fp32_module_has_an_fp32_backward_in_a_graph_of_its_own(backend, how):
    def forward(model, x):
        if how == "graph break":
            torch._dynamo.graph_break()
        return model.block(x)

    model, x = Calls(forward, block=Block()), torch.randn(64, 8)
    stock = copy.deepcopy(model)
    run = with_sgd(model, halfstep.Policy("bf16", "bf16", modules={"block": "fp32"}))
    (model.block if how == "block" else model).compile(backend=backend)
    run.backward(model(x).square().mean())
    stock(x).square().mean().backward()
    assert relative_error(gradients(model), gradients(stock)) < 1e-5


def test_an_fp32_module_is_differentiated_in_fp32_within_a_graph(backend):
    def forward(model, x):
        return torch.func.grad(lambda x: model.block(x).square().sum())(x)

    model, x = Calls(forward, block=Block()), torch.randn(64, 8)
    expected = model(x)
    with_sgd(model, halfstep.Policy("bf16", "bf16", modules={"block": "fp32"}))
    assert relative_error(torch.compile(model, backend=backend)(x), expected) < 1e-5


def test_a_compiled_func_grad_may_enclose_regions(backend):
    def slope(model):
        return torch.func.grad(lambda x: model(x).square().sum())

    model, x = nn.Sequential(Block(), Block()), torch.randn(64, 8)
    expected = slope(model)(x)
    with_sgd(model, "fp32", memory="min")
    assert relative_error(torch.compile(slope(model), backend=backend)(x), expected) < 1e-5


def test_the_branches_of_an_uncompiled_cond_can_be_modules(backend):
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.first(x), lambda x: m.second(x), (x,))

    model, x = Calls(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8)), torch.rand(4, 8)
    expected = model.first(x)
    with_sgd(model, "bf16")
    with pytest.warns(UserWarning, match="within 'cond'"):
        assert relative_error(model(x), expected) < 0.02
