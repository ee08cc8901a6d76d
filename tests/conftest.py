import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import NARROW, PRECISIONS

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["native", "wide"])
def arithmetic(request, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", request.param)
    return request.param


@pytest.fixture(params=["numba", "reference"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", request.param)
    return request.param


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture(params=NARROW)
def narrow(request):
    """Each precision that computes in 16 bits."""
    return request.param


@pytest.fixture(params=["bf16", "fp16"])
def stored(request):
    """Each precision that stores weights in 16 bits."""
    return request.param
