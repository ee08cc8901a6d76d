import gc
import os
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import sampling
import simulated
import torch
from hypothesis import HealthCheck, settings
from support import NARROW, PRECISIONS

TESTS = Path(__file__).parent

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="Try others to find a test that is lucky.")
    parser.addoption("--quick", action="store_true", help="One case of each test that is not slow.")
    parser.addoption("--all", action="store_true", help="Also what CI has no time for.")
    parser.addoption("--third", action="store_true", help="A third of the tests, drawn by --seed.")


def pytest_configure(config):
    sampling.configure(config.getoption("all"), config.getoption("seed"))
    settings.register_profile(
        "repeatable",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=sampling.share_of(40),
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("repeatable")


def _chosen(config, name, cases):
    """The cases of one test that run."""
    marks = {mark.name for mark in cases[0].iter_markers()}
    # Seeded with the name, so that a new test moves no other's choice.
    draw = random.Random(f"{config.getoption('seed')} {name}")
    # One that has a condition stays, since it may run only where a third is asked for.
    if config.getoption("third") and "skipif" not in marks and draw.randrange(3):
        return []
    if config.getoption("quick"):
        fast = [c for c in cases if not any(map(c.get_closest_marker, ("slow", "network", "long")))]
        return [draw.choice(fast)] if fast else []
    if config.getoption("all") or any("::" in argument for argument in config.args):
        return cases
    cases = [case for case in cases if not case.get_closest_marker("long")]
    if "sampled" not in marks or len(cases) < 2:
        return cases
    places = sampling.varied([case.callspec.params.values() for case in cases], draw)
    return [cases[place] for place in places]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects and little garbage: collecting adds a third to their time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(config, items):
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    chosen = {case for name, cases in tests.items() for case in _chosen(config, name, cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
    children = [item for item in items if item.path == TESTS / "simulated/test_suites.py"]
    if children and not (torch.cuda.is_available() or simulated.obstacle()):
        theirs = [item for item in items if item.path.is_relative_to(TESTS / "gpu")]
        config.hook.pytest_deselected(items=theirs)
        # They take longest, so they start first.
        moved = {*children, *theirs}
        items[:] = children + [item for item in items if item not in moved]


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report a leak at exit


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("network"):
        from transformers import AutoConfig

        try:
            AutoConfig.from_pretrained(marker.args[0])
        except OSError as error:
            pytest.skip(f"{marker.args[0]} is not cached and cannot be downloaded: {error}")


def _seed(config):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(config.getoption("seed"))


def pytest_collectstart(collector):
    """A module may draw its parameters while it is imported."""
    if isinstance(collector, pytest.Module):
        _seed(collector.config)


def pytest_fixture_setup(fixturedef, request):
    """A shared fixture runs before `_seeded`, after whichever test its worker ran last."""
    if fixturedef.scope != "function":
        _seed(request.config)


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Keeps earlier imports out of every collection, and of a run's searches of all objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded(pytestconfig):
    _seed(pytestconfig)


@pytest.fixture(params=["native", "wide"])
def arithmetic(request, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", request.param)
    return request.param


@pytest.fixture
def our_products(monkeypatch):
    """Wide arithmetic by our kernel, also on a CPU where torch's would be chosen."""
    monkeypatch.setattr("halfstep.internals.cpu_suits_our_kernels", lambda: True)


@pytest.fixture(params=["numba", "reference"])
def kernels(request, monkeypatch):
    is_moved = request.config.getoption("simulate") or request.config.getoption("on_gpu")
    if not (is_moved and request.param == "numba"):  # a GPU's own back end takes its place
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
