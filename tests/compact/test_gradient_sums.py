"""Under compact state a large bf16 gradient adds up in 24 bits, and `.grad` shows the first 16."""

import copy

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocated
from support import Calls, assert_same, gradients, prepare, relative_error, tolerance, with_sgd
from tied import Tied, exact_gradients, loss_of, lower_thresholds

pytestmark = pytest.mark.usefixtures("our_products")

WIDTH = 104  # so that every matrix is large enough for compact state
USES = {
    "linear": lambda w, n: F.linear(torch.ones(n, 64), w),
    "product": lambda w, n: torch.ones(n, 80) @ w,
    "embedding": lambda w, n: F.embedding(torch.arange(80).repeat(n), w),
}


@pytest.fixture(autouse=True)
def _small(monkeypatch, arithmetic):
    lower_thresholds(monkeypatch.setattr)
    monkeypatch.setattr("halfstep.ops.sums._TILE_ON_CPU", 2000)


def counting(use="linear", terms=(256, 1)):
    """A run, and a function that adds a whole number to every entry of its one gradient."""
    model = Calls(lambda m, n: USES[use](m.w, n).sum(), w=torch.zeros(80, 64))
    run = with_sgd(model, "bf16", lr=1.0, state="compact")

    def add(*numbers):
        for number in numbers:
            run.backward(model(number))

    add(*terms)
    return run, model.w, add


def accumulated(calls, model=None, **options):
    model = model or Tied(WIDTH)
    run = with_sgd(model, "bf16", **options)
    for seed in range(calls):
        run.backward(loss_of(model, seed))
    return run, model


@pytest.mark.parametrize("use", USES)
def test_small_terms_are_not_lost(use, kernels):
    """A bf16 sum of ones stops at 256."""
    run, weight, _ = counting(use, (256, 1, 1, 1, 1))
    assert_same(weight.grad, torch.full_like(weight, 260))
    run.step()
    assert run.export()["w"].eq(-260).all()


@pytest.mark.parametrize("use", ["linear", "product"])
def test_a_later_term_is_not_rounded_by_itself(use, kernels):
    """In bf16, 259 would be 260, and the sum would show as 262."""
    _, weight, _ = counting(use, (1, 259))
    assert_same(weight.grad, torch.full_like(weight, 260))


def test_the_sum_is_within_one_rounding_of_that_in_fp32():
    narrow, wide = (gradients(accumulated(16, state=s)[1]) for s in ("compact", "exact"))
    exact = exact_gradients(range(16), WIDTH)
    for name in (name for name in exact if exact[name].ndim == 2):
        assert (narrow[name].dtype, wide[name].dtype) == (torch.bfloat16, torch.float32)
        once = relative_error(wide[name].bfloat16(), wide[name])
        assert relative_error(narrow[name], wide[name]) < 1.01 * once
    assert relative_error(narrow, exact) < tolerance("bf16") / 8


def test_memory_changes_no_bit():
    found = [accumulated(4, state="compact", memory=each)[1] for each in (None, "min", "1GiB")]
    assert_same([gradients(model) for model in found[1:]], [gradients(found[0])] * 2)


def test_the_users_clipping_is_the_runs():
    (own, model), (ours, _) = (accumulated(3, state="compact", clip_norm=c) for c in (None, 0.1))
    before = own.export()
    own.unscale()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert ours.step().grad_norm == pytest.approx(float(norm), rel=2**-7)
    own.step()
    moved = [{name: run.export()[name] - before[name] for name in before} for run in (own, ours)]
    assert relative_error(*moved) < tolerance("bf16")


@pytest.mark.parametrize("edit", [lambda w: w.grad.fill_(512), lambda w: torch.full_like(w, 512)])
def test_after_an_edit_the_sum_goes_on_from_that_in_fp32(edit):
    _, weight, add = counting()
    weight.grad = edit(weight)
    add(1)
    assert_same(weight.grad, torch.full((80, 64), 513.0))


def test_a_term_that_autograd_adds_joins_all_24_bits():
    _, weight, add = counting()
    weight.register_hook(lambda grad: None)
    add(2)
    assert_same(weight.grad, torch.full((80, 64), 259.0))


def test_padding_gets_nothing():
    model = Calls(lambda m: F.embedding(torch.tensor([79, 2]), m.w, -1), w=torch.zeros(80, 64))
    run = with_sgd(model, "bf16", state="compact")
    for _ in range(3):
        run.backward(model().sum())
    assert model.w.grad[2].eq(3).all() and model.w.grad.sum() == 3 * 64


def test_it_takes_three_bytes_until_the_gradient_goes():
    run, weight, add = counting(terms=(1, 1, 1))
    assert run.report().bytes.gradients == 3 * weight.numel()
    weight.grad = None

    def work():
        add(1, 1)
        weight.grad = None

    assert allocated(work)[-1] < weight.numel()


def test_fp16_sums_stay_in_fp32():
    model = Tied(WIDTH)
    run = with_sgd(model, "fp16", state="compact")
    for seed in range(2):
        run.backward(loss_of(model, seed))
    assert {grad.dtype for grad in gradients(model).values()} == {torch.float32}


def test_a_step_that_is_saved_halfway_resumes_to_the_bit():
    def started():
        model = Tied(WIDTH)
        return prepare(model, torch.optim.AdamW(model.parameters()), state="compact"), model

    runs = [started(), started()]
    for seed in range(3):
        runs[0][0].backward(loss_of(runs[0][1], seed))
    runs[1][0].load_state_dict(copy.deepcopy(runs[0][0].state_dict()))
    for run, model in runs:
        run.backward(loss_of(model, 3))
    assert_same(*(gradients(model) for _, model in runs))
