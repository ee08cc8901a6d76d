"""Runs tests on the simulated device. It has to be loaded before torch, hence a new process."""

import os
import re
import subprocess
import sys

import pytest

import simulated
from simulated import suites

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(simulated.obstacle() is not None, reason=str(simulated.obstacle())),
    pytest.mark.skipif(simulated.is_running(), reason="already on the simulated device"),
]


def passes(config, *arguments):
    arguments = "--simulate", f"--seed={config.getoption('seed')}", *arguments
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments],
        cwd=config.rootpath,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    if done.returncode:
        again = " ".join(["scripts/test", *arguments])
        pytest.fail(f"{done.stdout}\nExit status {done.returncode}. Repeat: {again}", pytrace=False)
    launched, passed = re.search(r"(\d+) of the (\d+) tests that passed", done.stdout).groups()
    assert int(launched) > 0.85 * int(passed), "the tests did not use the device"


def test_the_gpu_tests_pass(pytestconfig):
    passes(pytestconfig, "tests/gpu")


def test_a_sample_of_the_other_suites_passes(pytestconfig):
    sample = ["--quick"] if pytestconfig.getoption("all") else ["--quick", "--third"]
    passes(pytestconfig, *sample, *suites.SUITES, *(f"--deselect={each}" for each in suites.LONG))
