"""Where the policy holds, what leaves it, and what it leaves behind."""

import collections
import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F
from support import (
    Calls,
    assert_no_policy_is_active,
    assert_same,
    compute_dtype,
    mlp,
    prepare,
    true_gradients,
    with_sgd,
)
from torch import nn

import halfstep
from halfstep import Policy


def reporter():
    """A module that says in which dtype it multiplies."""
    return Calls(lambda m, x: F.linear(x, m.w).dtype, w=torch.ones(2, 2))


def each_child(**children):
    return Calls(lambda m, x: {name: child(x) for name, child in m.named_children()}, **children)


X = torch.ones(2, 2)


@pytest.mark.parametrize("without_grad", [torch.no_grad, torch.inference_mode])
def test_an_earlier_call_without_gradients_costs_none(without_grad, narrow, arithmetic):
    model, x = mlp(), torch.randn(3, 8)
    run = with_sgd(model, narrow)
    expected = true_gradients(run, model, model(x).sum())
    with run.autocast():
        with without_grad():
            model(x)
        loss = model(x).sum()
    assert_same(true_gradients(run, model, loss), expected)


def test_changed_weights_are_never_served_stale(precision, arithmetic):
    model, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.ones_(model.weight)
    run = with_sgd(model, precision, lr=0.25)
    with run.autocast():
        for expected in (1, 0.75, 0.5):
            output = model(x)
            assert output.item() == expected
            run.backward(output.sum())
            run.step()
        model.load_state_dict({"weight": torch.full((1, 1), 7.0)})
        assert model(x).item() == 7
        model.weight.data.mul_(2)
        assert model(x).item() == 14
        model.weight.data = torch.full_like(model.weight, 3)
        assert model(x).item() == 3


def test_a_submodule_called_directly_is_under_the_policy(narrow):
    model = each_child(inner=reporter())
    with_sgd(model, narrow)
    assert model.inner(X) is model.inner.forward(X) is compute_dtype(narrow)


def test_a_method_that_reads_weights_is_under_the_policy(narrow):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.projection = nn.Linear(2, 2), nn.Parameter(torch.eye(2))

        def encode_text(self, x):
            return self.body(x) @ self.projection

    model = Encoder()
    expected = model.encode_text(X)
    with_sgd(model, narrow)
    torch.testing.assert_close(model.encode_text(X), expected, rtol=0.02, atol=0.01)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


def test_only_the_outermost_call_widens_and_caches_stay(narrow):
    def forward(model, x, memory):
        h = model.layer(x)
        memory.append(h)
        nested = Pair([h], Record(h))
        return {"inner": h.dtype, "nested": nested, "past_key_values": (h,), "given": memory}

    model, memory, dtype = Calls(forward, layer=nn.Linear(2, 2)), [], compute_dtype(narrow)
    run = with_sgd(model, narrow)
    result = model(X, memory)
    assert result["nested"].first[0].dtype is result["nested"].second.value.dtype is torch.float32
    assert result["inner"] is result["past_key_values"][0].dtype is memory[0].dtype is dtype
    assert result["given"] is memory
    assert model.layer(X).dtype is torch.float32
    with run.autocast():
        assert model.layer(X).dtype is dtype


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
@pytest.mark.parametrize("name", ["sentence_embedding", "scores", "token_embeddings"])
def test_of_a_given_batch_only_the_output_of_sentence_transformers_is_widened(kind, name, narrow):
    def forward(model, batch):
        batch["state"] = batch["token_embeddings"] = batch[name] = model.layer(batch["x"])
        return batch

    with_sgd(model := Calls(forward, layer=nn.Linear(2, 2)), narrow)
    batch = kind(x=X, modality="text")
    assert model(batch) is batch
    wide = [key for key, item in batch.items() if getattr(item, "dtype", None) is torch.float32]
    assert wide == ["x", name] and torch.equal(batch[name], batch["state"].float())


def test_a_user_dict_of_outputs_is_copied_and_widened(narrow):
    def forward(model, x):
        model.kept = collections.UserDict(y=model.layer(x))
        return model.kept

    with_sgd(model := Calls(forward, layer=nn.Linear(2, 2)), narrow)
    assert type(result := model(X)) is collections.UserDict and result["y"].dtype is torch.float32
    assert model.kept["y"].dtype is compute_dtype(narrow)


def test_the_model_may_choose_a_dtype_with_stock_autocast(narrow, arithmetic):
    def forward(model, x):
        with torch.autocast("cpu", torch.float16):
            half = model.inner(x)
        with torch.autocast("cpu", enabled=False):
            full = model.inner(x)
        return half, full, model.inner(x)

    model = Calls(forward, inner=reporter())
    with_sgd(model, narrow)
    assert model(X) == (torch.float16, torch.float32, compute_dtype(narrow))


def test_a_model_called_by_another_keeps_its_own_policy(precision, narrow):
    inner = reporter()
    outer = Calls(lambda m, x: (m.own(x), inner(x), m.own(x)), own=reporter())
    prepare(inner, None, precision)
    with_sgd(outer, narrow)
    assert outer(X) == tuple(map(compute_dtype, (narrow, precision, narrow)))


def test_a_leftover_autocast_does_not_change_the_policy(narrow):
    model = reporter()
    with_sgd(model, narrow)
    with torch.autocast("cpu", torch.float16):
        assert model(X) is compute_dtype(narrow)
    assert_no_policy_is_active()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_interruption_leaves_nothing_behind(error, where, narrow, arithmetic):
    def fail(*_):
        raise error

    model, x = mlp(), torch.randn(3, 8)
    run = with_sgd(model, narrow)
    expected = true_gradients(run, model, model(x).sum())
    hook = model[2].register_forward_hook(
        fail if where == "forward" else lambda _, args, output: output.register_hook(fail) and None
    )
    with pytest.raises(error):
        run.backward(model(x).sum())
    assert_no_policy_is_active()
    hook.remove()
    model.zero_grad()
    assert_same(true_gradients(run, model, model(x).sum()), expected)


def test_forward_keeps_its_signature():
    model = nn.MultiheadAttention(4, 2)
    expected = inspect.signature(model.forward)
    with_sgd(model, "bf16")
    assert inspect.signature(model.forward) == expected


class Router(Calls):
    pass


@pytest.mark.parametrize("key", ["kept", "k*t", Router])
@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_a_module_override_covers_all_inside_it(key, weights, arithmetic):
    model = each_child(kept=Router(lambda m, x: m.inner(x), inner=reporter()), other=reporter())
    with_sgd(model, Policy("bf16", weights, modules={key: "fp32"}))
    assert model(X) == {"kept": torch.float32, "other": torch.bfloat16}
    assert model.kept.inner(X) is model.kept.inner.w.dtype is torch.float32
    assert model.other.w.dtype is compute_dtype(weights)


def test_the_last_and_the_innermost_override_win():
    model = each_child(a=each_child(b=reporter(), c=reporter()), d=reporter())
    run = with_sgd(model, Policy("fp32", modules={"a": "bf16", "a.*": "fp32", "a.c": "fp16"}))
    assert model(X) == {"a": {"b": torch.float32, "c": torch.float16}, "d": torch.float32}
    assert run.scaler.is_enabled()


def test_an_override_of_a_container_reaches_its_members():
    model = Calls(lambda m, x: m.layers[0](x), layers=nn.ModuleList([reporter()]))
    with_sgd(model, Policy("bf16", "bf16", modules={"layers": "fp32"}))
    assert model(X) is torch.float32


@pytest.mark.parametrize("key", ["softmax", "torch.Softmax", torch.softmax, F.softmax])
def test_an_operation_override_covers_every_spelling(key):
    policy = Policy("bf16", operations={key: "bf16", "matmul": "fp32", "tanh": "fp32"})
    half = X.bfloat16()
    with prepare(nn.Identity(), None, policy).autocast():
        assert X.softmax(0).dtype is F.softmax(X, 0).dtype is torch.bfloat16
        assert (half @ half).dtype is half.tanh().dtype is torch.float32


def test_a_policy_is_a_frozen_value():
    policy = Policy("FP16", modules={nn.LayerNorm: torch.float32}, operations={"exp": "half"})
    rebuilt = eval(repr(policy), {"Policy": Policy, "torch": torch})
    assert rebuilt == policy != Policy("fp16")
    assert hash(rebuilt) == hash(policy)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.compute = torch.bfloat16


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("auto", "bf16-mixed"),
        ("BFloat16", "bf16"),
        (torch.bfloat16, "bf16"),
        ("bf16-true", "bf16"),
        (" BF16_Mixed ", "bf16-mixed"),
        ("16-mixed", "fp16-mixed"),
        (16, "fp16-mixed"),
        (torch.float16, "fp16"),
        ("32-true", "fp32"),
        (torch.float32, "fp32"),
    ],
)
def test_precisions_are_read_in_the_usual_spellings(spelling, meaning):
    model = reporter()
    run = halfstep.prepare(model, precision=spelling, state="Exact")
    assert model(X) is compute_dtype(meaning)
    assert model.w.dtype is (torch.float32 if "mixed" in meaning else compute_dtype(meaning))
    assert run.scaler.get_scale() == (65536 if "fp16" in meaning else 1)
