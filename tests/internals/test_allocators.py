"""The quick count of a device's memory. `tests/gpu/test_budgets.py` checks its value."""

import inspect

import torch

from halfstep.internals import allocators


def test_the_count_comes_from_the_call_that_torchs_own_statistics_make():
    source = inspect.getsource(torch.accelerator.memory_stats)
    (call,) = (name for name in allocators.allocated.__code__.co_names if "Stats" in name)
    assert f"torch._C.{call}(device_index)" in source
