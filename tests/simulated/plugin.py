"""Gives pytest `--simulate` and `--on-gpu`. It is loaded early, since it must come before torch."""

import pytest

import simulated
from simulated import library, suites


def pytest_addoption(parser):
    parser.addoption(
        "--simulate",
        action="store_true",
        help="Run on the simulated CUDA device: the given tests, or all the suites that can.",
    )
    parser.addoption("--on-gpu", action="store_true", help="The same on a real GPU.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.simulate:
        try:
            simulated.start()
        except simulated.Unavailable as reason:
            raise pytest.UsageError(f"--simulate: {reason}") from None
        early_config.pluginmanager.register(OnSimulatedDevice())
    elif early_config.known_args_namespace.on_gpu:
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("--on-gpu: torch finds no GPU. Try --simulate.")
        early_config.pluginmanager.register(OnDevice())


class OnDevice:
    """Moves the tests that were written for the CPU."""

    def __init__(self):
        from simulated import placement

        self.moving, self.restore_import = placement.moving, placement.install()

    def pytest_configure(self, config):
        if config.args_source is not pytest.Config.ArgsSource.ARGS:
            config.args = [str(config.rootpath / each) for each in ("tests/gpu", *suites.SUITES)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        with self.moving(collector.path):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        """Before `--quick` chooses its cases."""
        self.restore_import()
        left_out = {item for item in items if suites.why_left_out(item.nodeid)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        with self.moving(item.path):
            return (yield)


class OnSimulatedDevice(OnDevice):
    """Also counts the tests that used the device."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def pytest_runtest_logstart(self):
        self.launches = library.panel().launches

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        report.launched = library.panel().launches > self.launches  # xdist passes it on
        return report

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.launched.append(report.launched)

    def pytest_terminal_summary(self, terminalreporter):
        share = f"{sum(self.launched)} of the {len(self.launched)} tests that passed"
        terminalreporter.write_line(f"{share} launched kernels on the simulated device.")
