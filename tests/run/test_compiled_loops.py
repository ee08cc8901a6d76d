"""A compiled function may hold a whole step. Only its forward pass and its loss are compiled."""

import pytest
import torch
from problem import Net
from support import COMPILES, relative_error

import halfstep

pytestmark = COMPILES


def by_the_run(run, optimizer, loss):
    run.backward(loss())
    run.unscale()
    run.step()


def by_its_scaler(run, optimizer, loss):
    run.scaler.scale(loss()).backward()
    run.scaler.unscale_(optimizer)
    run.scaler.step(optimizer)
    run.scaler.update()
    optimizer.zero_grad()


def in_micro_batches(run, optimizer, loss):
    for _ in range(2):
        run.scaler.scale(loss()).backward()
    run.step()


def trained(loop, compiler, after_step, **options):
    """How far each weight has moved."""
    torch.manual_seed(0)
    model, x = Net(), torch.randn(16, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = halfstep.LossScaler(init_scale=64.0)
    run = halfstep.prepare(model, optimizer, clip_norm=1.0, scaler=scaler, **options)
    step, before = compiler(loop), run.export()
    for _ in range(4):
        step(run, optimizer, lambda: model(x).float().square().mean())
        after_step()
    return {name: weight - before[name] for name, weight in run.export().items()}


@pytest.mark.parametrize(
    ("precision", "memory", "error"), [("fp32", "64MiB", 1e-5), ("fp16", None, 1e-2)]
)
@pytest.mark.parametrize("loop", [by_the_run, by_its_scaler, in_micro_batches])
def test_it_learns_the_same_and_compiles_no_more(loop, precision, memory, error, backend):
    options, counts = {"precision": precision, "memory": memory}, []
    expected = trained(loop, lambda plain: plain, list, **options)
    compiler = torch.compile(backend=backend)
    found = trained(loop, compiler, lambda: counts.append(backend.frame_count), **options)
    assert relative_error(found, expected) < error
    assert 0 < counts[1] == counts[-1]


def test_a_scaled_loss_still_fits_a_whole_graph(backend):
    model = Net()
    scaler = halfstep.prepare(model, torch.optim.SGD(model.parameters()), precision="bf16").scaler
    whole = torch.compile(lambda x: scaler.scale(model(x).sum()), backend=backend, fullgraph=True)
    x = torch.randn(4, 8)
    assert relative_error(whole(x), model(x).sum()) < 1e-2
