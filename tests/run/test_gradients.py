"""Accumulating, unscaling, clipping and clearing."""

import copy
from functools import partial

import pytest
import torch
from support import (
    Again,
    Calls,
    assert_learns_like_fp32,
    assert_same,
    dot,
    gradients,
    loss_of,
    mlp,
    prepare,
    relative_error,
    tolerance,
    train,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep

ONE = torch.ones(1)


def test_backward_calls_add_up_in_fp32(precision):
    model = dot(0.0)
    run = with_sgd(model, precision, lr=1)
    for _ in range(2):
        for _ in range(513):
            run.backward(model(ONE))
        assert model.w.grad.dtype is torch.float32
        assert run.step().grad_norm == 513
    assert run.export()["w"] == -1026


def test_one_backward_keeps_gradients_in_16_bits_also_after_a_long_sum(stored):
    model = dot()
    run = with_sgd(model, stored)
    run.backward(model(ONE))
    run.backward(model(ONE))
    run.step()
    run.backward(model(ONE))
    assert model.w.grad.dtype is model.w.dtype


@pytest.mark.parametrize(
    "use",
    [lambda m, x: x @ m.w, lambda m, x: x * m.w, lambda m, x: x @ m.w.t()],
    ids=["matmul", "product", "view"],
)
@pytest.mark.sampled
def test_a_weight_used_1001_times_has_gradient_1001(use, narrow, arithmetic):
    model = Calls(lambda m, x: sum(use(m, x).sum() for _ in range(1001)), w=torch.ones(1, 1))
    run = with_sgd(model, narrow)
    assert true_gradients(run, model, model(torch.ones(1, 1)))["w"].item() == 1001


def test_a_result_used_1000_times_sums_in_fp32(narrow):
    def forward(model, x):
        shared = x @ model.w
        return sum((shared * 1).sum() for _ in range(1000))

    model = Calls(forward, w=torch.ones(1, 1))
    run = with_sgd(model, narrow)
    found = true_gradients(run, model, model(torch.ones(1, 1)))["w"]
    assert found.item() == pytest.approx(1000, rel=2**-7)


@pytest.mark.parametrize(
    "wrap",
    [lambda *args: Again.apply(*args, True), lambda *args: checkpoint(*args, use_reentrant=True)],
    ids=["own", "stock"],
)
def test_many_uses_within_a_checkpoint_sum_in_fp32(wrap):
    def forward(model):
        def body(x):
            return sum((x * model.w).float() for _ in range(1000))

        return wrap(body, model.v * model.w) + model.w

    model = Calls(forward, w=torch.ones(()), v=torch.ones(()))
    found = true_gradients(with_sgd(model, "bf16"), model, model())
    assert [found[name].item() for name in "wv"] == pytest.approx([2001, 1000], rel=2**-7)


class Silent(torch.autograd.Function):
    """Gives its input no gradient."""

    forward = staticmethod(lambda ctx, x: x * 0)
    backward = staticmethod(lambda ctx, grad: None)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: partial(checkpoint, f, use_reentrant=True)]
)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.filterwarnings("ignore:16-bit rounding")  # of the forward sum, which is not read
def test_a_hook_gets_every_term_though_the_last_is_absent(wrap, create_graph, narrow):
    seen = []

    def reversing(x):
        y = x * 1
        if y.requires_grad:
            y.register_hook(lambda grad: (seen.append(grad.item()), -grad)[1])
        return sum((y * 1 for _ in range(1000)), Silent.apply(y))

    model = Calls(lambda m: wrap(reversing)(m.w), w=torch.ones(()))
    run = with_sgd(model, narrow)
    run.backward(model() / 1024, create_graph=create_graph)
    scale = run.scaler.get_scale() / 1024
    run.unscale()
    assert seen == [1000 * scale]
    assert model.w.grad * 1024 == -1000


@pytest.mark.parametrize("order", ["sda", "dsa", "ads", "dad", "sad", "das"])
def test_sparse_dense_and_absent_terms_add_up_in_any_order(order):
    uses = {
        "s": lambda y: nn.functional.embedding(torch.tensor([0]), y, sparse=True).sum(),
        "d": lambda y: sum((y * 1).float().sum() for _ in range(12)),
        "a": lambda y: Silent.apply(y).sum(),
    }

    def forward(model):
        y = model.w * 1
        return sum(uses[kind](y).float() for kind in order)

    model, dense = Calls(forward, w=torch.ones(2, 1)), 12 * order.count("d")
    found = true_gradients(with_sgd(model, "bf16"), model, model())["w"]
    assert found.flatten().tolist() == [dense + order.count("s"), dense]


def test_an_inner_grad_gets_every_term_though_the_last_is_absent():
    def inner(grad):
        with torch.enable_grad():
            x = grad.detach().requires_grad_()
            return torch.autograd.grad(sum((x * 1 for _ in range(12)), Silent.apply(x)), x)[0]

    model = Calls(lambda m: (y := m.w * 1, y.register_hook(inner))[0], w=torch.ones(()))
    assert true_gradients(with_sgd(model, "bf16"), model, model())["w"] == 12


@pytest.mark.parametrize("plain", [torch.autograd.grad, lambda loss, _: loss.backward()])
def test_a_pass_of_no_run_warns_of_many_uses_but_not_of_parts(plain):
    model = Calls(lambda m, use: sum(use(m.w, i).sum() for i in range(64)), w=torch.ones(64))
    with_sgd(model, "bf16")
    plain(model(lambda w, i: w[i]), model.w)
    with pytest.warns(UserWarning, match="uses 'w' many times") as told:
        for _ in range(3):
            plain(model(torch.mul), model.w)
    assert len(told) == 1


def test_backward_takes_the_arguments_of_torchs(precision):
    model = Calls(lambda m: m.a * m.b, a=torch.ones(2), b=torch.full((2,), 3.0))
    run = with_sgd(model, precision)
    output = model()
    run.backward(output, torch.tensor([1.0, 2.0]), retain_graph=True, inputs=[model.a])
    run.backward(output, gradient=torch.ones(2), inputs=model.a)
    run.unscale()
    assert model.a.grad.tolist() == [6, 9]
    assert model.b.grad is None


def test_inputs_get_true_gradients(precision):
    model, x = dot(3.0), torch.ones(1, requires_grad=True)
    run = with_sgd(model, precision)
    run.backward(model(x))
    run.backward(model(x))
    assert x.grad == 6


def test_unscale_shows_true_gradients_and_step_uses_edits(precision, kernels):
    model = dot(1.0, 2)
    run = with_sgd(model, precision, lr=1)
    run.backward(model(torch.tensor([0.5, 2.0])))
    run.unscale()
    run.unscale()
    assert model.w.grad.tolist() == [0.5, 2]
    model.w.grad.clamp_(max=0.75)
    run.step()
    assert model.w.tolist() == [0.5, 0.25]
    assert model.w.grad is None


def test_scaling_keeps_gradients_that_fp16_would_lose():
    model = dot()
    run = halfstep.prepare(model, torch.optim.SGD(model.parameters()), precision="fp16")
    found = true_gradients(run, model, model(ONE) * 2**-30)
    assert found["w"].item() == 2**-30


@pytest.mark.parametrize("size", [1e-3, 5e3])
@pytest.mark.parametrize("unscale", [False, True])
def test_clipping_sees_the_true_norm(size, unscale, precision, kernels):
    model = dot(0.0, 100)
    run = with_sgd(model, precision, lr=1, clip_norm=1.0)
    run.backward(model(torch.full((100,), size)))
    if unscale:
        run.unscale()
    step = run.step()
    assert (type(step.applied), type(step.grad_norm)) == (bool, float)
    assert step.loss_scale == (8 if "fp16" in precision else 1)
    assert step.grad_norm == pytest.approx(10 * size, rel=0.005)
    assert run.export()["w"].norm().item() == pytest.approx(min(1, step.grad_norm), rel=1e-5)


@pytest.mark.parametrize("off", [None, 0, float("inf")])
def test_clipping_can_be_off(off):
    model = dot(0.0)
    run = with_sgd(model, "bf16", lr=1, clip_norm=off)
    run.backward(model(ONE * 64))
    run.step()
    assert model.w == -64


def test_one_norm_spans_all_models_and_optimizers(precision):
    models = [dot(0.0), dot(0.0)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for model in models]
    run = prepare(models, optimizers, precision, clip_norm=1)
    run.backward(models[0](ONE * 3) + models[1](ONE * 4))
    assert run.step().grad_norm == 5
    assert [state["w"].item() for state in run.export()] == pytest.approx([-0.6, -0.8])


def test_clipping_scaled_gradients_by_hand_is_warned_about():
    model = mlp()
    run = with_sgd(model, "fp16-mixed")
    run.backward(loss_of(model))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.warns(UserWarning, match=r"run\.unscale\(\)"):
        run.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("whose", ["model", "optimizer"])
def test_zero_grad_clears_all_that_is_held(whose, unscale, set_to_none, precision):
    model = dot()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    run = prepare(model, optimizer, precision)
    run.backward(model(ONE))
    run.backward(model(ONE * torch.inf))
    if unscale:
        run.unscale()
    (model if whose == "model" else optimizer).zero_grad(set_to_none)
    run.backward(model(ONE / 4))
    assert run.step().applied
    assert model.w == 0.75


def test_a_bare_backward_works_without_scaling():
    model = dot()
    run = with_sgd(model, "bf16", lr=2**-10)
    for _ in range(512):
        model(ONE).backward()
    run.step()
    assert model.w == 0.5


@pytest.mark.parametrize("as_one_run", [False, True])
def test_a_gan_trains_as_in_fp32(as_one_run, precision):
    models = [mlp(), nn.Linear(4, 1)]
    plain, start = copy.deepcopy(models), copy.deepcopy(nn.ModuleList(models).state_dict())
    noise, real = torch.randn(16, 8), torch.randn(16, 4) + 1

    def losses(generator, critic):
        for _ in range(3):
            yield 0, (critic(generator(noise)) - 1).square().mean()
            yield 1, critic(generator(noise)).square().mean() + (critic(real) - 1).square().mean()

    for index, loss in losses(*plain):
        plain[index].zero_grad()
        loss.backward()
        torch.optim.SGD(plain[index].parameters(), lr=0.1).step()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    if as_one_run:
        runs = [prepare(models, optimizers, precision)] * 2
    else:
        runs = [prepare(*pair, precision) for pair in zip(models, optimizers, strict=True)]
    for index, loss in losses(*models):
        runs[index].backward(loss)
        runs[index].step(optimizer=optimizers[index])
    found, expected = (
        {k: v - start[k] for k, v in nn.ModuleList(copy.deepcopy(side)).state_dict().items()}
        for side in (models, plain)
    )
    assert relative_error(found, expected) < tolerance(precision)


def test_another_runs_backward_leaves_a_pending_sum_alone(precision):
    ours, theirs = dot(), dot()
    run, other = with_sgd(ours, precision, lr=1), with_sgd(theirs, "fp16")
    run.backward(ours(ONE / 4))
    other.backward(theirs(ours(ONE)))
    run.backward(ours(ONE / 4))
    run.step()
    assert ours.w == 0.5
    assert other.step().grad_norm == 1


def test_a_frozen_reference_model_needs_no_optimizer(narrow):
    student, teacher = mlp(), mlp(1).requires_grad_(False)
    x, reference = torch.randn(5, 8), prepare(teacher, None, narrow)
    assert_learns_like_fp32(student, lambda m: (m(x) - teacher(x)).square().mean(), narrow)
    assert reference.state_dict()["masters"] == []


def test_a_gradient_penalty_through_batch_norm(narrow, arithmetic):
    def penalty(model, scaler):
        inputs = x.clone().requires_grad_()
        output = scaler.scale(model(inputs).square().sum())
        (slope,) = torch.autograd.grad(output, inputs, create_graph=True)
        return (slope / scaler.get_scale()).square().mean()

    model, x = mlp(norm=True), torch.randn(32, 8)
    plain = copy.deepcopy(model)
    penalty(plain, halfstep.LossScaler(enabled=False)).backward()
    run = with_sgd(model, narrow)
    found = true_gradients(run, model, penalty(model, run.scaler))
    assert relative_error(found, gradients(plain)) < tolerance(narrow)


def test_evaluation_between_steps_changes_nothing(precision):
    results = []
    for without_grad in (None, torch.no_grad, torch.inference_mode):
        model = mlp(norm=True)
        run = with_sgd(model, precision)
        for seed in range(3):
            if without_grad is not None:
                with without_grad():
                    loss_of(model.eval(), 9)
            train(run, model.train(), [seed])
        results.append(run.export())
    assert_same(results[1:], results[:2])
