"""`halfstep.diagnose`, and the figures that go into its result."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.diagnosis.comparison import Comparison
from halfstep.diagnosis.findings import Names, fault_finding, stall_findings
from halfstep.diagnosis.probes import ModuleStatistics, Trial
from halfstep.diagnosis.records import Diagnosis, ModuleRanges, Range
from halfstep.diagnosis.samples import Tally, relative_error
from halfstep.diagnosis.search import Search
from halfstep.kernels.formats import FP16_MAX
from halfstep.precision import Policy, PolicyAttachment, resolve_precision
from halfstep.precision.entry import Fp32Entry, PolicyEntry
from halfstep.run import checks
from halfstep.scaling import LossScaler
from halfstep.tensors import HALF, dtype_name
from halfstep.weights.attachment import module_names, parameter_names
from halfstep.wrappers import layers_of


def diagnose(
    model: nn.Module | Sequence[nn.Module],
    closure: Callable[[], Tensor],
    precision: str | torch.dtype | Policy | None = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scaler: LossScaler | None = None,
) -> Diagnosis:
    """Run one step in fp32 and in 16 bits, name what goes wrong, and find a policy that cures it.

    Weights, buffers, gradients and random state are left as they were.

    Args:
        model: A module or a list of them, prepared or not.
        closure: Calls the model on one fixed batch and returns the loss, without a backward. It
            is called several times.
        precision: As for `prepare`. By default that of the model's run if it has 16 bits, and
            else "fp16-mixed".
        optimizer: If given, it is checked for learning rates too small to move a weight.
        scaler: Gives the first loss scale and the floor. By default as in `prepare`.

    Example:
        >>> diagnosis = halfstep.diagnose(model, lambda: model(**batch).loss, precision="fp16")
        >>> print(diagnosis)
        >>> run = halfstep.prepare(model, optimizer, precision=diagnosis.policy)
    """
    models = checks.check_usable(model)
    if not callable(closure) or isinstance(closure, nn.Module):
        raise TypeError(
            f"closure must be a function that returns the loss, not {type(closure).__name__}. "
            "Write `lambda: loss_fn(model(inputs), targets)`."
        )
    weights, names = parameter_names(models), module_names(models)
    optimizers = checks.check_owned(optimizer, weights)
    devices = {weight.device for weight in weights}
    policy = _policy_of(models) if precision is None else resolve_precision(precision, devices)
    casts = PolicyAttachment(models, policy, defers=False)
    scaler = checks.check_scaler(scaler) or LossScaler(enabled=torch.float16 in casts.dtypes)
    comparison = Comparison(models, closure, scaler)

    trial = comparison.attempt(casts)
    incurable = comparison.fault_in_fp32()
    fault = incurable or comparison.fault(trial)
    sound = trial if fault is None else None
    findings = []
    if fault is not None:
        advice = _higher_scale(comparison, trial) if fault.kind == "underflow" else ""
        findings.append(fault_finding(fault, trial, names, advice))
        sound = None if incurable else Search(models, comparison, trial).cure(fault)
    if not incurable:
        findings += stall_findings(optimizers, comparison.reference, names)
    return Diagnosis(
        findings=tuple(findings),
        first_overflow=next((f.module for f in findings if f.kind.endswith("overflow")), None),
        policy=(sound or trial).casts.policy,
        verified=sound is not None,
        matrix_share=None if sound is None or sound is trial else _matrix_share(comparison, sound),
        examined=policy,
        loss_scale=trial.scale,
        fp32_loss=comparison.reference.loss,
        examined_loss=trial.loss,
        policy_loss=(sound or trial).loss,
        modules=_ranges(comparison.reference, trial, names),
    )


def _policy_of(models: Sequence[nn.Module]) -> Policy:
    for module in (module for model in models for module in model.modules()):
        for entry in layers_of(module, PolicyEntry):
            if not isinstance(entry, Fp32Entry):
                return entry.mode.policy
    return Policy("fp16")


def _higher_scale(comparison: Comparison, trial: Trial) -> str:
    """Advice on the other cure for underflow, if a pass confirms it."""
    largest = comparison.largest_gradient(trial.casts)
    power = min(100, math.floor(math.log2(FP16_MAX / largest)) - 3) if largest else 0
    if 2.0**power <= trial.scale or not comparison.is_sound(
        comparison.run(trial.casts, 2.0**power)
    ):
        return "bf16 has the range of fp32."
    return f"With scaler=halfstep.LossScaler(init_scale=2.0**{power}) the precision can stay."


def _matrix_share(comparison: Comparison, trial: Trial) -> float | None:
    work = {m: n for m, n in comparison.tracked_reference.tracker.work.items() if m is not None}
    narrow = sum(count for m, count in work.items() if trial.casts.dtype_of(m) in HALF)
    return narrow / sum(work.values()) if any(work.values()) else None


def _ranges(reference: Trial, trial: Trial, names: Names) -> tuple[ModuleRanges, ...]:
    rows = []
    for module, seen in reference.modules.items():
        found, dtype = trial.modules.get(module) or ModuleStatistics(), trial.casts.dtype_of(module)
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
    sizes = np.abs(np.concatenate([s.sample for s in expected.summaries.values()], dtype=float))
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    limits, error = torch.finfo(dtype), relative_error(expected, found, scale)
    lost = np.searchsorted(sizes, limits.tiny * limits.eps / 2 / scale, "right")
    return Range(
        low=float(sizes[len(sizes) // 100]) if len(sizes) else expected.largest,
        median=float(sizes[len(sizes) // 2]) if len(sizes) else expected.largest,
        high=np.nan if expected.broken else expected.largest,
        headroom=limits.max / (expected.largest * scale) if expected.largest else None,
        underflow=float(lost / max(1, len(sizes))),
        error=np.inf if expected.finite and not found.finite else error,
    )
