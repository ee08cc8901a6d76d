"""Where an fp32 copy of an output could differ from the original: in its gradient, and in edits."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from logits.heads import Language, shrink, tokens
from support import NARROW, Calls, probe, relative_error, tolerance, with_sgd
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from halfstep.weights import fp32_sums

X = torch.linspace(-2, 2, 64).view(8, 8)
PARTLY = "only a part of the gradient"


def pair(precision="bf16", **options):
    """A prepared model that returns logits and their features, its run, and a stock copy."""
    torch.manual_seed(0)
    parts = {"body": nn.Linear(8, 16), "head": nn.Linear(16, 4)}
    model = Calls(lambda m, x: (m.head(features := m.body(x)), features), **parts)
    stock = copy.deepcopy(model)
    return model, with_sgd(model, precision, **options), stock


LOSSES = {
    "both": lambda logits, features: probe(logits) + features.square().mean(),
    "logits": lambda logits, features: probe(logits),
    "features": lambda logits, features: probe(features),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize(("precision", "memory"), [*((p, None) for p in NARROW), ("bf16", "min")])
def test_a_retained_gradient_is_whole_and_adds_up(loss, precision, memory):
    model, _, stock = pair(precision, memory=memory)
    found = []
    for each in (model, stock):
        logits, features = each(X)
        features.retain_grad()
        for _ in range(2):
            loss(logits, features).backward(retain_graph=True)
        found.append(features.grad)
    assert found[0].dtype is torch.float32
    assert relative_error(*found) < tolerance(precision)


def test_the_retained_gradient_of_deferred_logits(monkeypatch):
    shrink(monkeypatch)
    language, found = Language(), []
    loss = lambda x: nn.functional.cross_entropy(x.flatten(0, 1), tokens(1).flatten())  # noqa: E731
    model = Calls(lambda m: m.inner(tokens(), lambda x: (x, loss(x))), inner=language)
    stock, run = copy.deepcopy(model), with_sgd(model, "bf16")
    for each, backward in ((model, run.backward), (stock, torch.Tensor.backward)):
        logits, value = each()
        logits.retain_grad()
        backward(value)
        found.append(logits.grad.clone())
        assert (type(logits) is torch.Tensor) == (each is stock)
    assert relative_error(*found) < tolerance("bf16")


def by_hook(model, loss):
    logits, features = model(X)
    features.register_hook(torch.neg)
    value = loss(logits, features)
    del features
    value.backward()
    return model.body.weight.grad.float()


def by_grad(model, loss, others=()):
    logits, features = model(X)
    return torch.autograd.grad(loss(logits, features), [features, *others])[0].float()


def beside_a_weight(model, loss):
    return by_grad(model, loss, [model.body.weight])


@pytest.mark.parametrize("ask", [by_hook, by_grad, beside_a_weight])
def test_other_ways_of_asking_warn_and_the_cure_works(ask):
    model, run, stock = pair()
    with pytest.warns(UserWarning, match=PARTLY):
        ask(model, LOSSES["both"])
    model.zero_grad()
    found = ask(Calls(lambda m, x: run_under(run, model, x), body=model.body), LOSSES["both"])
    assert relative_error(found, ask(stock, LOSSES["both"])) < tolerance("bf16")


def run_under(run, model, x):
    with run.autocast():
        return model(x)


def test_a_hook_that_is_never_reached_warns():
    with pytest.warns(UserWarning, match=PARTLY):
        by_hook(pair()[0], LOSSES["logits"])


@pytest.mark.parametrize("ask", [by_hook, by_grad, beside_a_weight])
def test_there_is_no_warning_if_the_loss_uses_only_that_output(ask):
    model, _, stock = pair()
    found, expected = (ask(each, LOSSES["features"]) for each in (model, stock))
    assert relative_error(found, expected) < tolerance("bf16")


def test_torchs_own_hooks_and_saving_give_no_warning():
    model, run, _ = pair()
    with FlopCounterMode(display=False) as counter:
        outputs = model(X)
        run.backward(LOSSES["both"](*outputs))
    assert counter.get_total_flops() > 0
    torch.save(outputs := model(X), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))[1], outputs[1])


def test_a_hooks_handle_can_be_copied_and_a_retained_gradient_is_whole_beside_it():
    model, _, stock = pair()
    found = []
    for each in (model, stock):
        logits, features = each(X)
        features.retain_grad()
        pickle.dumps(features.register_hook(torch.clone))
        with pytest.warns(UserWarning, match=PARTLY) if each is model else nullcontext():
            probe(logits).backward()
        found.append(features.grad)
    assert relative_error(*found) < tolerance("bf16")


def test_a_graph_of_many_calls_is_walked_once(monkeypatch):
    model, walks, feeds = pair()[0], [], fp32_sums.feeds
    monkeypatch.setattr(fp32_sums, "feeds", lambda nodes: walks.append(0) or feeds(nodes))
    features = [model(X)[1] for _ in range(20)]
    found = torch.autograd.grad(sum(features).sum(), features)
    assert len(walks) == 1 and torch.stack(found).eq(1).all()


def test_the_watch_keeps_nothing_alive():
    model = pair()[0]
    gc.disable()
    try:
        logits, features = model(X)
        features.retain_grad()
        LOSSES["both"](logits, features).backward()
        held = weakref.ref(features), weakref.ref(features.grad)
        del features
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.Linear(8, 8), 0

    def forward(self, x):
        self.state = self.cell(x + self.state).detach()
        return self.cell(self.state), self.state

    def rows(self):
        return self.cell.weight.data[:2]

    def encode(self, x):
        return x @ self.cell.weight


KEPT = {"state": lambda model: model(X)[1], "a weight": lambda model: model.rows()}


@pytest.mark.parametrize("get", KEPT.values(), ids=KEPT)
def test_an_edit_that_misses_the_original_warns_and_the_cure_works(get):
    run = with_sgd(model := Agent(), "bf16")
    get(model).zero_()
    with pytest.warns(UserWarning, match="did not get the edit"):
        get(model)
    with run.autocast():
        get(model).zero_()
    assert not (model.state if get is KEPT["state"] else model.cell.weight[:2]).any()


@pytest.mark.parametrize("memory", [None, "min"])
@pytest.mark.parametrize("tracks", [True, False])
def test_an_edit_of_any_other_output_does_not(memory, tracks):
    with_sgd(model := Agent(), "bf16", memory=memory)
    with torch.set_grad_enabled(tracks):
        edited = [each.mul_(0) for _ in range(3) for each in (model(X)[0], model.encode(X))]
    assert not torch.stack(edited).any()


def test_nor_does_one_of_features_that_only_a_graph_holds():
    model = pair()[0]
    for _ in range(2):
        logits, features = model(X)
        features /= features.norm()
    assert logits.requires_grad and features.norm().item() == pytest.approx(1)


def test_an_output_that_is_returned_twice_stays_one_tensor():
    model = Calls(lambda m, x: {"a": (y := m.body(x)), "b": [y]}, body=nn.Linear(8, 8))
    with_sgd(model, "bf16")
    outputs = model(X)
    assert outputs["a"] is outputs["b"][0] and outputs["a"].dtype is torch.float32


def test_an_output_may_be_a_view_whose_base_has_been_edited():
    def forward(model, x):
        wide = (narrow := model.body(x)).float()
        with torch.no_grad():
            column = wide[:, 0]
        return narrow, wide.add_(1), column

    with_sgd(model := Calls(forward, body=nn.Linear(8, 8)), "bf16")
    narrow, _, column = model(X)
    assert column.tolist() == (narrow[:, 0] + 1).tolist()


def test_a_diagonal_by_einsum_can_be_written(arithmetic):
    def forward(model, x):
        torch.einsum("ii->i", scores := model.body(x)).fill_(-5)
        return scores

    with_sgd(model := Calls(forward, body=nn.Linear(8, 8)), "bf16")
    assert model(X).diagonal().tolist() == [-5] * 8
