"""To the user, deferred logits are a tensor."""

import copy
import gc
import io
import pickle
import re
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from logits.heads import (
    NEVER_WHOLE,
    Language,
    assert_as_exact_as_real_logits,
    shrink,
    tokens,
    verdict,
    with_and_without,
)
from memory.watching import allocator_peak
from sampling import share_of
from support import Calls, gradients, prepare, probe, relative_error, with_sgd
from torch import nn
from torch.autograd import forward_ad

import halfstep
from halfstep.ops.deferred import expressions

IDS, TARGET = tokens(), tokens(1)


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch)


def loss_of(x):
    return F.cross_entropy(x.flatten(0, 1), TARGET.flatten())


def labels(x, extra=0):
    return tokens(5, x.shape[:-1], max(1, x.shape[-1])) + extra


def ramp(*shape):
    return torch.linspace(-1, 2, int(np.prod(shape))).reshape(shape)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_no_grad(function):
    return torch.no_grad()(function)


def with_hook(x):
    x.register_hook(lambda grad: None if grad is None else grad * 2)
    return x


def with_data(x):
    x.data = x.data * 2
    return x


def through_numpy(x):
    x.detach().numpy()[...] *= 2
    return x


def set_item(x):
    x[..., 0] = 1
    return x


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


# Each takes two of the tensors so far. Many are wrong for some shapes and dtypes, on purpose.
OPERATIONS = {
    "float": lambda x, y: x.float(),
    "double": lambda x, y: x.double(),
    "clone": lambda x, y: x.clone(),
    "contiguous": lambda x, y: x.contiguous(),
    "detach": lambda x, y: x.detach(),
    "leaf": lambda x, y: x.detach().requires_grad_(),
    "view": lambda x, y: x.view(-1, x.shape[-1]),
    "bad view": lambda x, y: x.view(5, -1),
    "reshape": lambda x, y: x.reshape(-1, 48),
    "flatten": lambda x, y: x.flatten(),
    "swap rows": lambda x, y: x.transpose(0, 1),
    "swap columns": lambda x, y: x.mT,
    "unsqueeze": lambda x, y: x[None],
    "expand": lambda x, y: x.expand(2, *x.shape),
    "shift": lambda x, y: x[..., :-1, :],
    "stride": lambda x, y: x[::2],
    "last": lambda x, y: x[:, -1],
    "columns": lambda x, y: x[..., 2:50],
    "column": lambda x, y: x[..., 7],
    "nothing": lambda x, y: x[:0],
    "mask": lambda x, y: x[labels(x) > 30],
    "repeat": lambda x, y: x[[0, 1, 0]],
    "chunk": lambda x, y: x.chunk(2)[-1],
    "unbind": lambda x, y: x.unbind()[0],
    "scale": lambda x, y: x * 0.5,
    "divide": lambda x, y: x / torch.tensor(3.0),
    "tanh": lambda x, y: x.tanh(),
    "add": lambda x, y: x + y,
    "alpha": lambda x, y: torch.sub(x, y, alpha=2),
    "times": lambda x, y: x * y,
    "bias": lambda x, y: x + ramp(x.shape[-1]),
    "by row": lambda x, y: x * ramp(*x.shape[:-1], 1),
    "dense": lambda x, y: x - ramp(*x.shape),
    "where": lambda x, y: torch.where(ramp(x.shape[-1]) > 0, x, -1.0),
    "compare": lambda x, y: x > 0,
    "log_softmax": lambda x, y: x.log_softmax(-1),
    "softmax": lambda x, y: x.softmax(-1),
    "down": lambda x, y: x.softmax(0),
    "logsumexp": lambda x, y: x.logsumexp(-1, keepdim=True),
    "sum": lambda x, y: x.sum(-1),
    "sum down": lambda x, y: x.sum((0, 1)),
    "mean": lambda x, y: x.mean(),
    "amax": lambda x, y: x.amax(-1),
    "argmax": lambda x, y: x.argmax(-1),
    "topk": lambda x, y: x.topk(50).values,
    "gather": lambda x, y: x.gather(-1, labels(x)[..., None]),
    "bad gather": lambda x, y: x.gather(-1, labels(x, 999)[..., None]),
    "loss": lambda x, y: F.cross_entropy(x.flatten(0, -2), labels(x).flatten()),
    "bad loss": lambda x, y: F.cross_entropy(x.flatten(0, -2), labels(x, 999).flatten()),
    "wrong loss": lambda x, y: F.cross_entropy(x, labels(x)),
    "squares": lambda x, y: F.mse_loss(x, y.expand_as(x)),
    "cat": lambda x, y: torch.cat([x, y]),
    "matmul": lambda x, y: x @ ramp(x.shape[-1], 2),
    "like": lambda x, y: torch.ones_like(x),
    "mul_": lambda x, y: x.mul_(0.5),
    "add_": lambda x, y: x.add_(y.clone()),
    "quiet mul_": in_no_grad(lambda x, y: x.mul_(2)),
    "data mul_": lambda x, y: x.data.mul_(2),
    "data =": lambda x, y: with_data(x),
    "squeeze_": lambda x, y: x.unsqueeze_(0),
    "out": in_no_grad(lambda x, y: torch.neg(x, out=x)),
    "set item": lambda x, y: set_item(x),
    "numpy": lambda x, y: through_numpy(x),
    "bad numpy": lambda x, y: torch.tensor(x.numpy()),
    "tolist": lambda x, y: torch.tensor(x.tolist()),
    "item": lambda x, y: torch.tensor(x[(0,) * x.ndim].item()),
    "pickle": lambda x, y: pickle.loads(pickle.dumps(x)),
    "save": lambda x, y: saved_and_loaded(x),
    "deepcopy": lambda x, y: copy.deepcopy(x),
    "hook": lambda x, y: with_hook(x),
    "function": lambda x, y: Doubles.apply(x),
}
STEPS = st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 3), st.integers(0, 3))


def apply(program, tensors):
    """Adds each result to `tensors`, and returns the errors."""
    errors = []
    for name, *back in program:
        try:
            tensors.append(OPERATIONS[name](*(tensors[-1 - i % len(tensors)] for i in back)))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            errors.append((name, type(error)))
    return errors


def assert_alike(found, expected):
    for ours, real in zip(found, expected, strict=True):
        assert (ours.requires_grad, ours.is_contiguous()) == (
            real.requires_grad,
            real.is_contiguous(),
        )
        torch.testing.assert_close(
            ours.detach().clone(), real.detach(), rtol=1e-4, atol=1e-3, equal_nan=True
        )


@pytest.fixture
def pair(small):
    """One for all examples, since a run's first steps are slow."""
    start = Language(bias=True, tied=True)
    start.tokens.weight.data /= 2
    return [(model, run, copy.deepcopy(run.state_dict())) for model, run in with_and_without(start)]


@settings(max_examples=share_of(80))
@given(st.lists(STEPS, max_size=7), st.lists(STEPS, max_size=4))
def test_random_operations_give_the_same_values_gradients_and_errors(pair, before, after):
    sides = []
    for model, run, start in pair:
        run.load_state_dict(start)
        tensors = [model(IDS)]
        loss, errors = loss_of(tensors[0]), apply(before, tensors)
        try:
            last = tensors[-1]
            run.backward(probe(last).float() if last.requires_grad and last.numel() else loss)
            grads = gradients(model)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            grads = None
        if grads:
            run.step()
        sides.append((tensors, grads, errors + apply(after, tensors)))
    (ours, our_grads, our_errors), (real, real_grads, real_errors) = sides
    assert type(ours[0]) is not torch.Tensor
    assert our_errors == real_errors
    assert_alike(ours[::-1], real[::-1])
    if real_grads is not None:  # a deferred loss keeps its values, so edits do it no harm
        for name, grad in real_grads.items():
            limit = 0.02 * float(grad.nan_to_num().abs().max()) + 1e-5
            torch.testing.assert_close(our_grads[name], grad, rtol=0, atol=limit, equal_nan=True)


COMPLEX = {
    "a part": lambda x: (x * (2 + 1j)).imag,
    "a conjugate": lambda x: ((x * 1j).mH * 1j).real,
    "a negated teacher": lambda x: F.mse_loss(x, (ramp(*x.shape) * 1j).conj().imag),
}


@pytest.mark.parametrize("function", COMPLEX.values(), ids=COMPLEX)
def test_complex_numbers_keep_their_signs(small, function):
    found = []
    for model, _ in with_and_without(Language()):
        result = function(logits := model(IDS))
        found.append((result, torch.autograd.grad(probe(result), logits)[0].clone()))
    torch.testing.assert_close(*found)


def test_their_gradient_can_be_kept_hooked_and_asked_for(small):
    found = []
    for model, run in with_and_without(Language()):
        seen, (logits, loss) = [], model(IDS, lambda x: (x := x.float(), loss_of(x)))
        logits.retain_grad()
        logits.register_hook(seen.append)
        asked = torch.autograd.grad(loss, logits, retain_graph=True)[0]
        run.backward(loss)
        run.step()
        found.append([asked, logits.grad, seen[-1]])
    torch.testing.assert_close(*found)


def test_a_kept_gradient_notices_an_edit_of_a_teacher_that_was_made_whole(small):
    model = Language()
    prepare(model)
    logits, teacher = model(IDS), model(TARGET).detach()
    teacher.cumsum(-1)
    (grad,) = torch.autograd.grad(F.mse_loss(logits, teacher), logits)
    teacher.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad.sum()


def with_a_tangent(x):
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0))
        return forward_ad.unpack_dual(loss_of(x * scale)).tangent


def test_the_model_can_assign_them_to_a_tensors_data(small):
    kept = torch.zeros(1), torch.zeros(1)
    for (model, _), each in zip(with_and_without(Language()), kept, strict=True):
        model(IDS, lambda x, each=each: setattr(each, "data", x))
    assert torch.equal(*kept)


def test_they_print_pickle_and_convert_as_a_tensor(small):
    (model, _), (twin, _) = with_and_without(Language())
    with torch.no_grad():
        real = twin(IDS)
        assert isinstance(model(IDS), torch.Tensor) and repr(model(IDS)) == repr(real)
        assert f"{model(IDS)[0, 0, 0]:.3f}" == f"{real[0, 0, 0]:.3f}"
        for convert in (
            *(saved_and_loaded, copy.deepcopy, copy.copy, torch.from_dlpack),
            lambda x: torch.from_numpy(np.asarray(x)),
            lambda x: x.as_subclass(torch.Tensor),
            lambda x: torch.tensor([x[0, -1, 3], x[0, -1, 5]]),
            lambda x: torch.tensor([[x.long()[0, 0, 0]], [(x > 0)[0, 0, 0]]]),
            with_a_tangent,
            lambda x: torch.empty_like(x).copy_(x),
            lambda x: torch.vmap(lambda rows: rows.cumsum(-1))(x).diff(prepend=x[..., :1] * 0),
            lambda x: nn.Parameter(x).detach(),
            lambda x: torch.distributions.Categorical(logits=x).entropy(),
        ):
            torch.testing.assert_close(convert(model(IDS)) + 0, convert(real))


def test_another_subclass_has_its_turn(small):
    class Tagged(torch.Tensor):
        pass

    model = Language()
    prepare(model)
    assert type(model(IDS) + torch.ones(1).as_subclass(Tagged)) is Tagged


def test_the_report_names_the_call_that_made_them_whole(small):
    model = Language()
    run = prepare(model)
    assert verdict(run) is None
    logits = model(IDS)
    assert logits[0, 0, :3].tolist() and logits[:, -1].sort() and verdict(run) == NEVER_WHOLE
    logits.cumsum(0)
    assert re.fullmatch(
        r"logits: deferred, made whole by cumsum at test_tensor.py:\d+", verdict(run)
    )
    assert "made whole by cumsum" in str(run.report())
    assert logits.data_ptr() == logits[0].data_ptr()  # once


def test_the_switch():
    off = halfstep.Policy(defer_logits=False)
    assert eval(f"halfstep.{off!r}") == off == pickle.loads(pickle.dumps(off)) != halfstep.Policy()
    old = halfstep.Policy()
    del vars(old)["defer_logits"]
    assert pickle.loads(pickle.dumps(old)) == halfstep.Policy()
    with pytest.raises(TypeError, match="True or False"):
        halfstep.Policy(defer_logits="no")


def test_only_a_head_is_deferred(small):
    def is_deferred(first, *others, rows=64):
        model = Calls(lambda m, x: m.layers[0](x), layers=nn.ModuleList([first, *others]))
        prepare(model)
        return type(model(torch.ones(rows, first.in_features))) is not torch.Tensor

    assert is_deferred(nn.Linear(8, 128))
    assert not is_deferred(nn.Linear(8, 128), rows=8)
    assert not is_deferred(nn.Linear(32, 128))
    assert not is_deferred(nn.Linear(200, 1000))  # its weight is larger than its result
    assert not is_deferred(nn.Linear(8, 128), nn.Linear(64, 8))  # a gated MLP
    assert not is_deferred(nn.Linear(2, 128), nn.Linear(64, 128))  # an adapter of a hidden layer
    assert is_deferred(nn.Linear(8, 128), nn.Linear(64, 8), nn.Embedding(128, 8))


def test_torch_func_gets_real_logits(small):
    model = Language()
    run = prepare(model, precision="bf16-mixed")
    weights = dict(model.named_parameters())
    found = torch.func.grad(lambda w: loss_of(torch.func.functional_call(model, w, IDS)))(weights)
    assert verdict(run) is None
    run.backward(loss_of(model(IDS)))
    assert relative_error(found, gradients(model)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["model", "loss"])
def test_beside_the_compiler(small, compiled):
    (model, run), (twin, other) = with_and_without(Language())
    if compiled == "model":
        run.backward(loss_of(torch.compile(model, backend="aot_eager", fullgraph=True)(IDS)))
    else:
        run.backward(torch.compile(loss_of, backend="aot_eager")(model(IDS)))
    other.backward(loss_of(twin(IDS)))
    assert relative_error(gradients(model), gradients(twin)) < 0.01


def test_they_are_freed_without_the_garbage_collector(small):
    model = Language()
    run = with_sgd(model, "bf16")
    gc.disable()
    try:
        logits = model(IDS)
        kept = weakref.ref(logits.store.expression.products[0].weight)
        loss, last = loss_of(logits), logits.detach()[0, -1].bfloat16()
        del logits, last
        run.backward(loss)
        assert kept() is None
    finally:
        gc.enable()


def test_the_peak_does_not_grow_with_classes_times_tokens(small, monkeypatch):
    for limit in ("rows_in_a_tile", "rows_in_a_piece"):
        monkeypatch.setattr(expressions, limit, lambda device, width: 64)

    def peak(classes, count):
        model, ids = Language(classes=classes, width=4), tokens(0, (count,), classes)
        run = prepare(model)
        peak = allocator_peak(lambda: run.backward(F.cross_entropy(model(ids), ids)))
        assert verdict(run) == NEVER_WHOLE
        return peak

    least, longer, wider = peak(400, 256), peak(400, 2560), peak(4000, 256)
    assert (longer - least) / (2560 - 256) < 80  # bytes a token; its fp32 logits would take 1,600
    assert peak(4000, 2560) < 1.05 * (wider + longer - least) < 4000 * 2560


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_report_counts_what_they_hold(small, reduction, our_products, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")  # torch's products have buffers of their own
    monkeypatch.setenv("HALFSTEP_KERNELS", "numba")  # the reference widens whole operands
    model, ids = Language(classes=2000, width=64), tokens(0, (64,), 2000)
    run = prepare(model)
    peak = allocator_peak(
        lambda: run.backward(F.cross_entropy(model(ids), ids, reduction=reduction).sum())
    )
    report = run.report()
    assert 0.8 < (report.measured_peak - report.bytes.weights) / peak < 1.4


def test_a_diagnosis_sees_through_them(small):
    model = Language()
    model.head.weight.data *= 1e5
    off = halfstep.Policy("fp16", defer_logits=False)
    found, real = (
        halfstep.diagnose(model, lambda: loss_of(model(IDS)), precision=each)
        for each in (halfstep.Policy("fp16"), off)
    )
    assert found.first_overflow == real.first_overflow is not None
    assert found.policy.modules == real.policy.modules and not real.policy.defer_logits


def test_a_head_of_a_real_size():
    model, ids = Language(classes=4100, width=16), tokens(0, (2, 515), 4100)
    run = assert_as_exact_as_real_logits(model, lambda m: F.cross_entropy(m(ids).mT, ids))
    assert verdict(run) == NEVER_WHOLE
