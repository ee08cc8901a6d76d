"""Our attention and chunked loss, behind the ordinary calls."""

import functools
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak
from support import (
    Calls,
    assert_learns_like_fp32,
    assert_same,
    gradients,
    prepare,
    probe,
    relative_error,
    with_sgd,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfstep
from halfstep import internals
from halfstep.kernels import pages

ROWS, CLASSES = 130, 33_000


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    monkeypatch.setattr(internals, "cpu_suits_our_kernels", lambda: True)


def taken(run):
    return {line for line in run.report().operations if not line.startswith("wide product")}


def attending(**options):
    def attend(m, x):
        query, key, value = m.heads(x).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options).sin()

    return Calls(attend, heads=nn.Linear(8, 128))


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.5}, {"attn_mask": torch.arange(130).view(1, -1) % 3 > 0}],
)
@pytest.mark.sampled
def test_attention_learns_like_fp32(options, narrow, kernels):
    x = torch.randn(2, 130, 8)
    run, _ = assert_learns_like_fp32(attending(**options), lambda m: probe(m(x)), narrow)
    assert taken(run) == {"attention: halfstep's"}


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({"dropout_p": 1e-9}, 130, "dropout"),
        ({}, 9, "fewer than 16 positions"),
        (
            {"attn_mask": torch.zeros(130, 130, requires_grad=True)},
            130,
            "a learned or unusual mask",
        ),
    ],
)
def test_other_forms_of_attention_go_to_torch(options, length, reason, arithmetic):
    x = torch.randn(2, length, 8)
    run, _ = assert_learns_like_fp32(attending(**options), lambda m: probe(m(x)), "bf16")
    assert taken(run) == {f"attention: torch's ({reason})"}


def test_attention_has_second_derivatives_and_batched_gradients():
    x, rows = torch.randn(1, 130, 8, requires_grad=True), torch.randn(2, 1, 4, 130, 16)
    found = []
    for ours in (False, True):
        torch.manual_seed(0)
        model = attending(is_causal=True)
        if ours:
            with_sgd(model, "bf16-mixed")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if ours else SDPBackend.MATH):
            out = model(x)
        batched = torch.autograd.grad(out, x, rows, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(probe(out), x, create_graph=True)
        found.append([*batched, *torch.autograd.grad(slope.square().sum(), model.heads.weight)])
    for ours, expected in zip(found[1], found[0], strict=True):
        assert relative_error(ours, expected) < 0.04


def test_the_tape_replays_attention_to_the_bit():
    x, found = torch.randn(2, 130, 8), []
    for wrap in (lambda model: model, halfstep.recompute):
        torch.manual_seed(0)
        model = wrap(attending(is_causal=True))
        with_sgd(model, "bf16").backward(probe(model(x)))
        found.append(gradients(model))
    assert_same(*found)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
def test_attention_is_laid_out_as_torchs(order, kernels):
    shape = [(2, 3, 130, 16)[axis] for axis in order]
    x = torch.randn(shape).bfloat16().permute([order.index(axis) for axis in range(4)])
    with prepare(nn.Linear(1, 1)).autocast():
        ours = F.scaled_dot_product_attention(x, x, x)
    assert ours.stride() == F.scaled_dot_product_attention(x, x, x).stride()


@pytest.mark.parametrize("fill", [-1e9, torch.finfo().min, -6e4])
@pytest.mark.parametrize(
    ("queries", "keys", "suits"), [(1, 2, True), (9, 9, True), (130, 130, False)]
)
def test_attention_under_a_finite_mask_has_the_formulas_gradients(
    fill, queries, keys, suits, narrow, arithmetic, monkeypatch
):
    def results(attend, tensors):
        leaves = [each.clone().requires_grad_() for each in tensors]
        return [out := attend(*leaves, mask), *torch.autograd.grad(probe(out), leaves)]

    monkeypatch.setattr(internals, "cpu_suits_our_kernels", lambda: suits)
    tensors = [torch.randn(2, 3, count, 16).bfloat16().float() for count in (queries, keys, keys)]
    mask = torch.zeros(2, 1, queries, keys)
    mask[1, :, 0] = fill
    expected = results(lambda q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-1) @ v, tensors)
    run = with_sgd(nn.Linear(1, 1), narrow)
    with run.autocast():
        found = results(F.scaled_dot_product_attention, tensors)
    assert taken(run) == {"attention: halfstep's"}
    assert max(map(relative_error, found, expected)) < 1e-2


@pytest.mark.parametrize("route", ["cast", "fp32", "func", "compiled", "compiled fp32"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(7, 9), (9, 7), (130, 130)])
def test_padded_attention_has_them_by_every_route(
    queries, keys, causal, route, arithmetic, monkeypatch
):
    def formula(q, k, v):
        future = torch.full((queries, keys), -torch.inf).triu(1) if causal else 0
        return probe((q @ k.mT / 4 + mask + future).softmax(-1) @ v)

    def called(*operands):
        with torch.autocast("cpu", torch.bfloat16, enabled="fp32" not in route):
            return F.scaled_dot_product_attention(*operands, mask, is_causal=causal)

    monkeypatch.setattr(internals, "cpu_suits_our_kernels", lambda: True)
    leaves = [torch.randn(2, 3, count, 16).bfloat16().float() for count in (queries, keys, keys)]
    mask = torch.zeros(2, 1, 1, keys)
    mask[1, ..., : 4 if causal else keys] = -1e9
    expected = torch.func.grad(formula, (0, 1, 2))(*leaves)
    model = Calls(lambda _, *operands: called(*operands), unused=torch.ones(1))
    run = with_sgd(model, "bf16")
    if route == "func":
        with run.autocast():
            found = torch.func.grad(lambda *each: probe(called(*each)), (0, 1, 2))(*leaves)
    else:
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager") if "compiled" in route else model
        found = torch.autograd.grad(probe(model(*map(torch.Tensor.requires_grad_, leaves))), leaves)
        assert taken(run) == {"attention: halfstep's"}  # which never holds all the scores
    assert max(map(relative_error, found, expected)) < (1e-5 if "fp32" in route else 1e-2)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="it refuses a mask beside is_causal")
@pytest.mark.parametrize(("fill", "padding"), [(-1e9, slice(5, None)), (-torch.inf, slice(3))])
def test_causal_attention_keeps_its_small_mask_if_no_row_is_covered(fill, padding):
    x, mask = torch.randn(2, 3, 130, 16), torch.zeros(2, 1, 1, 130)
    mask[1, ..., padding] = fill
    with with_sgd(nn.Linear(1, 1), "bf16").autocast():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            F.scaled_dot_product_attention(x.requires_grad_(), x, x, mask, is_causal=True)
    assert max(each.untyped_storage().nbytes() for each in saved) <= x.nbytes


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_other_masks_leave_short_attention_to_torch(fill):
    mask = torch.full((9, 9), fill).triu(1)
    mask[4] = -torch.inf
    run = with_sgd(model := attending(attn_mask=mask), "bf16")
    model(torch.randn(2, 9, 8))
    assert all("fewer than" in line for line in taken(run)) and taken(run)


def test_a_boolean_mask_may_be_reused_before_backward():
    x, found = torch.randn(1, 130, 8), []
    for reuse in (False, True):
        torch.manual_seed(0)
        model = attending(attn_mask=(mask := torch.ones(130, 130).tril().bool()))
        run, loss = with_sgd(model, "bf16"), probe(model(x))
        mask |= reuse
        run.backward(loss)
        found.append(gradients(model))
    assert_same(*found)


def test_a_large_loss_has_tangents_and_fails_like_torchs_on_zero_weights():
    logits, target = torch.randn(ROWS, CLASSES, requires_grad=True), labels()
    with prepare(nn.Linear(1, 1)).autocast():
        F.cross_entropy(logits, target, torch.zeros(CLASSES)).backward()
        assert logits.grad.isnan().any()
        with forward_ad.dual_level():
            loss = F.cross_entropy(forward_ad.make_dual(logits, logits.detach().clone()), target)
            tangent = forward_ad.unpack_dual(loss).tangent
    (slope,) = torch.autograd.grad(F.cross_entropy(logits, target), logits)
    torch.testing.assert_close(tangent, (slope * logits).sum())


def labels():
    return torch.randint(CLASSES, (ROWS,)).index_fill(0, torch.arange(0, ROWS, 7), -100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        (labels, {}),
        (labels, {"reduction": "sum", "label_smoothing": 0.1}),
        (labels, {"weight": True, "label_smoothing": 0.2}),
        (lambda: labels().clamp(min=5), {"ignore_index": 5, "reduction": "none"}),
        (lambda: torch.randn(ROWS, CLASSES).softmax(1), {"weight": True}),
    ],
)
@pytest.mark.sampled
def test_a_large_loss_is_as_accurate_as_torchs(dtype, target, options):
    run, target = prepare(nn.Linear(1, 1)), target()
    logits = (3 * torch.randn(ROWS, CLASSES)).to(dtype)
    if "weight" in options:
        options = {**options, "weight": torch.rand(CLASSES)}

    def result(stored, compute=None):
        def widen(value):
            is_float = torch.is_tensor(value) and value.is_floating_point()
            return value.to(compute) if is_float and compute else value

        leaf, given = logits.to(stored).requires_grad_(), {k: widen(v) for k, v in options.items()}
        loss = F.cross_entropy(widen(leaf), widen(target), **given)
        return loss, torch.autograd.grad(loss.square().sum(), leaf)[0]

    with run.autocast():
        ours = result(dtype)
    assert taken(run) == {"cross_entropy: halfstep's"}
    # The exact gradient stays in fp64: once rounded, it would only count the ties that fall apart.
    stocks, exacts = result(dtype, torch.float32), result(torch.float64, torch.float64)
    for found, stock, exact in zip(ours, stocks, exacts, strict=True):
        assert relative_error(found, exact) <= relative_error(stock, exact) * 1.05 + 2e-7


def test_a_large_loss_with_nothing_to_count_is_torchs():
    logits = torch.randn(ROWS, CLASSES, requires_grad=True)
    with prepare(nn.Linear(1, 1)).autocast():
        loss = F.cross_entropy(logits, torch.full((ROWS,), -100))
    loss.backward()
    assert loss.isnan() and not logits.grad.any()


def test_a_large_loss_has_second_derivatives():
    logits, target, found = torch.randn(ROWS, CLASSES, requires_grad=True), labels(), []
    for precision in ("fp32", "bf16"):
        with prepare(nn.Linear(1, 1), None, precision).autocast():
            loss = F.cross_entropy(logits, target)
        (slope,) = torch.autograd.grad(loss, logits, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), logits)
    assert relative_error(*found) < 1e-5


def test_a_large_loss_adds_little_but_its_gradient():
    logits, target = torch.randn(2 * ROWS, CLASSES, requires_grad=True), labels().repeat(2)
    run = prepare(nn.Linear(1, 1))

    def work():
        with run.autocast():
            F.cross_entropy(logits, target).backward()

    assert allocator_peak(work) < 1.3 * logits.nbytes


def test_a_large_table_has_batched_gradients_and_second_derivatives(monkeypatch):
    monkeypatch.setattr(pages, "LEAST", 4 << 20)
    table = torch.randint(-3, 4, (40_000, 64)).bfloat16()
    ids, slopes = torch.tensor([[5, 39_999, 5, 0]], dtype=torch.int32), torch.eye(2, 256)
    found = []
    for weight in (table.requires_grad_(), table.detach().float().requires_grad_()):
        with prepare(nn.Linear(1, 1)).autocast():
            out = F.embedding(ids, weight, padding_idx=0).flatten().float()
        batched = torch.autograd.grad(out, weight, slopes, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(out.square().sum(), weight, create_graph=True)
        found.append([*batched, slope, *torch.autograd.grad(slope.float().square().sum(), weight)])
    assert all(map(torch.equal, *found))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs them")
def test_huge_pages_are_asked_for_only_within_the_tensor():
    def advised():
        regions = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps.read_text())
        return {(int(a, 16), int(b, 16)) for a, b, flags in regions if "hg" in flags.split()}

    smaps, blank = Path("/proc/self/smaps"), torch.empty(pages.LEAST + 999, dtype=torch.uint8)
    before = advised()
    pages.in_huge_pages(blank)
    start, stop = blank.data_ptr(), blank.data_ptr() + blank.nbytes
    assert any(a <= start + blank.nbytes // 2 < b for a, b in advised())
    # Linux joins a region to an advised neighbour, such as a large array of NumPy's.
    outside = [part for a, b in advised() for part in ((a, min(b, start)), (max(a, stop), b))]
    assert all(any(c <= a and b <= d for c, d in before) for a, b in outside if a < b)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("look_up", "way"),
    [
        *itertools.product([F.embedding, F.embedding_bag], ["eager", "traced"]),
        (F.embedding, "compiled"),
    ],
)
def test_a_large_tables_padding_does_not_depend_on_the_first_batch(look_up, way):
    table = torch.randint(-3, 4, (40_000, 32)).bfloat16()
    options = {"padding_idx": 5 - len(table), "sparse": way == "compiled"}
    model = Calls(lambda m, ids: look_up(ids, m.table, **options), table=nn.Parameter(table))
    with_sgd(model, "bf16")
    call, first = model, torch.tensor([[5, 7, 9]])
    if way == "traced":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this torch has no TorchScript")
        call = torch.jit.trace(lambda ids, _: model(ids), (first, model.table), check_trace=False)
        call = functools.partial(lambda traced, ids: traced(ids, model.table), call)
    elif way == "compiled":
        call = torch.compile(model, fullgraph=True, backend="eager")
    exact = table.float().requires_grad_()
    for ids in (first, torch.tensor([[1, 2, 2, 3]]), torch.tensor([[2, 5, 5]])):
        found, expected = call(ids), look_up(ids, exact, **options)
        torch.testing.assert_close(found, expected)
        (ours,), (theirs,) = map(
            torch.autograd.grad, (found.sum(), expected.sum()), (model.table, exact)
        )
        assert torch.equal(ours.to_dense(), theirs.to_dense().bfloat16())


@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_a_large_table_refuses_padding_beyond_its_end(look_up):
    table = torch.zeros(40_000, 32, dtype=torch.bfloat16, requires_grad=True)
    with prepare(nn.Linear(1, 1)).autocast(), pytest.raises(AssertionError, match="Padding_idx"):
        look_up(torch.tensor([[0]]), table, padding_idx=len(table))


@pytest.mark.parametrize("turned", ["nothing", "query", "key", "value"])
def test_attention_has_the_strides_of_torchs(turned):
    operands = {
        name: torch.randn(2, 4, 16, 130).mT
        if name == turned
        else torch.randn(2, 130, 4, 16).transpose(1, 2)
        for name in ("query", "key", "value")
    }
    run = with_sgd(nn.Linear(1, 1), "bf16")
    with run.autocast():
        found = F.scaled_dot_product_attention(**operands)
    assert taken(run) == {"attention: halfstep's"}
    assert found.stride() == F.scaled_dot_product_attention(**operands).stride()
