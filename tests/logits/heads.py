"""A small language model, and limits so low that its logits are deferred in many tiles."""

import copy

import torch
from support import gradients, relative_error, true_gradients, with_sgd
from torch import nn

import halfstep
from halfstep.ops.deferred import expressions, head
from halfstep.precision import head_rules, loss_rules, shortcuts
from halfstep.stepping import lending

CLASSES, WIDTH, BATCH, LENGTH = 96, 8, 3, 14
NEVER_WHOLE = "logits: deferred, never made whole"


def shrink(monkeypatch):
    for module in (head_rules, shortcuts):
        monkeypatch.setattr(module, "LEAST_CLASSES", CLASSES)
    for module in (head_rules, loss_rules):
        monkeypatch.setattr(module, "LEAST_LOGITS", 16 * CLASSES)
    for module in (expressions, head):
        monkeypatch.setattr(module, "rows_in_a_tile", lambda device, width: 16)
    monkeypatch.setattr(expressions, "rows_in_a_piece", lambda device, width: 9)
    monkeypatch.setattr(lending, "LEAST_LENT", 0)


class Language(nn.Module):
    """Returns `finish(logits)`, so that a loss can be inside the model."""

    def __init__(self, *, tied=False, bias=False, classes=CLASSES, width=WIDTH):
        super().__init__()
        self.tokens, self.mix = nn.Embedding(classes, width), nn.Linear(width, width)
        self.head = nn.Linear(width, classes, bias=bias)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids, finish=lambda logits: logits):
        return finish(self.head(self.mix(self.tokens(ids))))


def tokens(seed=0, shape=(BATCH, LENGTH), classes=CLASSES):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(seed))


def policy(precision, **options):
    weights = "fp32" if "mixed" in precision else precision
    return halfstep.Policy(precision[:4], weights, **options)


def with_and_without(model, precision="bf16", **options):
    """Two pairs of a copy and its run. Only the first defers."""
    for defers in (True, False):
        twin = copy.deepcopy(model)
        scaler = halfstep.LossScaler(init_scale=64.0, enabled="fp16" in precision)
        yield twin, with_sgd(twin, policy(precision, defer_logits=defers), scaler=scaler, **options)


def verdict(run):
    return next((line for line in run.report().operations if line.startswith("logits")), None)


def assert_as_exact_as_real_logits(model, loss, precision="bf16", slack=1.25):
    """The gradients of `loss(model)` are as near to fp64's as those with real logits are."""
    exact = copy.deepcopy(model).double()
    loss(exact).backward()
    found = []
    for twin, run in with_and_without(model, precision):
        value = loss(twin)
        error = relative_error(true_gradients(run, twin, value), gradients(exact))
        found.append((value, error, run))
    (ours, our_error, run), (real, real_error, _) = found
    torch.testing.assert_close(ours, real, rtol=1e-4, atol=1e-5)
    assert our_error <= slack * real_error < 0.1, (our_error, real_error)
    return run
