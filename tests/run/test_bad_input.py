"""Each mistake gets an error with its cause and cure, and changes nothing."""

import copy
import pickle

import pytest
import torch
from support import assert_same, loss_of, mlp, prepare, train, unchanged, with_sgd
from torch import nn

import halfstep
from halfstep import Policy

schedules = torch.optim.lr_scheduler


def elsewhere():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))])


REFUSED = {
    "precision": (lambda m, o: {"precision": "bf61"}, ValueError, "Unknown precision.*'bf16'"),
    "dtype": (lambda m, o: {"precision": torch.int8}, ValueError, "Unknown precision"),
    "state": (lambda m, o: {"state": "tiny"}, ValueError, "Unknown state.*'exact'"),
    "keyword": (lambda m, o: {"clipnorm": 1}, TypeError, "clipnorm"),
    "negative clip": (lambda m, o: {"clip_norm": -1}, ValueError, "clip_norm.*at least 0"),
    "nan clip": (lambda m, o: {"clip_norm": torch.nan}, ValueError, "clip_norm"),
    "text clip": (lambda m, o: {"clip_norm": "1"}, TypeError, "clip_norm must be a number"),
    "scaler": (lambda m, o: {"scaler": torch.amp.GradScaler("cpu")}, TypeError, "LossScaler"),
    "no model": (lambda m, o: {"model": []}, ValueError, "empty"),
    "parameters": (lambda m, o: {"model": m.parameters()}, TypeError, "torch.nn.Module"),
    "twice": (lambda m, o: {"model": [m, m]}, ValueError, "twice"),
    "lazy": (lambda m, o: {"model": [m, nn.LazyLinear(1)]}, ValueError, "one forward pass"),
    "wrapped": (lambda m, o: {"model": nn.DataParallel(m)}, TypeError, "plain model"),
    "optimizer": (lambda m, o: {"optimizer": elsewhere()}, ValueError, "shares no parameter"),
    "class": (lambda m, o: {"optimizer": torch.optim.SGD}, TypeError, "Optimizer"),
    "plateau": (
        lambda m, o: {"scheduler": schedules.ReduceLROnPlateau(o)},
        ValueError,
        "needs an argument.*yourself",
    ),
    "scheduler": (
        lambda m, o: {"scheduler": schedules.StepLR(elsewhere(), 1)},
        ValueError,
        "not in this run",
    ),
    "pattern": (
        lambda m, o: {"precision": Policy("bf16", "bf16", modules={"head": "fp32"})},
        ValueError,
        "'head', which no module matches",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_prepare_changes_nothing(name):
    arguments, error, message = REFUSED[name]
    model = mlp(norm=True)
    optimizer = torch.optim.AdamW(model.parameters())
    given = {"model": model, "optimizer": optimizer, "precision": "bf16"}
    with pytest.raises(error, match=message):
        halfstep.prepare(**{**given, **arguments(model, optimizer)})
    assert_same(model.state_dict(), mlp(norm=True).state_dict())
    assert_same(loss_of(model), loss_of(mlp(norm=True)))
    assert train(prepare(model, optimizer), model, [0])[0].applied


@pytest.mark.parametrize("variable", ["HALFSTEP_KERNELS", "HALFSTEP_ARITHMETIC"])
def test_an_unknown_environment_setting(variable, monkeypatch):
    monkeypatch.setenv(variable, "fast")
    model = mlp()
    with pytest.raises(ValueError, match=f"{variable} 'fast'. Use one of"):
        with_sgd(model, "bf16")
    assert_same(model.state_dict(), mlp().state_dict())


def test_weights_that_cannot_be_converted_are_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].bias.data.fill_(1e6)
    with pytest.raises(ValueError, match=r"'1\.bias'.*65504"):
        with_sgd(model, "fp16")
    model[1].weight = nn.Parameter(model[0].weight.data)
    with pytest.raises(ValueError, match="share memory"):
        with_sgd(model, "bf16")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"compute": "int8"}, "Unknown compute dtype"),
        ({"compute": "bf16", "weights": "fp16"}, "same dtype"),
        ({"modules": ["head"]}, "must be a dict"),
        ({"modules": {nn.Identity(): "fp32"}}, "name pattern or a module class"),
        ({"operations": {"sofmax": "fp32"}}, "Did you mean 'softmax'"),
        ({"operations": {"add_": "fp32"}}, "in place"),
        ({"compute": "fp32", "operations": {"matmul": "bf16"}}, "no such place"),
    ],
)
def test_a_bad_policy(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Policy(**arguments)


MISUSED = {
    "second prepare": (lambda r, m, o: halfstep.prepare(m), "already prepared.*detach"),
    "of a part": (lambda r, m, o: halfstep.prepare(m[0]), "already prepared"),
    "of a parent": (lambda r, m, o: halfstep.prepare(nn.Sequential(m)), "already prepared"),
    "no gradients": (lambda r, m, o: r.step(), r"no gradients.*run\.backward"),
    "leftover step": (lambda r, m, o: o.step(), r"with `run\.step\(\)`"),
    "number": (lambda r, m, o: r.backward(1.0), "as a tensor"),
    "constant": (lambda r, m, o: r.backward(torch.ones(())), "does not require grad"),
    "positional": (lambda r, m, o: r.step(o), "optimizer="),
    "other optimizer": (lambda r, m, o: r.step(optimizer=elsewhere()), "not one of this run's"),
    "pickle": (lambda r, m, o: pickle.dumps(r), r"run\.save"),
}


@pytest.mark.parametrize("name", MISUSED)
def test_a_misused_run_stays_as_it_was(name, precision):
    misuse, message = MISUSED[name]
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    run = prepare(model, optimizer, precision)
    train(run, model, [0])
    with unchanged(run), pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        misuse(run, model, optimizer)
    assert train(run, model, [1])[0].applied


@pytest.mark.parametrize("precision", ["fp16", "fp16-mixed"])
@pytest.mark.parametrize("after_a_scaled_one", [False, True])
@pytest.mark.parametrize("then", ["backward", "unscale", "step"])
def test_a_bare_backward_under_loss_scaling(then, after_a_scaled_one, precision):
    model, twin = mlp(), mlp()
    run, other = with_sgd(model, precision), with_sgd(twin, precision)
    if after_a_scaled_one:
        run.backward(loss_of(model))
    loss_of(model).backward()
    arguments = [loss_of(model)] if then == "backward" else []
    with unchanged(run), pytest.raises(RuntimeError, match=r"lack the loss scale.*run\.backward"):
        getattr(run, then)(*arguments)
    model.zero_grad()
    train(run, model, [1])
    train(other, twin, [1])
    assert_same(run.export(), other.export())


def test_a_backward_after_unscale(precision):
    model = mlp()
    run = with_sgd(model, precision)
    run.backward(loss_of(model))
    run.unscale()
    with unchanged(run), pytest.raises(RuntimeError, match=r"after run\.unscale"):
        run.backward(loss_of(model))
    assert run.step().applied


def test_a_learning_rate_that_is_not_finite():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    run = prepare(model, optimizer)
    optimizer.param_groups[0]["lr"] = torch.inf
    run.backward(loss_of(model))
    with unchanged(run), pytest.raises(ValueError, match="not finite"):
        run.step()


def test_steps_that_cannot_be_taken():
    with pytest.raises(RuntimeError, match="no optimizer"):
        prepare(mlp()).step()
    model = mlp()
    run = prepare(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="with a closure"):
        run.step()
    run.detach()
    with pytest.raises(RuntimeError, match="detached"):
        run.backward(loss_of(copy.deepcopy(model)))
