"""These tests need CUDA. Without a GPU, test_simulated.py runs them on the simulated device."""

import gc

import pytest
import simulated
import torch

import halfstep


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --simulate")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("simulated") and not simulated.is_running():
        pytest.skip("only for the simulated device")
    if item.get_closest_marker("real_gpu") and simulated.is_running():
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True, scope="session")
def _workspaces():
    """cuBLAS takes some at its first use in a thread, which no test should count."""
    layer = halfstep.recompute(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).cuda())
    layer(torch.ones(4096, 8, device="cuda")).sum().backward()  # the replay runs in another


@pytest.fixture(autouse=True)
def _idle_devices():
    gc.collect()  # or an earlier test's tensors could be freed while bytes are counted
    gc.freeze()  # so that the next collection is quick
    yield
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    torch.cuda.set_device(0)


def pytest_sessionfinish():
    gc.unfreeze()
