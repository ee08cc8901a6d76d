"""Numba's start-up and its disk cache, each in a new process."""

import shutil
from pathlib import Path

import pytest
from support import python

import halfstep

STEP = """
    import sys
    sys.path[:0] = sys.argv[1:]
    import torch
    from halfstep.kernels import Kernels

    assert Kernels().sum_squares([torch.ones(9)]) == 9
"""


def test_a_second_process_compiles_nothing(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (python(STEP, HALFSTEP_KERNELS="numba", **settings).stdout for _ in range(2))
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second


def test_an_install_with_nowhere_to_write_works_and_says_so(tmp_path):
    package = tmp_path / "halfstep"
    shutil.copytree(
        Path(halfstep.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in the folder's place stops root too, unlike permissions.
    blocker = package / "kernels" / "cpu" / "__pycache__"
    blocker.touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker))
    assert "Set NUMBA_CACHE_DIR" in python(STEP, tmp_path, HALFSTEP_KERNELS="numba", **homes).stderr


@pytest.mark.parametrize("pool", ["torch's", "Numba's"])
def test_either_pool_gives_the_same_bits_and_keeps_torchs_count(pool):
    code = """
        import sys, torch
        from numba.np.ufunc import parallel
        from halfstep import internals
        from halfstep.kernels import Kernels

        if sys.argv[1] == "Numba's":
            internals.openmp_entry = lambda: None
        values, found = torch.randn(600, 600).bfloat16(), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            product = Kernels().operation("linear").forward(values, values)
            found.append((product.tolist(), Kernels().sum_squares([values, product]).tolist()))
        assert found[0] == found[1] and torch.get_num_threads() == 3
        assert parallel._is_initialized == (internals.openmp_entry() is None)
    """
    python(code, pool, HALFSTEP_KERNELS="numba", NUMBA_NUM_THREADS="4")
