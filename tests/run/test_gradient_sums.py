"""Products and embeddings add straight into `.grad`, but only where nobody could tell."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak
from support import (
    Calls,
    assert_same,
    gradients,
    probe,
    relative_error,
    tolerance,
    with_sgd,
)
from tied import MATRICES, Tied, exact_gradients, loss_of, lower_thresholds, summed_directly
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("our_products")


@pytest.fixture
def small(monkeypatch):
    lower_thresholds(monkeypatch.setattr)


@pytest.fixture
def begun(small, arithmetic):
    """A run with the gradients of one batch."""
    model = Tied()
    run = with_sgd(model, "bf16")
    run.backward(loss_of(model, 0))
    return run, model


def accumulated(precision="bf16", calls=3, change=lambda model: None, **options):
    model = Tied()
    run = with_sgd(model, precision, **options)
    change(model)
    for seed in range(calls):
        run.backward(loss := loss_of(model, seed))
    run.unscale()
    return gradients(model), summed_directly(model, loss)


def assert_near(found, expected, precision="bf16"):
    for name in expected:
        assert relative_error(found[name], expected[name]) < tolerance(precision), name


def with_hooks(model):
    for weight in model.parameters():
        weight.register_hook(lambda grad: grad)


@pytest.mark.parametrize("calls", [1, 2, 5])
@pytest.mark.sampled
def test_sums_are_as_accurate_as_autograds(small, arithmetic, narrow, calls):
    found, direct = accumulated(narrow, calls)
    usual, none = accumulated(narrow, calls, with_hooks)
    assert direct == MATRICES and not none
    exact = exact_gradients(range(calls))
    assert_near(found, exact, narrow)
    assert relative_error(found, exact) <= 1.02 * relative_error(usual, exact)
    assert {n: g.dtype for n, g in found.items()} == {n: g.dtype for n, g in usual.items()}


def test_the_plain_back_end_adds_the_same(small, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    monkeypatch.setenv("HALFSTEP_KERNELS", "reference")
    found, direct = accumulated()
    assert direct == MATRICES
    assert_near(found, exact_gradients(range(3)))


def test_small_terms_are_not_lost(small, arithmetic):
    """A bf16 sum of ones stops at 256."""
    model = Calls(lambda m, i: F.linear(F.embedding(i, m.w).detach(), m.w), w=torch.ones(30, 8))
    run = with_sgd(model, "bf16")
    for rows in (256, 1, 1, 1):
        run.backward(model(torch.zeros(rows, dtype=torch.long)).sum())
    assert_same(model.w.grad, torch.full((30, 8), 259.0))


@pytest.mark.parametrize("memory", ["min", "1GiB"])
def test_memory_changes_no_bit(small, arithmetic, stored, memory):
    assert_same(accumulated(stored, 5, memory=memory), accumulated(stored, 5))


@pytest.mark.parametrize("reentrant", [False, True])
def test_stock_checkpoints_change_no_bit(small, arithmetic, reentrant):
    def change(model):
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)

    assert_same(accumulated(change=change)[0], accumulated()[0])


def test_a_replay_after_another_backward_takes_the_same_path(small, arithmetic):
    model = Tied()
    run = with_sgd(model, "bf16")
    for loss in [checkpoint(loss_of, model, seed, use_reentrant=False) for seed in range(3)]:
        run.backward(loss)
    assert_same(gradients(model), accumulated()[0])


def test_autograd_grad_leaves_the_sums_alone(begun):
    run, model = begun
    before, (names, weights) = gradients(model), zip(*model.named_parameters(), strict=True)
    found = {}

    def ask(*_):
        with torch.enable_grad():
            found.update(zip(names, torch.autograd.grad(loss_of(model, 1), weights), strict=True))
            torch.autograd.grad(loss_of(model, 1), model.blocks[0].up.bias)

    inside = torch.ones((), requires_grad=True) * 2
    inside.register_hook(ask)
    for call in (ask, lambda: run.backward(inside)):  # also within the run's own backward
        call()
        assert_near({name: found.pop(name) for name in names}, exact_gradients([1]))
        assert all(torch.equal(w.grad, before[n]) for n, w in model.named_parameters())


def test_only_the_inputs_that_are_named_get_gradients(begun):
    run, model = begun
    before = gradients(model)
    run.backward(loss_of(model, 1), inputs=[model.blocks[0].up.weight])
    after = gradients(model)
    assert [n for n in before if not torch.equal(before[n], after[n])] == ["blocks.0.up.weight"]
    assert_near(after, {"blocks.0.up.weight": exact_gradients([0, 1])["blocks.0.up.weight"]})


def test_a_retained_graph_adds_again(begun):
    run, model = begun
    run.backward(loss := loss_of(model, 1), retain_graph=True)
    run.backward(loss)
    assert_near(gradients(model), exact_gradients([0, 1, 1]))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_second_derivatives(small, arithmetic):
    model, plain = Tied(), Tied().double()
    run = with_sgd(model, "bf16")
    found = []
    for each, backward in ((model, run.backward), (plain, torch.Tensor.backward)):
        for seed in range(2):
            backward(loss_of(each, seed), create_graph=True)
        penalty = sum(weight.grad.float().square().sum() for weight in each.parameters())
        backward(penalty)  # onto gradients that have a graph
        found.append(gradients(each))
    assert relative_error(*found) < 2 * tolerance("bf16")


def test_batched_gradients_and_torch_func(begun):
    _, model = begun
    weights, exact = dict(model.named_parameters()), exact_gradients([1])
    grads = torch.autograd.grad(
        loss_of(model, 1), list(weights.values()), torch.ones(2), is_grads_batched=True
    )
    assert_near({name: grad[1] for name, grad in zip(weights, grads, strict=True)}, exact)
    call = partial(torch.func.functional_call, model)
    assert_near(torch.func.grad(lambda w: loss_of(partial(call, w), 1))(weights), exact)
    assert_near(gradients(model), exact_gradients([0]))


def accumulator(weight):
    return torch.autograd.graph.get_gradient_edge(weight).node


@pytest.mark.parametrize("name", ["tokens.weight", "blocks.0.down"])
@pytest.mark.parametrize("kind", ["tensor", "before the node", "after the node", "accumulated"])
@pytest.mark.sampled
def test_hooks_see_the_whole_term_even_if_they_come_after_forward(begun, name, kind):
    run, model = begun
    loss, weight, seen = loss_of(model, 1), model.get_parameter(name), []
    earlier, node = weight.grad.clone(), accumulator(weight)
    {
        "tensor": lambda: weight.register_hook(lambda grad: seen.append(grad.clone())),
        "before the node": lambda: node.register_prehook(lambda g: seen.append(g[0].clone())),
        "after the node": lambda: node.register_hook(lambda _, g: seen.append(g[0].clone())),
        "accumulated": lambda: weight.register_post_accumulate_grad_hook(
            lambda w: seen.append(w.grad - earlier)
        ),
    }[kind]()
    run.backward(loss)
    assert summed_directly(model, loss) == MATRICES - {name}
    assert relative_error(seen, [exact_gradients([1])[name]]) < tolerance("bf16")
    assert_near(gradients(model), exact_gradients([0, 1]))


@pytest.mark.parametrize("kind", ["hook", "retain_grad", "node", "product's node"])
def test_hooks_on_the_way_to_a_weight_see_its_gradient(small, arithmetic, kind):
    def forward(model, x):
        view = model.w.T
        return view, x @ view

    seen = []
    model = Calls(lambda m, x: seen.extend(forward(m, x)), w=torch.ones(30, 8))
    run, x = with_sgd(model, "bf16"), torch.ones(2, 8)
    model.w.grad = torch.ones_like(model.w)
    model(x)
    view, out = seen.pop(0), seen.pop()
    {
        "hook": lambda: view.register_hook(seen.append),
        "retain_grad": view.retain_grad,
        "node": lambda: view.grad_fn.register_prehook(seen.extend),
        "product's node": lambda: out.grad_fn.register_hook(lambda made, _: seen.append(made[1])),
    }[kind]()
    run.backward(out.sum())
    assert (view.grad if kind == "retain_grad" else seen[0]).eq(2).all()
    assert model.w.grad.eq(3).all()


GRADIENTS = {
    "zeros in 16 bits": torch.zeros_like,
    "transposed": lambda w: torch.ones_like(w).t().contiguous().t(),
    "with gaps": lambda w: w.new_ones((*w.shape, 2))[..., 0],
    "part of a bucket": lambda w: w.new_ones(w.numel() + 3)[3:].view_as(w),
    "sparse": lambda w: torch.eye(*w.shape, dtype=w.dtype).to_sparse(),
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_a_gradient_that_the_user_has_put_there(small, arithmetic, precision, kind):
    model = Tied()
    run, expected = with_sgd(model, precision), exact_gradients([0])
    for name in MATRICES:
        weight = model.get_parameter(name)
        weight.grad = GRADIENTS[kind](weight.detach())
        expected[name] += weight.grad.to_dense()
    run.backward(loss_of(model, 0))
    assert_near(gradients(model), expected)


def test_a_kept_gradient_is_added_to_and_counts_the_edit_as_in_torch(begun):
    run, model = begun
    run.backward(loss_of(model, 1))
    kept = {name: weight.grad for name, weight in model.named_parameters()}
    factor = torch.ones((), requires_grad=True)
    uses = [(factor * kept[name]).sum() for name in MATRICES]
    run.backward(loss_of(model, 2))
    assert_near(kept, exact_gradients(range(3)))
    for use in uses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            use.backward()


def test_a_weight_that_is_frozen_after_forward_gets_nothing(begun):
    run, model = begun
    before, loss = model.tokens.weight.grad.clone(), loss_of(model, 1)
    model.tokens.requires_grad_(False)
    run.backward(loss)
    assert torch.equal(model.tokens.weight.grad, before)


def test_another_runs_backward_adds_nothing(begun):
    _, model = begun
    before, other = gradients(model), nn.Linear(1, 1)
    with_sgd(other, "bf16").backward(other(loss_of(model, 1)[None]).sum())
    assert all(torch.equal(w.grad, before[n]) for n, w in model.named_parameters())


def test_a_bare_backward_adds_as_before(begun):
    _, model = begun
    (loss := loss_of(model, 1)).backward()
    assert not summed_directly(model, loss)
    assert_near(gradients(model), exact_gradients([0, 1]))


@pytest.mark.parametrize("earlier", [0, 1, 2])
def test_a_backward_that_fails_after_the_head(small, arithmetic, earlier):
    def fail(grad):
        raise MemoryError

    model = Tied()
    run = with_sgd(model, "bf16")
    for seed in range(earlier):
        run.backward(loss_of(model, seed))
    with model.blocks[-1].register_forward_hook(lambda _, __, y: y.register_hook(fail) and None):
        loss = loss_of(model, 5)
    with pytest.raises(MemoryError):
        run.backward(loss)
    if earlier:
        with pytest.raises(RuntimeError, match="no longer those of whole batches"):
            run.step()
        model.zero_grad()
    run.backward(loss_of(model, 0))
    assert_same(gradients(model), accumulated(calls=1)[0])


@pytest.mark.parametrize("call", range(3))
def test_an_overflow_in_any_call_skips_the_step(small, arithmetic, call):
    model = Tied()
    run = with_sgd(model, "fp16")
    before = run.export()
    for seed in range(3):
        run.backward(loss_of(model, seed) * (1e9 if seed == call else 1))
    assert not run.step().applied
    assert_same(run.export(), before)


@pytest.mark.parametrize("uses", [2, 3, 300])
def test_a_weight_that_is_used_many_times(small, arithmetic, uses):
    model = Calls(lambda m, x: sum((x @ m.w.t()).sum() for _ in range(uses)), w=torch.ones(30, 8))
    run = with_sgd(model, "bf16")
    for calls in (1, 2):
        run.backward(model(torch.ones(1, 8)))
        assert model.w.grad.eq(uses * calls).all()
        assert model.w.grad.dtype is (torch.bfloat16 if uses * calls == 2 else torch.float32)


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 1}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"sparse": True}],
    ids=str,
)
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_options_of_an_embedding(small, precision, options, tied):
    def forward(model, index):
        rows = F.embedding(index, model.w, **options).mul_(2)
        return F.linear(rows, model.w).mul_(2) if tied else rows

    model = Calls(forward, w=torch.randn(30, 8))
    plain, run = copy.deepcopy(model).double(), with_sgd(model, precision)
    for index in ([[1, 29, 1], [4, 4, 4]], 7, [], [29, 0]):
        index = torch.tensor(index, dtype=torch.int32)
        run.backward(probe(model(index)) if index.numel() else model(index).sum())
        (probe(plain(index)) if index.numel() else plain(index).sum()).backward()
        assert_near(gradients(model), gradients(plain))
        assert torch.equal(gradients(model)["w"] == 0, gradients(plain)["w"] == 0)


@pytest.mark.parametrize("padding", [None, 0, 5])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_bag_that_scales_by_frequency_does_as_stocks(small, padding, max_norm):
    model = nn.EmbeddingBag(30, 8, max_norm, 2, True, mode="sum", padding_idx=padding)
    plain, run = copy.deepcopy(model).double(), with_sgd(model, "bf16")
    index = (30 * torch.rand(10, 20) ** 3).long()
    run.backward(probe(model(index)))
    probe(plain(index)).backward()
    assert_near(gradients(model), gradients(plain))
    torch.testing.assert_close(model.weight.double(), plain.weight, rtol=0.02, atol=0)


def test_flops_are_counted_as_for_stock_torch(begun):
    run, model = begun
    with FlopCounterMode(display=False) as ours:
        run.backward(loss := loss_of(model, 1))
    with FlopCounterMode(display=False) as stock:
        loss_of(Tied(), 1).backward()
    assert summed_directly(model, loss) == MATRICES
    assert 1 <= ours.get_total_flops() / stock.get_total_flops() < 1.02
    assert_near(gradients(model), exact_gradients([0, 1]))


def large(tied):
    model = Calls(
        lambda m, i: m.head(m.body(m.tokens(i))),
        tokens=nn.Embedding(1 << 15, 256),
        body=nn.Linear(256, 256),
        head=nn.Linear(256, 1 << 15, bias=False),
    )
    if tied:
        model.head.weight = model.tokens.weight
    return model, model.tokens.weight.numel()


def test_no_second_gradient_is_made_at_real_sizes(arithmetic):
    model, size = large(tied=True)
    run = with_sgd(model, "bf16")
    peaks = [allocator_peak(lambda: run.backward(model(torch.arange(2)).sum())) for _ in range(3)]
    # A CPU without a 16-bit unit makes an fp32 buffer for each of torch's products.
    slopes, rows = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((1 << 15, 2), (2, 256)))
    product = 2 if arithmetic == "wide" else allocator_peak(lambda: slopes @ rows) // size
    for peak, new_bytes in zip(peaks, (product, 4, 0), strict=True):
        assert new_bytes <= peak / size < new_bytes + 1
    report = run.report()
    assert 4 <= report.bytes.gradients / size < 4.1


def test_a_sum_that_backward_reaches_last_is_widened_first(small):
    model, seen = Tied(), []
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    run = with_sgd(model, "bf16")
    for seed in range(2):
        loss = loss_of(model, seed)
        loss.register_hook(lambda _: seen.append(model.tokens.weight.grad))
        run.backward(loss)
    assert seen[0] is None and seen[1].dtype is torch.float32
