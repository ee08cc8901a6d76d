"""A stock checkpoint replays under the policy that it recorded under."""

import functools
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import (
    Again,
    Calls,
    assert_no_policy_is_active,
    assert_same,
    gradients,
    on_hooks,
    prepare,
    probe,
    relative_error,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import halfstep


def function(model, x):
    return F.linear(F.linear(x, model.w).softmax(-1), model.w).exp()


def in_fp32(model, x, wrap):
    with torch.autocast("cpu", enabled=False):
        return wrap(model.block, x)


def nested(model, x, wrap):
    return wrap(lambda x: function(model, wrap(model.block, x)), x)


@torch.autocast("cpu", enabled=False)  # as a decorator, it switches torch's cast cache on
def guarded(model, x):
    return model.block(F.linear(x.to(model.w.dtype), model.w).float() @ model.w)


@torch.autocast("cpu", torch.bfloat16)
def narrowed(model, x):
    return model.block(function(model, x))


@torch.autocast("cpu", enabled=False)
def within_a_guard(model, x, wrap):
    return wrap(lambda x: guarded.__wrapped__(model, x), x)


def partial_gate(gate):
    gate = gate.detach()
    return lambda x: (x * gate).sin()


def off_then_on(model, x, wrap):
    def body(x):
        x = x @ x.T @ x
        with torch.autocast("cpu", torch.bfloat16):
            return function(model, x)

    with torch.autocast("cpu", enabled=False):
        return wrap(body, x / 4)


INSIDE = {
    "casts off, and on again": off_then_on,
    "a decorator that guards": lambda m, x, wrap: wrap(lambda x: guarded(m, x), x),
    "a decorator that casts": lambda m, x, wrap: wrap(lambda x: narrowed(m, x), x),
    "a gate alone": lambda m, x, wrap: wrap(partial_gate(m.block(x).sigmoid()), F.linear(x, m.w)),
    "within a decorator": within_a_guard,
    "module": lambda m, x, wrap: wrap(m.block, x).exp(),
    "function": lambda m, x, wrap: wrap(lambda x: function(m, x), x),
    "function calling a module": lambda m, x, wrap: wrap(lambda x: m.block(x).exp(), x),
    "attention": lambda m, x, wrap: wrap(lambda x: m.attention(x, x, x)[0], x),
    "nested": nested,
    "nested functions": lambda m, x, wrap: wrap(
        lambda x: wrap(lambda x: function(m, x), x).sin(), x
    ),
    "casts off": in_fp32,
}


def under_stock_autocast(model, x, wrap):
    with torch.autocast("cpu", torch.bfloat16):
        return wrap(lambda x: (model.block(x) @ x.T).softmax(-1).exp(), x)


OUTSIDE = {
    "under stock autocast": under_stock_autocast,
    "whole model": lambda m, x, wrap: wrap(lambda x: m(x, lambda f, x: f(x)), x),
    "a guard in the model": lambda m, x, wrap: wrap(lambda x: m(x, lambda _, x: guarded(m, x)), x),
    "submodule": lambda m, x, wrap: wrap(m.block, x),
    "function of submodules": lambda m, x, wrap: wrap(lambda x: m.block(m.block(x) @ x.T @ x), x),
}


def gradients_with(wrap, place, precision, backward):
    torch.manual_seed(0)
    model = Calls(
        INSIDE.get(place, INSIDE["module"]),
        w=torch.randn(8, 8) / 3,
        block=nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, 8)),
        attention=nn.MultiheadAttention(8, 2),
    )
    run = prepare(model, None, precision, scaler=halfstep.LossScaler(enabled=False))
    x = torch.randn(4, 8, requires_grad=True)
    loss = probe(OUTSIDE[place](model, x, wrap) if place in OUTSIDE else model(x, wrap))
    if backward == "grad":
        return torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True)
    run.backward(loss) if backward == "run" else loss.backward()
    return x.grad, {name: grad.to(model.w.dtype) for name, grad in gradients(model).items()}


@pytest.mark.parametrize(
    ("reentrant", "backward"),
    [(True, "run"), (True, "bare"), (False, "run"), (False, "bare"), (False, "grad")],
)
@pytest.mark.parametrize("place", [*INSIDE, *OUTSIDE])
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16"])
@pytest.mark.sampled
def test_checkpointing_changes_no_gradient(place, reentrant, backward, precision, arithmetic):
    def wrap(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    expected = gradients_with(lambda function, x: function(x), place, precision, backward)
    assert_same(gradients_with(wrap, place, precision, backward), expected)
    assert_no_policy_is_active()


LOSSES = {
    "a square head": lambda x, w: F.linear(x.to(w.dtype), w),
    "a head of another shape": lambda x, w: F.linear(x.to(w.dtype)[None], w[:5]),
    "padding": lambda x, w: F.pad(x.to(w.dtype) @ w, (2, 0), mode="replicate"),
}


@pytest.mark.filterwarnings("ignore:In a checkpoint or under")
@pytest.mark.parametrize("autocast", [{"enabled": False}, {}, {"cache_enabled": False}])
@pytest.mark.parametrize("head", LOSSES.values(), ids=LOSSES)
def test_a_checkpoint_outside_the_model_replays_without_the_policy(head, autocast, arithmetic):
    def found(wrap):
        torch.manual_seed(0)
        model = Calls(lambda m, x: m.body(x), body=nn.Linear(8, 8), w=torch.randn(8, 8))
        run = with_sgd(model, "bf16")
        with torch.autocast("cpu", **autocast):
            loss = probe(wrap(head, model(torch.randn(4, 8)), model.w))
        return true_gradients(run, model, loss)

    expected = found(lambda function, *args: function(*args))
    inner = functools.partial(checkpoint, use_reentrant=False)
    assert relative_error(found(inner), expected) < 2**-8
    nested = found(lambda head, *args: checkpoint(inner, head, *args, use_reentrant=True))
    assert relative_error(nested, expected) < 2**-7


def without_the_cache(model, x, wrap):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        return wrap(lambda x: model.block(x @ x.T / 4) @ model.block(x).softmax(-1), x)


def around_the_model(model, x, wrap):
    def body(x):
        return F.linear(model.block(x).to(model.w.dtype), model.w)

    return wrap(body, x)


@pytest.mark.parametrize(
    ("place", "wrap"),
    [
        *((place, on_hooks) for place in ("function", "attention", "casts off")),
        *((place, on_hooks) for place in ("a decorator that guards", "casts off, and on again")),
        (around_the_model, on_hooks),
        (without_the_cache, functools.partial(checkpoint, use_reentrant=False)),
        (without_the_cache, functools.partial(checkpoint, use_reentrant=True)),
    ],
)
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_square_operands_are_not_swapped_in_a_replay(place, wrap, precision, arithmetic):
    def found(wrap):
        torch.manual_seed(0)
        parts = {"block": nn.Linear(8, 8), "attention": nn.MultiheadAttention(8, 2)}
        model = Calls(INSIDE.get(place), w=torch.randn(8, 8) / 3, **parts)
        run, x = with_sgd(model, precision), torch.randn(8, 8, requires_grad=True)
        output = model(x, wrap) if place in INSIDE else place(model, x, wrap)
        return {**true_gradients(run, model, probe(output)), "x": x.grad}

    assert relative_error(found(wrap), found(lambda function, x: function(x))) < 2**-7


LAYOUTS = {
    "attention": lambda h: (h @ h.mT / 64).softmax(-1) @ h,
    "a norm": lambda h: F.layer_norm(h.mT, [128]),
    "a gate": lambda h: h.mT.sigmoid() * h.mT,
    "a gate of a slice": lambda h: h.mT[:, 1:].tanh()[..., 1:] * h[:, 1:, 1:],
    "an expanded operand": lambda h: h[:1].mT.expand(8, -1, -1) @ h,
}


@pytest.mark.filterwarnings("ignore:.*pin")
@pytest.mark.parametrize("function", LAYOUTS.values(), ids=LAYOUTS)
def test_hooks_may_give_a_saved_tensor_back_in_another_layout(function, arithmetic):
    def found(hooks):
        torch.manual_seed(0)
        model = Calls(lambda m: function(m.w * 1), w=torch.randn(8, 128, 128))
        run = with_sgd(model, "bf16")
        with hooks:
            output = model()
        return true_gradients(run, model, probe(output))

    assert relative_error(found(save_on_cpu(pin_memory=True)), found(nullcontext())) < 2**-8


def test_an_unpack_hooks_own_arithmetic_is_not_cast(arithmetic):
    def forward(model, hooks):
        with hooks:
            return model.w.cumsum(0).softmax(-1)

    def found(hooks):
        model = Calls(forward, w=torch.linspace(0, 1, 64).view(8, 8))
        run = with_sgd(model, "bf16-mixed")
        return true_gradients(run, model, probe(model(hooks)))

    lossless = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), torch.eye(8).matmul)
    assert_same(found(lossless), found(nullcontext()))


def test_a_saved_tensor_can_be_read_outside_a_backward_pass():
    model, x = nn.Linear(8, 8), torch.randn(8, 8, requires_grad=True)
    prepare(model, None, "bf16")
    result = checkpoint(lambda x: model(x) @ x, x, use_reentrant=False)
    assert torch.equal(result.grad_fn._saved_self, model(x))


@pytest.mark.parametrize("wrap", [on_hooks, functools.partial(checkpoint, use_reentrant=False)])
@pytest.mark.parametrize("other_precision", ["bf16", "fp16-mixed"])
def test_a_replay_calls_another_runs_layer_and_its_own_root_as_it_first_did(wrap, other_precision):
    def found(wrap):
        def body(x):
            with torch.autocast("cpu", enabled=False):
                x = model(x.float())
            return (h := teacher[0](x)) @ h.T

        torch.manual_seed(0)
        model, teacher = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)).requires_grad_(False)
        run, x = with_sgd(model, "bf16-mixed"), torch.randn(8, 8, requires_grad=True)
        prepare(teacher, None, other_precision)
        with run.autocast():
            loss = probe(wrap(lambda x: body(x * 2 @ x).tanh(), x))
        return true_gradients(run, model, loss), x.grad

    assert_same(found(wrap), found(lambda function, x: function(x)))


def test_a_module_that_another_run_calls_back_replays_in_its_own_dtype(arithmetic):
    def found(wrap):
        torch.manual_seed(0)
        other = Calls(lambda _, call, x: call(x))
        model = Calls(lambda m, x: wrap(lambda x: other(m.block, x), x), block=nn.Linear(8, 8))
        run, x = with_sgd(model, "bf16-mixed"), torch.randn(8, 8, requires_grad=True)
        prepare(other, None, "fp32")
        return true_gradients(run, model, probe(model(x))), x.grad

    assert_same(found(on_hooks), found(lambda function, x: function(x)))


@pytest.mark.parametrize("also_outside", [False, True])
def test_a_hand_written_checkpoint_gives_a_parameter_of_no_run_its_true_gradient(also_outside):
    model, free = Calls(lambda m: m.w * 2, w=torch.ones(1)), nn.Parameter(torch.full((1,), 3.0))
    run = with_sgd(model, "fp16")
    loss = Again.apply(free.mul, Again.apply(free.mul, model(), True), True)
    assert true_gradients(run, model, loss + free if also_outside else loss) == {"w": 18}
    assert free.grad == 12 + also_outside
    with pytest.warns(UserWarning, match="may keep the loss scale"):
        run.backward(Again.apply(free.mul, model(), False))


@pytest.mark.parametrize("memory", [None, "min"])
def test_a_checkpoint_that_hooks_put_around_a_module(memory, arithmetic):
    from torch.distributed._composable import checkpoint as by_hooks

    def found(wrap):
        torch.manual_seed(0)
        blocks = [Calls(function, w=torch.randn(8, 8) / 3) for _ in range(2)]
        model = nn.Sequential(*map(wrap, blocks))
        run = with_sgd(model, "bf16", memory=memory)
        return true_gradients(run, model, probe(model(torch.randn(8, 8, requires_grad=True))))

    assert_same(found(by_hooks), found(lambda block: block))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.sampled
def test_fp32_sums_inside_a_checkpoint_are_in_fp32(reentrant, narrow):
    def forward(model, x):
        def uses(x):
            return sum((x * model.w).sum() for _ in range(1001))

        return checkpoint(uses, x, use_reentrant=reentrant)

    model = Calls(forward, w=torch.ones(1))
    run = with_sgd(model, narrow)
    found = true_gradients(run, model, model(torch.ones(1, requires_grad=True)))
    assert found["w"].item() == 1001


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("also_outside", [False, True])
def test_a_tensor_of_no_run_gets_its_true_gradient(also_outside, reentrant, precision):
    def forward(model, x):
        wrap = functools.partial(checkpoint, use_reentrant=reentrant)
        x = wrap(lambda x: wrap(lambda x: x * model.w * free, x) * free, x)
        return wrap(lambda x: x * free, x)

    free, x = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    model = Calls(forward, w=torch.full((1,), 3.0))
    run = with_sgd(model, precision)
    loss = model(x) + free if also_outside else model(x)
    run.backward(loss, retain_graph=True)
    assert true_gradients(run, model, loss) == {"w": 2}
    assert (free.grad, x.grad) == (18 + 2 * also_outside, 6)


def test_a_checkpoint_keeps_no_activation_alive(narrow):
    inner = []

    def block(x):
        inner.append(weakref.ref((h := F.linear(x, model.w)).untyped_storage()))
        return h.sin()

    model = Calls(lambda m, x: checkpoint(block, x, use_reentrant=False), w=torch.ones(2, 2))
    run = with_sgd(model, narrow)
    gc.disable()
    try:
        x = torch.ones(2, requires_grad=True) * 2
        loss, given = model(x).sum(), weakref.ref(x)
        assert inner[0]() is None
        run.backward(loss)
        del x, loss
        assert given() is None
    finally:
        gc.enable()
