"""LSTMs and GRUs on our own operation, behind torch's modules."""

import copy
from functools import partial

import pytest
import torch
from memory.watching import allocator_peak
from support import (
    Calls,
    assert_same,
    compute_dtype,
    gradients,
    probe,
    relative_error,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from halfstep.precision import recurrent_rules

LAYERS = [nn.LSTM, nn.GRU]
BF16 = [{"precision": "bf16"}, {"precision": "bf16", "memory": "min"}]
OURS = ["recurrent: halfstep's"]


@pytest.fixture(autouse=True)
def _wide(monkeypatch, our_products):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")


@pytest.fixture
def any_size(monkeypatch):
    for limit in ("_FEW_UNITS", "_FEW_ROWS"):
        monkeypatch.setattr(recurrent_rules, limit, 0)


def taken(run):
    return [line for line in run.report().operations if line.startswith("recurrent")]


def flat(result):
    out, state = result
    state = state if isinstance(state, tuple) else (state,)
    return [out.data if isinstance(out, PackedSequence) else out, *state]


def everything(model, tensors, dtype, lengths=None, factor=1.0):
    """The results and all gradients, in a pass that draws the same dropout each time."""
    x, *state = leaves = [each.to(dtype).requires_grad_() for each in map(torch.clone, tensors)]
    if lengths is not None:
        x = pack_padded_sequence(x, lengths, model.batch_first, enforce_sorted=False)
    torch.manual_seed(1)
    results = flat(model(x, tuple(state) if len(state) > 1 else next(iter(state), None)))
    slopes = [(torch.randn(each.shape) * factor).bfloat16().half().to(each) for each in results]
    return [*results, *torch.autograd.grad(results, [*leaves, *model.parameters()], slopes)]


def assert_rounded_once(model, tensors, precision, oracle=torch.float64, **options):
    """Each result is as near the exact one as its dtype allows."""
    dtype = compute_dtype(precision)
    model, tensors = model.to(dtype).float(), [each.to(dtype) for each in tensors]
    expected = everything(copy.deepcopy(model).to(oracle), tensors, oracle, **options)
    run = with_sgd(model, precision)
    with run.autocast():
        found = everything(model, tensors, dtype, **options)
    assert taken(run) == OURS
    dtypes = [dtype] * (1 + isinstance(model, nn.LSTM)) + [torch.float32]  # the memory comes last
    assert [each.dtype for each in found[: len(dtypes)]] == dtypes
    assert found[0].stride() == expected[0].stride()
    for ours, exact in zip(found, expected, strict=True):
        assert relative_error(ours, exact) <= 1.02 * relative_error(exact.to(dtype), exact) + 1e-5


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("form", ["padded", "packed", "unbatched"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "bidirectional": True, "batch_first": True},
        {"num_layers": 2, "bias": False},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_every_form_is_rounded_once(layer, form, options, narrow, kernels, any_size):
    model, batch = layer(10, 20, **options), () if form == "unbatched" else (6,)
    x = torch.randn((*batch, 7, 10) if model.batch_first else (7, *batch, 10))
    count = model.num_layers * (1 + model.bidirectional)
    state = torch.randn(2 if layer is nn.LSTM else 1, count, *batch, 20)
    lengths = [3, 7, 1, 7, 4, 3] if form == "packed" else None
    assert_rounded_once(model, [x, *state], narrow, lengths=lengths)


@pytest.mark.parametrize(
    ("layer", "precision", "lengths"),
    [(nn.GRU, "bf16", None), (nn.LSTM, "fp16", None), (nn.LSTM, "bf16", [5, 2, 4])],
)
def test_what_torch_would_unroll_stays_wide(layer, precision, lengths, monkeypatch, any_size):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "native")
    assert_rounded_once(layer(8, 16, 2), [torch.randn(5, 3, 8)], precision, lengths=lengths)


@pytest.mark.parametrize(("steps", "bias", "most"), [(20, 0, 2**-7), (200, 3, 2**-4)])
def test_a_native_lstm_is_more_accurate_than_torchs(
    steps, bias, most, kernels, monkeypatch, any_size
):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "native")
    model = nn.LSTM(25, 33, 2, bidirectional=True)
    model.bias_ih_l0.data[33:66] += bias  # a long memory magnifies every rounding
    model.bfloat16().float()
    tensors = [torch.randn(steps, 9, 25).bfloat16()]
    exact, stock = (
        everything(copy.deepcopy(model).to(dtype), tensors, dtype)
        for dtype in (torch.float64, torch.bfloat16)
    )
    run = with_sgd(model, "bf16")
    found = everything(model, tensors, torch.bfloat16)
    assert taken(run) == OURS
    for ours, theirs, right in zip(found, stock, exact, strict=True):
        assert relative_error(ours, right) < min(relative_error(theirs, right), most)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_long_memory_loses_nothing(layer, stored, any_size):
    """Its gate is 0.999, which bf16 cannot tell from 1."""
    model = layer(4, 16, 2)
    with torch.no_grad():
        for bias in (model.bias_ih_l0, model.bias_ih_l1):
            bias[16:32] = 7
    assert_rounded_once(model, [torch.randn(1200, 4, 4)], stored)


@pytest.mark.parametrize("layer", LAYERS)
def test_small_gradients_do_not_vanish_in_fp16(layer, any_size):
    assert_rounded_once(layer(16, 16, 3), [torch.randn(50, 40, 16)], "fp16", factor=2.0**-22)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("lengths", [None, [2, 5, 4, 5]])
@pytest.mark.parametrize("training", [True, False])
def test_dropout_draws_what_torch_draws(layer, lengths, training, any_size):
    model = layer(8, 16, 3, dropout=0.4, batch_first=True, bidirectional=True).train(training)
    assert_rounded_once(model, [torch.randn(4, 5, 8)], "bf16", torch.float32, lengths=lengths)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("frozen", ["", "weight_hh", "_l0", "_l1", "_l"])
def test_what_is_frozen_changes_no_other_gradient(layer, frozen, any_size):
    model, found = layer(8, 16, 2), []
    run, x = with_sgd(model, "bf16"), torch.randn(5, 3, 8)
    for part in ("nothing", frozen or "nothing"):
        for name, weight in model.named_parameters():
            weight.requires_grad = part not in name
        leaf = x.clone().requires_grad_(part in ("nothing", "_l") and not (found and not frozen))
        found.append(true_gradients(run, model, probe(model(leaf)[0])))
        found[-1] |= {} if leaf.grad is None else {"x": leaf.grad}
    assert found[1]
    assert_same(found[1], {name: found[0][name] for name in found[1]})


@pytest.mark.parametrize("layer", LAYERS)
def test_results_may_be_edited_and_are_the_same_without_a_graph(layer, any_size):
    def edit(model, x):
        out, *state = flat(model.core(x))
        return [out.mul_(2), *(each.detach_() for each in state)]

    model, x = Calls(edit, core=layer(8, 16, 2, batch_first=True)), torch.randn(3, 5, 8)
    run = with_sgd(model, "bf16")
    expected = model(x)
    run.backward(probe(expected[0]))
    for without_graph in (torch.no_grad, torch.inference_mode):
        with without_graph():
            assert_same(model(x), expected)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("lengths", [[5, 5, 5], [5, 4, 2]])
def test_second_derivatives(layer, lengths, any_size):
    def penalise(model, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        out = flat(model(pack_padded_sequence(leaf, lengths)))
        (slope,) = torch.autograd.grad(sum(map(probe, out)), leaf, create_graph=True)
        slope.square().sum().backward()
        return gradients(model)

    model, x = layer(8, 16, 2, bidirectional=True), torch.randn(5, 3, 8)
    expected = penalise(copy.deepcopy(model).double(), torch.float64)
    run = with_sgd(model, "bf16")
    assert relative_error(penalise(model, torch.float32), expected) < 2e-2
    assert taken(run) == OURS


def test_a_graph_serves_again_and_for_batched_gradients(any_size):
    model, x = nn.LSTM(8, 16), torch.randn(5, 3, 8, requires_grad=True)
    with_sgd(model, "bf16")
    out, slopes = model(x)[0], torch.randn(2, 5, 3, 16)
    each = [torch.autograd.grad(out, x, slope, retain_graph=True)[0] for slope in slopes]
    (together,) = torch.autograd.grad(out, x, slopes, is_grads_batched=True)
    assert relative_error(list(together), each) < 1e-3


def test_hooks_may_change_what_is_saved(any_size):
    model, x = nn.LSTM(8, 16, 2), torch.randn(5, 3, 8)
    run = with_sgd(model, "bf16")
    expected = true_gradients(run, model, probe(model(x)[0]))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda kept: kept):
        loss = probe(model(x)[0])
    assert relative_error(true_gradients(run, model, loss), expected) < 1e-2


def language_model(layer):
    torch.manual_seed(0)
    first, second = (layer(64, 64, 2, dropout=0.2, batch_first=True) for _ in range(2))
    model = Calls(lambda m, x: m.second(m.first(x)[0])[0], first=first, second=second)
    return model, lambda: model(torch.ones(32, 100, 64).cumsum(1).sin()).square().mean()


def train(layer, runs, **options):
    model, loss = language_model(layer)
    runs.append(run := with_sgd(model, **options))
    for _ in range(2):
        run.backward(loss())
        run.step()


@pytest.mark.parametrize("layer", LAYERS)
def test_it_saves_memory_and_recomputing_saves_more_with_the_same_bits(layer, arithmetic):
    runs = []
    stock, kept, least = (
        allocator_peak(partial(train, layer, runs, **options))
        for options in ({"precision": "fp32"}, *BF16)
    )
    assert taken(runs[1]) == taken(runs[2]) == OURS
    assert kept < 0.75 * stock
    assert least < 0.8 * kept
    assert_same(runs[1].export(), runs[2].export())


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("options", BF16, ids=str)
@pytest.mark.sampled
def test_plans_and_reports_have_the_allocators_peak(layer, options, arithmetic):
    (model, loss), runs = language_model(layer), []
    plan = halfstep.plan(model, loss, torch.optim.SGD(model.parameters(), 0.1), **options)
    peak = allocator_peak(partial(train, layer, runs, **options))
    assert plan.peak == pytest.approx(peak, rel=0.05)
    if "memory" not in options:  # a report does not see a first replay being verified
        assert runs[0].report().measured_peak == pytest.approx(peak, rel=0.05)


def test_they_have_it_too_where_the_weights_take_most(arithmetic):
    def build():
        model = nn.LSTM(512, 512)
        return model, lambda: model(torch.ones(8, 16, 512))[0].square().mean()

    def step():
        model, loss = build()
        runs.append(run := with_sgd(model, "bf16"))
        for _ in range(2):
            run.backward(loss())
            run.step()

    (model, loss), runs = build(), []
    plan = halfstep.plan(model, loss, torch.optim.SGD(model.parameters(), 0.1), precision="bf16")
    peak = allocator_peak(step)
    assert [plan.peak, runs[0].report().measured_peak] == pytest.approx([peak, peak], rel=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_stock_checkpoint_changes_no_bit(reentrant, any_size):
    def forward(model, x, again):
        def core(x):
            return model.core(x)[0]

        return checkpoint(core, x, use_reentrant=reentrant) if again else core(x)

    model, x = Calls(forward, core=nn.GRU(8, 16, 2)), torch.randn(5, 3, 8, requires_grad=True)
    run = with_sgd(model, "bf16")
    assert_same(*(true_gradients(run, model, probe(model(x, again))) for again in (False, True)))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.RNN(8, 16), "not an LSTM or a GRU, as torch's modules call it"),
        (lambda: nn.LSTM(8, 16, proj_size=4), "a projection"),
        (lambda: nn.LSTM(8, 16), "too small"),
    ],
)
def test_other_forms_go_to_torch(build, reason):
    run = with_sgd(model := build(), "bf16")
    run.backward(probe(model(torch.randn(2, 3, 8))[0]))
    assert taken(run) == [f"recurrent: torch's ({reason})"]


@pytest.mark.parametrize("fault", ["weight", "state", "sizes", "steps"])
def test_shapes_that_do_not_fit_get_torchs_error(fault, any_size):
    run = with_sgd(model := nn.GRU(8, 16), "bf16")
    weights, x, state = list(model.parameters()), torch.randn(6, 8), torch.zeros(1, 3, 16)
    weights[1] = weights[1][:, :15] if fault == "weight" else weights[1]
    sizes = torch.tensor({"sizes": [3, 3, 3], "steps": [3, 1, 2]}.get(fault, [3, 3]))
    state = state[:, :2] if fault == "state" else state
    with run.autocast(), pytest.raises(RuntimeError):
        torch.gru(x, sizes, state, weights, True, 1, 0.0, True, False)
    assert taken(run) == ["recurrent: torch's (unusual shapes)"]


def test_flops_are_counted_as_for_torchs_unrolled_layer(any_size):
    def count():
        with FlopCounterMode(display=False) as counter:
            model(x, state)[0].sum().backward()
        return counter.get_total_flops()

    model, x = nn.GRU(8, 16, 2, bidirectional=True), torch.randn(5, 3, 8)
    state = torch.randn(4, 3, 16, requires_grad=True)
    expected = count()
    run = with_sgd(model, "bf16")
    assert count() == expected > 0
    assert taken(run) == OURS


def test_a_plan_follows_packed_sequences():
    def loss():
        packed = PackedSequence(torch.ones(820, 64), torch.arange(40, 0, -1))
        return model(packed)[0].data.square().mean()

    model = nn.LSTM(64, 64, bidirectional=True)
    plan = halfstep.plan(model, loss, torch.optim.SGD(model.parameters(), 0.1), precision="bf16")
    run = with_sgd(model, "bf16")
    run.backward(loss())
    assert taken(run) == OURS
    assert plan.bytes.activations == pytest.approx(run.report().bytes.activations, rel=0.08)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch reads it at a graph break
def test_a_compiled_model_keeps_it(any_size):
    """The compiler leaves torch's recurrent modules out of its graphs."""
    model, x = (
        Calls(lambda m, x: m.core(x.sin())[0].cos(), core=nn.LSTM(8, 16)),
        torch.ones(5, 3, 8),
    )
    run = with_sgd(model, "bf16")
    found = true_gradients(run, model, probe(torch.compile(model, backend="aot_eager")(x)))
    assert taken(run) == OURS
    assert relative_error(found, true_gradients(run, model, probe(model(x)))) < 1e-2
