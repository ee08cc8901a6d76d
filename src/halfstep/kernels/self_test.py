"""Try a back end on small tensors, against the plain definition on the CPU."""

from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import formats, moments, reference
from halfstep.kernels.layout import Slot
from halfstep.kernels.rules import Rule
from halfstep.kernels.rules.adam import Adam
from halfstep.kernels.rules.sgd import SGD

_ADAM = Adam(1e-2, (0.9, 0.999), 1e-8, 0.1, True)
_SGD = SGD(1e-2, 0.9, 0.0, 0.1, True)
# Each case costs a compilation. Between them they reach each rule, format and alignment.
_CASES: list[tuple[Rule, torch.dtype, bool, int]] = [
    (_ADAM, torch.bfloat16, True, 1168),
    (_ADAM, torch.bfloat16, False, 1168),
    (_SGD, torch.float16, True, 203),
    (_SGD, torch.float16, False, 203),
]


def fault(backend: Any, device: torch.device) -> str | None:
    """What the back end gets wrong, if anything. The two are built to agree in every bit."""
    for rule, dtype, compact, size in _CASES:
        norm, stored = _outcome(backend, device, rule, dtype, compact, size)
        right_norm, right = _outcome(reference, torch.device("cpu"), rule, dtype, compact, size)
        if not torch.allclose(norm, right_norm, rtol=1e-12, atol=0):
            return f"its norm of {dtype} differs from the plain definition's"
        if not all(map(torch.equal, stored, right)):
            state = "compact" if compact else "exact"
            return f"its {state} update of {dtype} differs from the plain definition's"
    return None


def _outcome(
    backend: Any, device: torch.device, rule: Rule, dtype: torch.dtype, compact: bool, size: int
) -> tuple[Tensor, list[Tensor]]:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, size, generator=generator, dtype=torch.float32, device="cpu")
    weight, grad = (row.to(dtype).to(device) for row in values)
    count = len(rule.kept())
    zeros = [torch.zeros_like(weight, dtype=torch.float32) for _ in range(count)]
    held = moments.blank(size, count, device) if compact else zeros
    extra = formats.blank_extra(weight, compact=compact)
    step, half = (torch.tensor(x, dtype=torch.float32, device=device) for x in (0, 0.5))
    slot = Slot(weight, extra, grad, held, step, 1 if compact else None)
    for applied in (True, False, True):
        backend.update(rule, [slot], half, torch.tensor(applied, device=device))
    return backend.sum_squares([grad]).cpu(), [t.cpu() for t in (weight, extra, step, *held)]
