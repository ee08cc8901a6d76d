import warnings

import pytest
import simulated
import torch

from halfstep.compat.apex import amp


@pytest.fixture(autouse=True)
def _fresh_amp(monkeypatch, pytestconfig):
    """Each test starts as a process without amp does, and trains where its model is."""
    if not (simulated.is_running() or pytestconfig.getoption("on_gpu")):
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda check_available=False: None
        )
    state = amp._amp_state
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "apex.amp is deprecated")
        yield
    if hasattr(state, "handle"):
        state.handle._deactivate()
    vars(state).clear()
    state.__init__()
