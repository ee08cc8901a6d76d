"""Numba's start-up and its disk cache."""

import os
import shutil
from pathlib import Path

import numba
import pytest
from support import python

import halfstep
from halfstep.kernels.cpu import compiler

STEP = """
    import sys
    sys.path[:0] = sys.argv[1:]
    import torch
    from halfstep.kernels import Kernels

    assert Kernels().sum_squares([torch.ones(9)]) == 9
"""

pytestmark = pytest.mark.slow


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


def scaled(number):
    return 0x1234567 * number


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Each call goes to the disk, as a new process does."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: compiler.compiled(numba.cfunc, "int64(int64)", scaled)


def flip_a_bit_of_the_factor(content):
    factor = (0x1234567).to_bytes(4, "little")
    assert factor in content
    return content.replace(factor, (0x1234566).to_bytes(4, "little"))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbi", lambda content: b""),
        ("*.nbc", lambda content: content[:-99]),
        ("*.nbc", flip_a_bit_of_the_factor),
        ("*.*", lambda content: b"garbage"),
    ],
)
def test_a_damaged_cache_is_rebuilt(pattern, damage, build, tmp_path):
    build()
    for path in filter(Path.is_file, list(tmp_path.rglob(pattern))):
        path.write_bytes(damage(path.read_bytes()))
    found = [(kernel.cache_hits, kernel.ctypes(2)) for kernel in (build(), build())]
    assert found == [(0, 2 * 0x1234567), (1, 2 * 0x1234567)]


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_full_disk_costs_only_a_warning(build):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="has room") as told:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            kernels = [build(), build()]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(told), kernels[1].ctypes(1)) == (1, 0x1234567)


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
