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

from halfstep.kernels.formats import BF16, FP16, FP32
from halfstep.kernels.gpu import launch, programs
from halfstep.kernels.rules import trace
from halfstep.kernels.rules.adam import Adam
from halfstep.kernels.rules.sgd import SGD

TYPES = {
    "table": "*i64",
    "rows": "i32",
    "partial": "*fp64",
    "sums": "*fp64",
    "multiplier": "*fp32",
    "applied": "*u1",
}
KINDS = [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32)]
RULES = ADAMW, AMSGRAD, NESTEROV, PLAIN = (
    Adam(0.1, (0.9, 0.99), 1e-8, 0.1, True),
    Adam(0.1, (0.9, 0.99), 1e-8, 0.1, False, amsgrad=True, maximize=True),
    SGD(0.1, 0.9, 0.0, 0.1, True),
    SGD(0.1, 0.0, 0.0, 0.0, False),
)
EVERY_UPDATE = [
    (*kinds, rule, compact, aligned)
    for kinds, rule, compact, aligned in itertools.product(KINDS, RULES, *[(False, True)] * 2)
    if not (compact and rule.why_not_compact())
]
SOME_UPDATES = [
    (BF16, BF16, ADAMW, True, True),
    (FP16, FP32, NESTEROV, True, False),
    (BF16, BF16, AMSGRAD, False, True),
    (FP16, FP16, NESTEROV, False, True),
    (FP32, FP32, PLAIN, False, False),
]


def kernels_for(weight_kind, grad_kind, rule, compact, aligned):
    formula, _ = trace(rule)
    scalars, elements, width, codecs = launch.translate(formula, compact)
    yield programs.prepare_rows, (*scalars, width, compact or formula.counts_steps)
    yield programs.update, (*elements, width, weight_kind, grad_kind, codecs, aligned)


def instructions(kernel, constants, architecture):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name in kernel.arg_names if name not in TYPES]
    source = ASTSource(kernel, signature, dict(zip(names, constants, strict=True)))
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), launch.OPTIONS)
    assert compiled.asm["cubin"]
    return sorted(set(re.findall(r"\b[a-z]+(?:\.\w+)+(?=\s)", compiled.asm["ptx"])))


if __name__ == "__main__":
    updates = EVERY_UPDATE if "--all" in sys.argv else SOME_UPDATES
    jobs = [
        *[(programs.sum_chunks, (kind, kind != FP16)) for kind in (FP32, BF16, FP16)],
        (programs.sum_rows, ()),
        *[job for variant in updates for job in kernels_for(*variant)],
    ]
    results = [
        [kernel.__name__, constants, architecture, instructions(kernel, constants, architecture)]
        for kernel, constants in jobs
        for architecture in (80, 90)
    ]
    print(json.dumps(results))
