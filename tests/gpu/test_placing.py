"""`prepare(..., device=)` gives the run that moving the model first gives."""

import copy

import pytest
import simulated
import torch
from support import PRECISIONS, Calls, assert_same, mlp, prepare, train
from torch import nn

import halfstep


@pytest.mark.parametrize(
    ("precision", "kind"),
    [*((each, torch.optim.AdamW) for each in PRECISIONS), ("bf16", torch.optim.Adagrad)],
)
def test_it_learns_what_a_model_that_was_moved_first_does(precision, kind):
    def trained(model, **options):
        run = prepare(model, kind(model.parameters()), precision, clip_norm=0.1, **options)
        train(run, model, range(3))
        assert all(tensor.is_cuda for tensor in model.state_dict().values())
        return run.export()

    assert_same(trained(mlp(norm=True), device="cuda"), trained(mlp(norm=True).cuda()))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)), nn.BatchNorm1d(128))


def test_a_frozen_model_is_never_on_the_device_in_fp32():
    model = stack().requires_grad_(False)
    with simulated.counting() as counted:
        prepare(model, device=0)
    in_16_bits = 2 * sum(weight.numel() for weight in model.parameters())
    assert in_16_bits <= counted.peak < 1.1 * in_16_bits


def test_a_share_is_one_of_the_devices_memory():
    model = mlp()
    with simulated.limited_to(1 << 30):
        run = prepare(model, torch.optim.SGD(model.parameters()), memory="50%", device="CUDA")
        train(run, model, range(1))
        assert "512.0 MiB" in str(run.report())


def test_a_model_that_does_not_fit_is_left_as_it_was():
    model = stack()
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    with simulated.limited_to(300_000), pytest.raises(torch.OutOfMemoryError):
        prepare(model, optimizer, device="cuda")
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
    assert_same(model.state_dict(), before)
    prepare(model, optimizer, device="cuda")


@pytest.mark.parametrize(
    ("device", "error", "text"),
    [
        ("gpu", ValueError, "Unknown device 'gpu'"),
        ("cuda:99", ValueError, "no device 'cuda:99'"),
        ("meta", ValueError, "no device 'meta'"),
        (True, TypeError, "must be a torch.device"),
    ],
)
def test_a_device_that_is_not_there_is_refused(device, error, text):
    with pytest.raises(error, match=text):
        halfstep.prepare(mlp(), device=device)


def test_parameters_that_share_memory_are_not_untied():
    values = torch.ones(4)
    with pytest.raises(ValueError, match="would untie them"):
        halfstep.prepare(Calls(None, a=values, b=values[:2]), device="cuda")
