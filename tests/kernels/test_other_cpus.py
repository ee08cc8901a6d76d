"""The kernels as they are written for other registers than this CPU's, in a new process."""

import runpy
from pathlib import Path

import pytest
import torch
from support import python

from halfstep.kernels.cpu.loops import LANES

CASES = [
    ("test_attention.py", (torch.bfloat16, 2, 2, 2, 150, 150, 40, "causal")),
    ("test_attention.py", (torch.bfloat16, 1, 1, 2, 70, 199, 21, "boolean")),
    ("test_convolution.py", (torch.bfloat16, (3, 35, 26, 29), (41, 35, 3, 3))),
    ("test_linear.py", (torch.float16, 401, 531, 263)),
    ("test_recurrent.py", ("lstm", [29, 16, 13, 5, 1], 9, 299)),
]
CHECK = """
    import runpy, sys, torch
    from halfstep.kernels.cpu import loops
    loops.LANES = int(sys.argv[1])  # LLVM splits a vector that is wider than the registers

    from support import assert_same, relative_error
    from halfstep.kernels import Kernels, self_test

    assert self_test.fault(Kernels().backend(torch.device("cpu")), torch.device("cpu")) is None
    updates = runpy.run_path(sys.argv[4])
    updates["test_awkward_tensors"]("adamw", "compact", "bf16", torch.device("cpu"))
    products = runpy.run_path(sys.argv[4].replace("test_every_backend", "test_products"))
    products["test_the_kernel_has_the_bits_of_its_definition_with_any_threads"](True)
    for path, given, expected in torch.load(sys.argv[3]):
        suite = runpy.run_path(path)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found = suite["by"](suite["kernel"], *given)
            assert relative_error(found, expected) < 1e-3
            if sys.argv[2] == "other width":  # a generic CPU may lack the fused multiply-add
                assert_same(found, expected)
"""

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("cpu", ["other width", "generic"])
@pytest.mark.sampled
def test_they_give_the_same_results(cpu, tmp_path):
    saved = []
    for name, arguments in CASES:
        suite = runpy.run_path(path := str(Path(__file__).with_name(name)))
        given = suite["problem"](*arguments)
        saved.append((path, given, suite["by"](suite["kernel"], *given)))
    native = *given, True  # the last case again, with products in pairs
    saved.append((path, native, suite["by"](suite["kernel"], *native)))
    torch.save(saved, tmp_path / "cases.pt")
    target = {"NUMBA_CPU_NAME": "generic"} if cpu == "generic" else {}
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "HALFSTEP_KERNELS": "numba", **target}
    lanes, updates = 8 if target else 24 - LANES, Path(__file__).with_name("test_every_backend.py")
    python(CHECK, str(lanes), cpu, tmp_path / "cases.pt", updates, **settings)
