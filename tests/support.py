"""Models, oracles and comparisons that the tests share."""

import copy
import inspect
import itertools
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import halfstep

NARROW = ("bf16-mixed", "fp16-mixed", "bf16", "fp16")
PRECISIONS = ("fp32", *NARROW)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPILES = [  # the marks of a file of such tests
    pytest.mark.slow,
    pytest.mark.usefixtures("backend"),
    # The compiler provokes this itself, and hides it from everything but an "error" filter.
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]


def compute_dtype(precision):
    return DTYPES[precision[:4]]


def tolerance(precision):
    """The relative error that a few roundings to the compute dtype may add up to."""
    return {"fp32": 1e-5, "bf16": 4e-2, "fp16": 6e-3}[precision[:4]]


def prepare(model, optimizer=None, precision="bf16", **options):
    """`halfstep.prepare`, with a first loss scale so low that no fp16 step is skipped."""
    if isinstance(precision, str) and precision.startswith("fp16"):
        options.setdefault("scaler", halfstep.LossScaler(init_scale=8.0))
    return halfstep.prepare(model, optimizer, precision=precision, **options)


def with_sgd(model, precision, lr=0.1, **options):
    return prepare(model, torch.optim.SGD(model.parameters(), lr=lr), precision, **options)


class Calls(nn.Module):
    """A model whose forward is `function(model, ...)`. Tensors among `parts` become parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def dot(value=1.0, size=1):
    """A model whose weight `w` has its input for a gradient."""
    return Calls(lambda m, x: (m.w * x).sum(), w=torch.full((size,), value))


def mlp(seed=0, *, norm=False, dropout=0.0):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(16) if norm else nn.Identity()
    return nn.Sequential(
        nn.Linear(8, 16, bias=not norm), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 4)
    )


def loss_of(model, seed=0):
    """The loss of an `mlp` on a batch that depends only on `seed`."""
    batch = torch.randn(12, 12, generator=torch.Generator().manual_seed(seed))
    batch = batch.to(next(model.parameters()).device)
    return nn.functional.mse_loss(model(batch[:, :8]), batch[:, 8:])


def train(run, model, seeds):
    steps = []
    for seed in seeds:
        run.backward(loss_of(model, seed))
        steps.append(run.step())
    return steps


def train_plain(model, optimizer, seeds):
    for seed in seeds:
        loss_of(model, seed).backward()
        optimizer.step()
        optimizer.zero_grad()


def probe(output):
    """A loss that weighs every entry differently, so that no gradient vanishes by symmetry."""
    generator = torch.Generator().manual_seed(7919)  # no test's seed, or they would be its inputs
    weights = torch.randn(output.shape, generator=generator)
    return (output * weights.to(output.device)).sum() / output.numel() ** 0.5


def on_hooks(function, *inputs):
    """A checkpoint as libraries write it. It restores nothing, and checks nothing."""
    made, positions = [], itertools.count()

    def unpack(position):
        if not made:
            keep = lambda tensor: made.append(tensor.detach())  # noqa: E731
            with torch.enable_grad(), saved_tensors_hooks(keep, lambda _: None):
                function(*(each.detach().requires_grad_(each.requires_grad) for each in inputs))
        return made[position]

    with saved_tensors_hooks(lambda _: next(positions), unpack):
        return function(*inputs)


class Again(torch.autograd.Function):
    """A checkpoint that is written by hand, with a backward pass of its own."""

    @staticmethod
    def forward(ctx, function, x, is_seeded):
        ctx.function, ctx.x, ctx.is_seeded = function, x, is_seeded
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            result = ctx.function(x := ctx.x.detach().requires_grad_())
            result.backward(grad) if ctx.is_seeded else (result * grad).sum().backward()
        return None, x.grad, None


def gradients(model):
    return {n: w.grad.to_dense().clone() for n, w in model.named_parameters() if w.grad is not None}


def true_gradients(run, model, loss):
    run.backward(loss)
    run.unscale()
    found = gradients(model)
    model.zero_grad()
    return found


def relative_error(found, expected):
    """Of two tensors, or over all the tensors of two lists or dicts."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    elif isinstance(expected, torch.Tensor):
        found, expected = [found], [expected]
    assert [t.shape for t in found] == [t.shape for t in expected]
    ours, theirs = (
        torch.cat([t.detach().cpu().flatten().to(torch.complex128) for t in side])
        for side in (found, expected)
    )
    return float((ours - theirs).norm() / theirs.norm())


def assert_learns_like_fp32(model, loss, precision, slack=1.0):
    """`loss(model)` gives a prepared model the gradients that it gives a plain one."""
    plain = copy.deepcopy(model)
    loss(plain).backward()
    run = with_sgd(model, precision)
    found = true_gradients(run, model, loss(model))
    error = relative_error(found, gradients(plain))
    assert error < slack * tolerance(precision), error
    return run, plain


def assert_same(found, expected, where="value"):
    """Nested containers are equal, and their tensors have the same dtypes and values."""
    if isinstance(expected, torch.Tensor):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(found, expected, **exactly, msg=lambda text: f"{where}: {text}")
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(found[index], item, f"{where}[{index}]")
    else:
        assert found == expected, where


def assert_exact_and_reported(function, given, most, run, operation):
    """Against fp32, on whole numbers so small that 16 bits hold every result."""
    with run.autocast():
        result = function(*given)
    expected = function(*given)
    upstream = torch.randint_like(expected, -most, most + 1)
    assert torch.equal(result, expected)
    found = torch.autograd.grad(result, given, upstream.to(result.dtype))
    assert all(map(torch.equal, found, torch.autograd.grad(expected, given, upstream)))
    (line,) = run.report().operations
    assert line.startswith(operation)


def with_threads(count, work, *args, **kwargs):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return work(*args, **kwargs)
    finally:
        torch.set_num_threads(before)


@contextmanager
def unchanged(run):
    before = run.state_dict()
    yield
    assert_same(run.state_dict(), before)


def assert_no_policy_is_active():
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert not torch.is_autocast_enabled("cpu")
    assert torch.is_autocast_cache_enabled()
    assert torch.get_autocast_dtype("cpu") is torch.bfloat16
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32


def fails_at(call, work, fail):
    """Run `work`, and `fail()` as its `call`-th function of halfstep's starts.

    Returns whether it got that far. What `fail` raises is swallowed.
    """
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        ours = event == "call" and frame.f_globals.get("__name__", "").startswith("halfstep.")
        if ours and not frame.f_code.co_flags & inspect.CO_GENERATOR:  # their clean-up drops errors
            calls += 1
            if calls == call:
                fail()

    with torch.enable_grad():
        sys.setprofile(count)
        try:
            work()
        except (KeyboardInterrupt, MemoryError):
            assert calls >= call
        except RuntimeError as error:  # how a module's `load_state_dict` passes on any error
            if calls < call or "While copying the parameter" not in str(error):
                raise
        finally:
            sys.setprofile(None)
    return calls >= call


def run_out_of_memory():
    raise MemoryError


def python(code, *args, check=True, **environment):
    """Run code in a new process that can import this module."""
    paths = [str(Path(__file__).parent), str(Path(halfstep.__file__).parents[1])]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def full_run(precision, seed=0, kind=torch.optim.AdamW):
    """A run with every kind of state: statistics, dropout, a schedule and a moving loss scale."""
    model = mlp(seed, norm=True, dropout=0.2)
    optimizer = kind(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = halfstep.LossScaler(init_scale=8, growth_interval=2, enabled="fp16" in precision)
    run = prepare(model, optimizer, precision, scheduler=scheduler, scaler=scaler, clip_norm=0.5)
    return run, model
