"""Gives pytest `--simulate`. pyproject.toml loads this early, since it must come before torch."""

import pytest

import simulated


def pytest_addoption(parser):
    parser.addoption(
        "--simulate",
        action="store_true",
        help="Run on the simulated CUDA device. Other tests than tests/gpu are moved to it.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.simulate:
        try:
            simulated.start()
        except simulated.Unavailable as reason:
            raise pytest.UsageError(f"--simulate: {reason}") from None
