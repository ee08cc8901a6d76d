import sys

import pytest

from halfstep import internals
from halfstep.offload.folder import Folder


@pytest.fixture
def folder(tmp_path):
    """For `offload=`. It does not exist yet."""
    if sys.platform != "linux" or not internals.can_swap_memory():
        pytest.skip("offloading needs Linux and a newer torch")
    try:
        Folder(tmp_path).check(lambda: 0)
    except ValueError:
        pytest.skip("the temporary folder is in RAM; give pytest --basetemp on a disk")
    return tmp_path / "offload"
