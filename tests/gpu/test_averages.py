"""A moving average on a device: it follows without a wait, and can be offloaded."""

import gc
import math

import pytest
import simulated
import torch
from averaging import snapshot
from gpu import test_frozen_blocks as frozen
from gpu import test_offload as offloaded
from safetensors.torch import save_file
from support import assert_same, dot, prepare
from torch import nn

from halfstep import internals


def trained(device, precision):
    """Its gradients are the same on every device."""
    model = dot(size=5000).to(device)
    model.norm = nn.BatchNorm1d(1, affine=False, momentum=0.5).to(device)
    run = prepare(model, torch.optim.SGD(model.parameters(), 1e-4), precision)
    averages = [run.average(decay) for decay in (0.9999, lambda n: n / (n + 2), lambda n: n % 2)]
    batches = [torch.full((5000,), x, device=device) for x in (1, 2, 3, math.inf, math.inf, 4)]
    rows = torch.tensor([[1.0], [3.0]], device=device)
    for index, batch in enumerate(batches):
        model.norm(rows)
        run.backward(model(batch))
        if index and device == "cuda":
            with simulated.never_waiting():
                run.step()
        else:
            run.step()
    return list(map(snapshot, averages)), [a["steps"] for a in run.state_dict()["averages"]]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16", "fp16"])
def test_it_has_the_cpus_bits_and_no_step_waits(precision):
    found = trained("cuda", precision)
    assert_same(found, trained("cpu", precision))
    assert found[1] == [[4]] * 3


def test_it_moves_with_the_model():
    model = dot(size=8)
    model.frozen = nn.BatchNorm1d(2).requires_grad_(False)
    run = prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    average = run.average(0.5)
    run.backward(model.cuda()(torch.ones(8, device="cuda")))
    run.step()
    assert all(each.is_cuda for each in average.state_dict().values())
    assert average.w.tolist() == [0.5] * 8


@pytest.mark.skipif(not internals.can_swap_memory(), reason="needs a newer torch")
@pytest.mark.parametrize("where", ["cpu", pytest.param("folder", marks=pytest.mark.long)])
def test_an_offloaded_teacher_is_never_whole_on_the_device(where, tmp_path):
    outcomes = []
    for options in ({}, {"offload": tmp_path if where == "folder" else where}):
        gc.collect()
        run, model, _ = offloaded.start(**options)
        with simulated.counting() as whole:
            teacher = run.average(0.9)
            for seed in range(2):
                run.backward(offloaded.loss_of(model, seed) * offloaded.loss_of(teacher, seed))
                run.step()
        with simulated.counting() as called, simulated.never_waiting():
            offloaded.loss_of(teacher, 0)
        outcomes.append(run.state_dict()["averages"])
        assert whole.races == called.races == 0
    assert_same(*outcomes)
    assert whole.peak < offloaded.IN_FP32 and called.across < offloaded.IN_FP32 / 20


@pytest.mark.skipif(not internals.can_swap_memory(), reason="needs a newer torch")
def test_a_teacher_shares_frozen_blocks_that_wait_in_files(tmp_path):
    save_file(frozen.Model().bfloat16().state_dict(), base := tmp_path / "base.safetensors")
    outcomes = []
    for options in ({}, {"offload": tmp_path / "offload"}):
        run, model = frozen.start(base, **options)
        teacher = run.average(0.9)
        run.backward(frozen.loss_of(model))
        run.step()
        with simulated.counting() as called:
            loss = frozen.loss_of(teacher)
        x = torch.ones(2, frozen.WIDTH, device="cuda", requires_grad=True)
        with run.autocast():
            teacher.through(x).square().sum().backward()
        assert teacher.blocks[3].up.weight.is_cpu == bool(options) and not called.races
        run.detach()
        outcomes.append((loss, x.grad, frozen.loss_of(teacher)))
    assert_same(*outcomes)
    assert called.peak < frozen.BASE / 3
