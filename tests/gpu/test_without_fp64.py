"""A device that has no fp64, as Apple's MPS, trains as the CPU does."""

import pytest
import simulated
import torch
from support import Calls, assert_same, loss_of, mlp, prepare, relative_error, train
from torch import nn

import halfstep
from halfstep.compat import amp_C
from halfstep.kernels import Kernels


@pytest.fixture(autouse=True)
def without_fp64():
    with simulated.without_fp64():
        yield


@pytest.mark.parametrize(
    ("precision", "kind", "state"),
    [
        ("fp32", torch.optim.SGD, "exact"),
        ("bf16", torch.optim.AdamW, "compact"),
        ("fp16", torch.optim.AdamW, "exact"),
        ("fp16-mixed", torch.optim.RMSprop, "exact"),
        ("bf16", torch.optim.NAdam, "exact"),
    ],
)
def test_it_learns_what_the_cpu_learns(precision, kind, state):
    def moved(device):
        torch.manual_seed(0)
        model = Calls(lambda m, x: (m.w * x).sum(), w=torch.randn(5000)).to(device)
        optimizer = kind(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run = prepare(model, optimizer, precision, state=state, clip_norm=1, scheduler=scheduler)
        start, norms = run.export()["w"], []
        for factor in (1, torch.inf, 2, 3):
            run.backward(model(torch.randn(5000).to(device)) * factor)
            norms.append(run.step().grad_norm)
        return run.export()["w"] - start, norms

    (found, norms), (expected, right_norms) = moved("cuda"), moved("cpu")
    assert relative_error(found, expected) < 1e-3
    assert norms == pytest.approx(right_norms, rel=1e-6, nan_ok=True)


def test_sums_of_squares_are_accurate_over_the_whole_range():
    tensors = [torch.randn(n) * size for n in (0, 5, 300_000) for size in (1e-36, 1, 5e37)]
    tensors += [torch.full((3000,), 6e4).half(), torch.tensor([1e30, 1e-30, 0]).bfloat16()]
    tensors += [torch.tensor([1, bad]) for bad in (torch.inf, torch.nan)]
    expected = torch.stack([each.double().square().sum() for each in tensors])
    found = Kernels().sum_squares([each.cuda() for each in tensors])
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0, equal_nan=True)
    flag = torch.zeros(1, dtype=torch.int32).cuda()
    norm, _ = amp_C.multi_tensor_l2norm(0, flag, [[torch.full((4,), 1e30).cuda()]])
    assert norm.is_cuda and norm.item() == pytest.approx(2e30)


def test_it_is_saved_within_a_step_reported_and_diagnosed(tmp_path):
    def start(seed):
        model = mlp(seed, norm=True).cuda()
        scaler = halfstep.LossScaler("cuda", init_scale=8)
        optimizer = torch.optim.AdamW(model.parameters())
        return prepare(model, optimizer, "fp16", scaler=scaler, memory="1GiB"), model

    (run, model), (resumed, _) = start(0), start(1)
    train(run, model, range(2))
    run.backward(loss_of(model))
    run.unscale()
    run.save(tmp_path / "run.pt")
    resumed.load(tmp_path / "run.pt")
    assert run.step().applied and resumed.step().applied
    assert_same(resumed.export(), run.export())
    assert run.report().kernels == (("AdamW", "reference"),) and str(run.report())
    assert str(halfstep.diagnose(model, lambda: loss_of(model)))


def test_the_scaler_and_the_optimizers_work_alone():
    model = nn.Linear(8, 4).cuda()
    optimizer, scaler = halfstep.optim.AdamW(model.parameters()), halfstep.LossScaler("cuda")
    before = model.bias.detach().clone()
    scaler.scale(model(torch.ones(8).cuda()).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(model.bias, before * (1 - 1e-5) - 1e-3)
