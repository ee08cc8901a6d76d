import pytest
import torch
from support import assert_no_policy_is_active


@pytest.fixture
def backend():
    """One that counts its graphs. The compiler forgets them after the test."""
    from torch._dynamo.testing import CompileCounterWithBackend

    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    assert_no_policy_is_active()
