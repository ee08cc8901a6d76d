"""The findings of a diagnosis: a message for each fault, and learning rates that are too small."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.diagnosis.comparison import Fault
from halfstep.diagnosis.probes import Trial
from halfstep.diagnosis.records import Finding
from halfstep.optim.optimizers import Fused
from halfstep.tensors import HALF, dtype_name
from halfstep.weights.attachment import states_of

Names = Mapping[nn.Module, str]

_MOST_STILL = 0.5  # the share of a parameter group that a step may leave unchanged
_NO_CURE = "No choice of precision cures this."
_MESSAGES = {
    "forward_overflow": "Forward overflow: values first stop being finite in {place}{at}. In fp32 "
    "they stay finite, and no loss scale can help.",
    "residual_overflow": "Overflow in a sum between modules: the terms are finite, but their sum "
    "in {place}, after {after}, is not. In fp32 it is, and no loss scale can help.",
    "backward_overflow": "Backward overflow: gradients first stop being finite in {place}{at}, "
    "even at the lowest loss scale, {scale:g}. In fp32 they stay finite.",
    "underflow": "Underflow: at a loss scale of {scale:g}, gradients are too small for fp16 from "
    "{place} back, so weights get wrong gradients or none.",
    "rounding": "Rounding: nothing overflows, but {symptom}. The error starts in {place}.",
    "bad_input": "Bad data: an input of {place} holds NaN or inf, and fp32 fails on it too. Check "
    f"the batch and its preprocessing. {_NO_CURE}",
    "bad_weights": "Bad weights: the weights or buffers of {place} hold NaN or inf already. Go "
    f"back to an earlier checkpoint. {_NO_CURE}",
    "bad_loss": "Bad loss: the model's outputs are finite, but the {result} is not{at}, in fp32 "
    f"too. Check the targets, and look for log(0), sqrt(0) and division by zero. {_NO_CURE}",
    "nan_in_fp32": "Not a matter of precision: the {result} first stops being finite in {place}"
    f"{{at}}, in fp32 too. Look there for log(0), sqrt(0), 0/0 or a full mask. {_NO_CURE}",
}


def fault_finding(fault: Fault, trial: Trial, names: Names, advice: str = "") -> Finding:
    origin = fault.origin
    message = _MESSAGES[fault.kind].format(
        place=_place(fault.module, names),
        at="" if origin is None else f", at the operation {origin.operation}",
        after=_place(origin and origin.after, names),
        result="gradient" if origin is not None and origin.backward else "forward pass",
        scale=trial.scale,
        symptom=fault.symptom,
    )
    name = None if fault.module is None else names[fault.module]
    return Finding(fault.kind, name, origin and origin.operation, f"{message} {advice}".strip())


def stall_findings(
    optimizers: Sequence[Optimizer], reference: Trial, names: Names
) -> Iterator[Finding]:
    """One for each parameter group in which a step would leave most elements unchanged."""
    owners: dict[Tensor, nn.Module] = {w: m for m in names for w in m.parameters(recurse=False)}
    for optimizer in optimizers:
        for group in (each for each in optimizer.param_groups if each.get("lr") is not None):
            counts = []
            for weight in group["params"]:
                value, grad = reference.weights.get(weight, (None, None))
                if value is None or grad is None or value.numel != grad.numel:
                    continue
                mastered = isinstance(optimizer, Fused) or states_of(owners[weight]) is not None
                dtype = torch.float32 if mastered and weight.dtype in HALF else weight.dtype
                before = torch.from_numpy(value.sample).to(dtype)
                step = torch.from_numpy(_step(optimizer, group, grad.sample))
                still = ((before.double() - step).to(dtype) == before).numpy()
                pushed, each = grad.sample != 0, value.numel / len(value.sample)
                counts.append((each * (still & pushed).sum(), each * pushed.sum(), weight, dtype))
            stuck, total = sum(entry[0] for entry in counts), sum(entry[1] for entry in counts)
            if stuck > _MOST_STILL * total:
                _, _, worst, dtype = max(counts, key=lambda entry: entry[0])
                yield _stall(owners[worst], float(group["lr"]), stuck / total, dtype, names)


def _stall(
    module: nn.Module, rate: float, share: float, dtype: torch.dtype, names: Names
) -> Finding:
    cure = "Raise the learning rate, and check what the scheduler has made of it."
    if dtype.itemsize == 2:
        cure = "halfstep.prepare cures this: it adds updates to fp32 masters."
    message = (
        f"Stalled: a learning rate of {rate:g} is too small to move {share:.0%} of "
        f"its group's weights in {dtype_name(dtype)}, most of all in "
        f"{_place(module, names)}. {cure}"
    )
    return Finding("stalled", names[module], None, message)


def _place(module: nn.Module | None, names: Names) -> str:
    if module is None:
        return "the closure's own code"
    return f"{names[module]!r} ({type(module).__name__})" if names[module] else "the model"


def _step(optimizer: Optimizer, group: dict[str, Any], grad: np.ndarray) -> np.ndarray:
    """What a steady gradient would subtract. All but SGD are taken to normalise it, like Adam."""
    rate, grad = float(group["lr"]), grad.astype(np.float64)
    if isinstance(optimizer, torch.optim.SGD):
        return rate * grad * (1 - group["dampening"]) / max(1 - group["momentum"], 1e-3)
    epsilon = group.get("eps")
    return rate * grad / (np.abs(grad) + (epsilon if isinstance(epsilon, float) else 0) + 1e-300)
