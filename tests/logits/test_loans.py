"""A head borrows its weight. Its logits keep their values, or say that they cannot."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from logits.heads import Language, shrink, tokens, with_and_without
from memory.watching import allocator_peak
from support import Calls, prepare, with_sgd
from torch import nn

from halfstep.stepping import lending

IDS = tokens()


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)


def loss_of(logits):
    return F.cross_entropy(logits.mT, IDS)


def step(model, run):
    run.backward(loss_of(model(IDS)))
    run.step()


def state_of_another():
    return with_sgd(Language(), "bf16").state_dict()


FORESEEN = {
    "step": step,
    "load": lambda model, run: run.load_state_dict(state_of_another()),
    "model": lambda model, run: model.load_state_dict(Language().state_dict()),
    "layer": lambda model, run: model.head.load_state_dict(Language().head.state_dict()),
    "detach": lambda model, run: (run.detach(), nn.init.zeros_(model.head.weight)),
    "data =": lambda model, run: setattr(model.head.weight, "data", -model.head.weight.data),
}
UNFORESEEN = {
    "in place": lambda weight: nn.init.normal_(weight),
    "data": lambda weight: weight.data.neg_(),
    "swapped rows": lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
    "one bit in numpy": lambda weight: weight.data.view(torch.int16).numpy()[-1, -1:].__ixor__(1),
}


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
@pytest.mark.parametrize("change", FORESEEN)
def test_they_keep_the_values_of_their_forward_pass(change, precision):
    found = []
    for model, run in with_and_without(Language(), precision):
        logits, old = model(IDS), model.head.weight.detach().clone()
        FORESEEN[change](model, run)
        assert not torch.equal(model.head.weight, old)
        found.append([logits.argmax(-1), logits.detach() + 0])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_they_outlast_the_writes_of_an_optimizer_with_a_closure():
    model, seen = Language(), []
    run = prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=3))

    def closure():
        seen.append((logits := model(IDS), model(IDS).data))
        run.backward(loss := loss_of(logits))
        return loss

    run.step(closure)
    assert not torch.equal(seen[0][1], seen[-1][1])
    assert all(torch.equal(*pair) for pair in seen)


@pytest.mark.parametrize("then_step", [False, True])
@pytest.mark.parametrize("edit", UNFORESEEN)
def test_any_other_write_is_an_error(edit, then_step):
    model = Language()
    run = with_sgd(model, "bf16")
    logits, whole = model(IDS), model(IDS)
    values = whole.data.clone()
    UNFORESEEN[edit](model.head.weight)
    if then_step:
        step(model, run)
    for use in (loss_of, torch.Tensor.tolist, lambda x: x.argmax(-1), lambda x: x.detach()[0] + 0):
        with pytest.raises(RuntimeError, match=r"'head.weight'.*logits\.data"):
            use(logits).sum().item()
    assert torch.equal(whole, values)


def test_a_freed_weight_is_an_error_and_one_that_is_put_back_is_none():
    model = Language().requires_grad_(False)
    prepare(model)
    logits, expected, weight = model(IDS), model(IDS).data, model.head.weight
    saved = weight.clone()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="or freed"):
        logits.argmax(-1)
    weight.untyped_storage().resize_(saved.nbytes)
    weight.copy_(saved)
    assert torch.equal(logits, expected)


def test_a_small_weight_outlasts_any_write(monkeypatch):
    model = Language()
    monkeypatch.setattr(lending, "LEAST_LENT", model.head.weight.numel() + 1)
    with_sgd(model, "bf16")
    logits, expected = model(IDS), model(IDS).data
    model.head.weight.data.zero_()
    assert torch.equal(logits, expected)


def test_they_outlast_an_optimizer_that_is_not_the_runs():
    model = Language()
    run, optimizer = prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)
    logits, expected, old = model(IDS), model(IDS).data, model.head.weight.detach().clone()
    run.backward(loss_of(logits))
    optimizer.step()
    assert torch.equal(logits, expected) and not torch.equal(model.head.weight, old)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None), slice(4, -3)])
def test_a_part_of_a_parameter_may_be_the_weight(rows):
    model = Calls(lambda m, x: F.linear(x, m.table[rows]), table=torch.randn(110, 7))
    run, x = with_sgd(model, "bf16"), torch.randn(40, 7)
    logits, expected = model(x), model(x).data
    run.backward(logits.logsumexp(-1).sum())
    run.step()
    assert type(logits) is not torch.Tensor and torch.equal(logits, expected)


@pytest.mark.parametrize("frozen", [True, False])
def test_the_usual_loop_holds_no_copy(frozen, monkeypatch):
    model = Language(classes=4000, width=64)
    model.tokens.requires_grad_(False)
    model.head.requires_grad_(not frozen)
    run = with_sgd(model, "bf16")
    step(model, run)
    borrowing = allocator_peak(lambda: run.backward(loss_of(model(IDS))))
    run.step()
    monkeypatch.setattr(lending, "LEAST_LENT", 1 << 30)
    copying = allocator_peak(lambda: run.backward(loss_of(model(IDS))))
    assert copying - borrowing > 0.9 * model.head.weight.nbytes


def test_a_step_makes_one_copy_for_all_that_are_alive_and_none_of_a_frozen_weight():
    model = Language()
    run = with_sgd(model, "bf16")

    def weights_after_a_step():
        kept = [model(IDS), model(IDS)]
        step(model, run)
        return {each.store.expression.products[0].weight.data_ptr() for each in kept}

    (copy,) = weights_after_a_step()
    assert copy != model.head.weight.data_ptr()
    model.head.requires_grad_(False)
    assert weights_after_a_step() == {model.head.weight.data_ptr()}


def test_the_model_keeps_no_optimizer_alive():
    model = Language()
    optimizer = torch.optim.SGD(model.parameters())
    prepare(model, optimizer)
    optimizer = weakref.ref(optimizer)
    gc.collect()
    assert optimizer() is None and model(IDS).argmax(-1).shape == IDS.shape


@pytest.mark.parametrize("frozen", [False, True])
def test_few_rows_are_deferred_only_if_no_step_can_force_a_copy(frozen):
    model, ids = Language(classes=512, width=64), tokens(shape=(1, 8))
    model.head.requires_grad_(not frozen)
    found = []
    for twin, run in with_and_without(model):
        logits = twin(ids)
        run.backward(F.cross_entropy(logits[0], ids[0]))
        found.append((type(logits) is not torch.Tensor, twin.mix.weight.grad))
        with torch.no_grad():  # or an evaluation would need more memory than training
            assert type(twin(ids)) is type(logits)
    assert [is_deferred for is_deferred, _ in found] == [frozen, False]
    torch.testing.assert_close(found[0][1], found[1][1], atol=2e-3, rtol=2e-2)
