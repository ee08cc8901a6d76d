"""Plain torch takes few launches and bounded temporaries, whatever the sizes of the tensors."""

import pytest
import simulated
import torch
from support import Calls, assert_same, prepare
from torch import nn

from halfstep import devices
from halfstep.kernels import Kernels

CASES = {
    "its own code": (lambda weights: torch.optim.RMSprop(weights, foreach=True), "exact"),
    "exact": (torch.optim.AdamW, "exact"),
    "compact": (torch.optim.AdamW, "compact"),
}


def second_step(case, sizes, precision="bf16", device="cuda"):
    torch.manual_seed(0)
    weights = nn.ParameterList(torch.randn(size) for size in sizes)
    model = Calls(lambda m: sum((w * w).sum() for w in m.weights) / 1024, weights=weights)
    make, state = CASES[case]
    run = prepare(model.to(device), make(model.parameters()), precision, state=state)
    for _ in range(2):
        run.backward(model())
        with simulated.counting() as counted:
            step = run.step()
    assert step.applied
    return counted, run, list(weights)


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", "reference")


@pytest.mark.parametrize("case", CASES)
def test_launches_grow_with_neither_the_size_nor_the_number_of_weights(case):
    few = second_step(case, [4096, 4160])[0].launches
    assert second_step(case, [1 << 19])[0].launches < 1.2 * few
    # Each weight is sampled at the second step.
    assert second_step(case, range(4096, 6656, 64))[0].launches < 1.2 * few + 40


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("case", ["exact", "compact"])
def test_pieces_bound_the_temporaries_and_change_no_bit(case, precision, monkeypatch):
    sizes = [(1, 3, 50_001), 4099, 7, (), 5000, (64, 65), *[4096] * 8]
    monkeypatch.setattr(devices, "piece", lambda _: 1 << 14)
    counted, run, weights = second_step(case, sizes, precision)
    assert 0.4 < counted.peak / Kernels().temporaries(weights) <= 1
    monkeypatch.undo()
    monkeypatch.setenv("HALFSTEP_KERNELS", "numba")
    assert_same(run.export(), second_step(case, sizes, precision, "cpu")[1].export())


def test_buffers_take_the_same_launches_however_many_they_are():
    def launches(count):
        model = Calls(lambda m: m.w.sum(), w=torch.ones(4))
        model.norms = nn.ModuleList(nn.BatchNorm1d(4, affine=False) for _ in range(count))
        run = prepare(model.cuda(), torch.optim.SGD([model.w], 0.1), "fp32")
        with simulated.counting() as counted:
            run.backward(model())
            run.step()
        return counted.launches

    assert launches(53) == launches(2)


@pytest.mark.simulated
def test_tritons_kept_tables_follow_the_gradients(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("HALFSTEP_KERNELS")

    def trained(device):
        model = Calls(lambda m: None, a=torch.ones(32), b=torch.ones(5)).to(device)
        run, held = prepare(model, torch.optim.SGD(model.parameters(), 0.1), "fp32"), []
        for step in range(3):  # the last lies at an address that is not aligned
            for weight in model.parameters():
                values = torch.arange(step, step + 40.0).to(device)
                weight.grad = values[step // 2 :][: len(weight)]
                held.append(values)
            held.append(run.step())
        return run.export(), held[-1].grad_norm

    with simulated.triton():
        found = trained("cuda")
    assert_same(found, trained("cpu"))
