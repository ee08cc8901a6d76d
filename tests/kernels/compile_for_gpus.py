"""Compile the Triton kernels without a GPU, and print what their PTX holds, as JSON.

With `--all`, every variant of the update. Otherwise a few that reach all of its branches.
"""

import itertools
import json
import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from halfstep.kernels.gpu import programs, tables

TYPES = {
    "table": "*i64",
    "rows": "i32",
    "partial": "*fp64",
    "sums": "*fp64",
    "multiplier": "*fp32",
    "applied": "*u1",
}
FP32, BF16, FP16 = tables.KINDS.values()
KINDS = [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32)]
EVERY_UPDATE = [
    (*kinds, moments, compact, aligned)
    for kinds, moments, compact, aligned in itertools.product(KINDS, range(4), *[(False, True)] * 2)
    if not (compact and moments == 3)
]
SOME_UPDATES = [
    (BF16, BF16, 2, True, True),
    (FP16, FP32, 1, True, False),
    (BF16, BF16, 3, False, True),
    (FP16, FP16, 1, False, True),
    (FP32, FP32, 0, False, False),
]


def instructions(kernel, constants, architecture):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name in kernel.arg_names if name not in TYPES]
    source = ASTSource(kernel, signature, dict(zip(names, constants, strict=True)))
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), tables.OPTIONS)
    assert compiled.asm["cubin"]
    return sorted(set(re.findall(r"\b[a-z]+(?:\.\w+)+(?=\s)", compiled.asm["ptx"])))


if __name__ == "__main__":
    updates = EVERY_UPDATE if "--all" in sys.argv else SOME_UPDATES
    jobs = [
        *[(programs.sum_chunks, (kind, kind != FP16)) for kind in (FP32, BF16, FP16)],
        (programs.sum_rows, ()),
        (programs.advance_steps, ()),
        *[(programs.update, variant) for variant in updates],
    ]
    results = [
        [kernel.__name__, constants, architecture, instructions(kernel, constants, architecture)]
        for kernel, constants in jobs
        for architecture in (80, 90)
    ]
    print(json.dumps(results))
