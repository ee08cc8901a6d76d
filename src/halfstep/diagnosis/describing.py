"""Turn passes and faults into plain records and sentences."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from halfstep.diagnosis.examining import Fault
from halfstep.diagnosis.records import Finding, ModuleRanges, Range
from halfstep.diagnosis.samples import Tally, pair
from halfstep.diagnosis.trials import Seen, Trial
from halfstep.diagnosis.updates import Stall
from halfstep.tensors import dtype_name

Names = Mapping[nn.Module, str]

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
    "rounding": "Rounding: nothing overflows, but the loss is more than 2% off. The first output "
    "that is more than 10% off is that of {place}.",
    "bad_input": "Bad data: an input of {place} holds NaN or inf, and fp32 fails on it too. Check "
    f"the batch and its preprocessing. {_NO_CURE}",
    "bad_weights": "Bad weights: the weights or buffers of {place} hold NaN or inf already. Go "
    f"back to an earlier checkpoint. {_NO_CURE}",
    "bad_loss": "Bad loss: the model's outputs are finite, but the {result} is not{at}, in fp32 "
    f"too. Check the targets, and look for log(0), sqrt(0) and division by zero. {_NO_CURE}",
    "nan_in_fp32": "Not a matter of precision: the {result} first stops being finite in {place}"
    f"{{at}}, in fp32 too. Look there for log(0), sqrt(0), 0/0 or a full mask. {_NO_CURE}",
}


def finding(fault: Fault, trial: Trial, names: Names, advice: str = "") -> Finding:
    origin = fault.origin
    message = _MESSAGES[fault.kind].format(
        place=_place(fault.module, names),
        at="" if origin is None else f", at the operation {origin.operation}",
        after=_place(origin and origin.after, names),
        result="gradient" if origin is not None and origin.backward else "forward pass",
        scale=trial.scale,
    )
    name = None if fault.module is None else names[fault.module]
    return Finding(fault.kind, name, origin and origin.operation, f"{message} {advice}".strip())


def stall_finding(stall: Stall, names: Names) -> Finding:
    cure = "Raise the learning rate, and check what the scheduler has made of it."
    if stall.dtype.itemsize == 2:
        cure = "halfstep.prepare cures this: it adds updates to fp32 masters."
    message = (
        f"Stalled: a learning rate of {stall.rate:g} is too small to move {stall.share:.0%} of "
        f"its group's weights in {dtype_name(stall.dtype)}, most of all in "
        f"{_place(stall.module, names)}. {cure}"
    )
    return Finding("stalled", names[stall.module], None, message)


def _place(module: nn.Module | None, names: Names) -> str:
    if module is None:
        return "the closure's own code"
    return f"{names[module]!r} ({type(module).__name__})" if names[module] else "the model"


def module_ranges(reference: Trial, trial: Trial, names: Names) -> tuple[ModuleRanges, ...]:
    rows = []
    for module, seen in reference.modules.items():
        found, dtype = trial.modules.get(module) or Seen(), trial.casts.dtype_of(module)
        # A norm's output, or a residual stream, may be in fp32 within a 16-bit module.
        output = next((each.dtype for each in found.activations.summaries.values()), dtype)
        ranges = (
            _range(seen.activations, found.activations, output, 1.0),
            _range(seen.gradients, found.gradients, output, trial.scale),
            _range(seen.weight_gradients, found.weight_gradients, dtype, trial.scale),
        )
        if any(ranges):
            rows.append(ModuleRanges(names[module], dtype_name(output), *ranges))
    return tuple(rows)


def _range(expected: Tally, found: Tally, dtype: torch.dtype, scale: float) -> Range | None:
    if not expected.summaries:
        return None
    sizes = np.abs(expected.values())
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    limits, both = torch.finfo(dtype), pair(expected, found, scale)
    lost = np.searchsorted(sizes, limits.tiny * limits.eps / 2 / scale, "right")
    error = None if both is None else both.error()
    return Range(
        low=float(sizes[len(sizes) // 100]) if len(sizes) else expected.largest,
        median=float(sizes[len(sizes) // 2]) if len(sizes) else expected.largest,
        high=np.nan if expected.broken else expected.largest,
        headroom=limits.max / (expected.largest * scale) if expected.largest else None,
        underflow=float(lost / max(1, len(sizes))),
        error=np.inf if expected.finite and not found.finite else error,
    )
