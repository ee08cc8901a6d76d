"""Recurrent and attention layers, which take kernel paths of their own."""

import copy
from functools import partial

import pytest
import torch
from support import (
    Calls,
    assert_learns_like_fp32,
    assert_same,
    compute_dtype,
    gradients,
    probe,
    relative_error,
    tolerance,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections", "ignore:The PyTorch API of nested tensors"
)

RECURRENT = {
    "rnn": lambda: nn.RNN(5, 6),
    "relu rnn": lambda: nn.RNN(5, 6, nonlinearity="relu", bias=False),
    "gru": lambda: nn.GRU(5, 6, 2, bidirectional=True),
    "lstm": lambda: nn.LSTM(5, 6, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(5, 6, proj_size=3),
}


def first(result):
    return first(result[0]) if isinstance(result, tuple) else result


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.sampled
def test_recurrent_layers(name, packed, narrow, arithmetic):
    model, x = RECURRENT[name](), torch.randn(7, 3, 5)
    x = pack_padded_sequence(x, [4, 7, 2], enforce_sorted=False) if packed else x

    def loss(model):
        _, state = model(x)
        output, state = model(x, state)
        assert first(output).dtype is first(state).dtype is torch.float32
        return probe(first(output)) + probe(first(state))

    run, _ = assert_learns_like_fp32(model, loss, narrow, slack=2)
    with run.autocast(), torch.no_grad():
        output, state = model(x)
    *hidden, memory = state if isinstance(state, tuple) else (state,)
    assert {each.dtype for each in (first(output), *hidden)} == {compute_dtype(narrow)}
    is_wide = memory.is_cpu and "rnn" not in name
    assert memory.dtype is (torch.float32 if is_wide else compute_dtype(narrow))


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.sampled
def test_cells(kind, narrow, arithmetic):
    xs = torch.randn(6, 3, 5)

    def loss(cell):
        state = None
        for x in xs:
            state = cell(x, state)
        return probe(first(state))

    assert_learns_like_fp32(kind(5, 6), loss, narrow)


def last(state):
    return state[-1] if isinstance(state, tuple) else state


def by_cell(model, xs, state=None):
    for x in xs:
        state = model.layer(x, state)
    return last(state)


def in_calls_of(steps):
    def forward(model, xs, state=None):
        for some in xs.split(steps):
            _, state = model.layer(some, state)
        return last(state)

    return forward


def by_hand(model, xs):
    terms, gates = model.layer(xs).chunk(2, -1)
    state = terms[0]
    for gate, term in zip(gates.sigmoid(), terms, strict=True):
        state = gate * state + term
    return state


def by_hand_in_steps(model, xs):
    state = model.layer(xs[0])[:, :16]
    for x in xs:
        term, gate = model.layer(x).chunk(2, -1)
        state = (state - term) * gate.sigmoid() + term
    return state


def doubling(inputs, width):
    return nn.Linear(inputs, 2 * width)


SLOW = {
    "by hand": (doubling, by_hand),
    "by hand in steps": (doubling, by_hand_in_steps),
    "lstm cell": (nn.LSTMCell, by_cell),
    "gru cell": (nn.GRUCell, by_cell),
    "lstm by steps": (nn.LSTM, in_calls_of(1)),
    "gru by steps": (nn.GRU, in_calls_of(1)),
    "gru by eights": (nn.GRU, in_calls_of(8)),
    "small lstm": (nn.LSTM, in_calls_of(300)),
    "projected lstm": (partial(nn.LSTM, proj_size=3), in_calls_of(1)),
}


@pytest.mark.parametrize(("kind", "forward"), SLOW.values(), ids=SLOW)
def test_a_gate_that_forgets_slowly_keeps_its_memory(kind, forward, arithmetic):
    model, xs = Calls(forward, layer=kind(8, 16)), torch.rand(300, 2, 8).bfloat16().float()
    next(each for name, each in model.named_parameters() if "bias" in name).data[16:32] = 6
    exact = copy.deepcopy(model.bfloat16().float()).double()
    (expected := exact(xs.double())).sum().backward()
    run = with_sgd(model, "bf16")
    assert relative_error(found := model(xs), expected) < 0.005
    with torch.no_grad():
        assert relative_error(model(xs), expected) < 0.005
    assert relative_error(true_gradients(run, model, found.sum()), gradients(exact)) < 0.02


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])
def test_the_buffer_of_a_state_may_be_overwritten_before_backward(kind):
    def gradients_after(edit):
        buffer = torch.ones(1, 6)
        result = layer(torch.ones(1, 5), (buffer, buffer) if "LSTM" in kind.__name__ else buffer)
        edit(buffer)
        return true_gradients(run, layer, probe(first(result)))

    run = with_sgd(layer := kind(5, 6), "bf16")
    assert_same(gradients_after(torch.zero_), gradients_after(torch.clone))


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("shape", [(1, 6), (3, 1)])
def test_a_cell_refuses_a_state_that_would_broadcast(kind, shape):
    with_sgd(cell := kind(5, 6), "bf16")
    state = torch.zeros(shape)
    with pytest.raises(RuntimeError, match=r"batch size|inconsistent"):
        cell(torch.ones(3, 5), state if kind is nn.GRUCell else (torch.zeros(3, 6), state))


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_cell_without_biases_or_a_batch(kind, arithmetic):
    model, xs = Calls(by_cell, layer=kind(5, 6, bias=False)), torch.randn(4, 5)
    assert_learns_like_fp32(model, lambda m: probe(m(xs)), "bf16")


@pytest.mark.parametrize(("heads", "positions"), [(1, 8), (1, 100), (500, 2)])
def test_short_attention_far_from_zero(heads, positions, arithmetic, our_products):
    attend = partial(nn.functional.scaled_dot_product_attention, enable_gqa=True)
    key, value = torch.randn(2, 1, 1, positions, 64) + 4
    query = torch.rand(1, heads, positions, 64)
    model = Calls(lambda m: attend(m.q, m.k, m.v), q=query, k=key, v=value).bfloat16().float()
    (exact := copy.deepcopy(model).double())()[..., 0].sum().backward()
    found = true_gradients(with_sgd(model, "bf16"), model, model()[..., 0].sum())
    assert all(relative_error(found[k], each) < 0.01 for k, each in gradients(exact).items())


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.sampled
def test_a_long_sequence_sums_its_gradients_in_fp32(kind, narrow, arithmetic):
    x = torch.ones(1000, 1, 2)
    assert_learns_like_fp32(kind(2, 4), lambda m: m(x)[0].mean() * 8, narrow)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("options", [{}, {"kdim": 8, "vdim": 8, "add_bias_kv": True}])
@pytest.mark.sampled
def test_multihead_attention(options, need_weights, narrow, arithmetic):
    model = nn.MultiheadAttention(8, 2, batch_first=True, **options)
    x, bias = torch.randn(2, 5, 8), torch.randn(5, 5)
    padding = torch.zeros(2, 5).index_fill(1, torch.tensor(4), -torch.inf)

    def loss(model):
        return probe(model(x, x, x, padding, need_weights, attn_mask=bias)[0])

    assert_learns_like_fp32(model, loss, narrow)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo().min])
@pytest.mark.parametrize("name", ["attn_mask", "key_padding_mask"])
def test_a_row_under_a_finite_mask_has_finite_weights(name, fill, narrow, arithmetic):
    x, mask = torch.randn(5, 5, 8), torch.zeros(5, 5)
    mask[2], mask[:, 4] = fill, -torch.inf
    model = nn.MultiheadAttention(8, 2)
    assert_learns_like_fp32(model, lambda m: probe(m(x, x, x, **{name: mask})[0]), narrow)


def test_the_table_holds_inside_multihead_attention(narrow, arithmetic):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    with with_sgd(model, narrow).autocast():
        output, weights = model(x, x, x, average_attn_weights=False)
    assert (output.dtype, weights.dtype) == (compute_dtype(narrow), torch.float32)


@pytest.mark.sampled
def test_transformer_in_training_and_evaluation(precision, arithmetic):
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, activation="gelu", batch_first=True)
    source, target = torch.randn(2, 6, 16), torch.randn(2, 4, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(4),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    _, plain = assert_learns_like_fp32(
        model, lambda m: probe(m(source, target, **masks)), precision
    )
    for without_grad in (torch.no_grad, torch.inference_mode):
        with without_grad():
            found, expected = (m.eval()(source, target, **masks) for m in (model, plain))
        assert found.dtype is torch.float32
        assert relative_error(found, expected) < tolerance(precision)
