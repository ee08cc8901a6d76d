"""A stock checkpoint around compiled code recomputes it in the precision that it first ran in."""

from functools import partial

import pytest
import torch
from support import Calls, assert_same, gradients, with_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]
compiled = partial(torch.compile, backend="aot_eager")


def plainly(function, x):
    return function(x)


def whole(model, call, x):
    return call(compiled(model), x)


def in_place(model, call, x):
    model.compile(backend="aot_eager")
    return call(model, x)


def a_part(model, call, x):
    return call(compiled(model.inner), x)


def a_loss_under_stock_autocast(model, call, x):
    features = model(x)
    with torch.autocast("cpu"):
        return call(compiled(lambda y: (y @ y.T).exp().cumsum(1)), features)


def one_part_in_two_precisions(model, call, x):
    """Its two replays differ only in the flag of the cast cache."""
    part = compiled(model.inner)
    model.around = lambda y: call(part, y)
    return call(part, model(x))


def forward(model, x):
    x = model.first(x).tanh()
    with torch.autocast("cpu", enabled=False):
        return getattr(model, "around", model.inner)(x.float())


def gradients_of(use, call, precision):
    torch.compiler.reset()
    torch.manual_seed(0)
    inner = Calls(
        lambda m, x: m.out(m.norm(x)).tanh(), norm=nn.LayerNorm(16), out=nn.Linear(16, 16)
    )
    model = Calls(forward, first=nn.Linear(16, 16), inner=inner)
    run = with_sgd(model, precision)
    x = torch.randn(32, 16, requires_grad=True)
    run.backward(use(model, call, x).float().square().mean())
    torch.compiler.reset()
    return x.grad, gradients(model)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    ("use", "precision"),
    [
        (whole, "bf16-mixed"),
        (in_place, "bf16"),
        (a_part, "bf16-mixed"),
        (a_loss_under_stock_autocast, "bf16-mixed"),
        (one_part_in_two_precisions, "bf16-mixed"),
    ],
)
def test_it_changes_no_gradient(use, precision, reentrant):
    stock = partial(checkpoint, use_reentrant=reentrant)
    assert_same(gradients_of(use, stock, precision), gradients_of(use, plainly, precision))
