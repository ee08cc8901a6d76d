"""Runs tests on the simulated device. It has to be loaded before torch, hence a new process."""

import os
import subprocess
import sys

import pytest

import simulated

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


def test_the_gpu_tests_pass(pytestconfig):
    passes(pytestconfig, "tests/gpu")
