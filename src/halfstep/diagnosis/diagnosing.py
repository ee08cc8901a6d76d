"""`diagnose`: check the arguments, examine, and search for a cure."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.diagnosis import describing
from halfstep.diagnosis.curing import Search
from halfstep.diagnosis.examining import Examiner
from halfstep.diagnosis.records import Diagnosis
from halfstep.diagnosis.trials import Trial
from halfstep.diagnosis.updates import stalls
from halfstep.kernels.formats import FP16_MAX
from halfstep.precision import Policy, PolicyAttachment, resolve_precision
from halfstep.precision.entry import Fp32Entry, PolicyEntry
from halfstep.run import checks
from halfstep.scaling import LossScaler
from halfstep.tensors import HALF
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
    casts = PolicyAttachment(models, policy)
    uses_fp16 = torch.float16 in casts.dtypes
    examiner = Examiner(
        models, closure, checks.check_scaler(scaler) or LossScaler(enabled=uses_fp16)
    )

    trial = examiner.attempt(casts)
    incurable = examiner.fault_in_fp32()
    fault = incurable or examiner.fault(trial)
    sound = trial if fault is None else None
    findings = []
    if fault is not None:
        advice = _higher_scale(examiner, trial) if fault.kind == "underflow" else ""
        findings.append(describing.finding(fault, trial, names, advice))
        sound = None if incurable else Search(models, examiner, trial).cure(fault)
    if not incurable:
        stalled = stalls(models, optimizers, examiner.reference)
        findings += [describing.stall_finding(stall, names) for stall in stalled]
    return Diagnosis(
        findings=tuple(findings),
        first_overflow=next((f.module for f in findings if f.kind.endswith("overflow")), None),
        policy=(sound or trial).policy,
        verified=sound is not None,
        matrix_share=None if sound is None or sound is trial else _matrix_share(examiner, sound),
        examined=policy,
        loss_scale=trial.scale,
        fp32_loss=examiner.reference.loss,
        examined_loss=trial.loss,
        policy_loss=(sound or trial).loss,
        modules=describing.module_ranges(examiner.reference, trial, names),
    )


def _policy_of(models: Sequence[nn.Module]) -> Policy:
    for module in (module for model in models for module in model.modules()):
        for entry in layers_of(module, PolicyEntry):
            if not isinstance(entry, Fp32Entry):
                return entry.mode.policy
    return Policy("fp16")


def _higher_scale(examiner: Examiner, trial: Trial) -> str:
    """Advice on the other cure for underflow, if a pass bears it out."""
    largest = examiner.largest_gradient(trial.casts)
    power = min(100, math.floor(math.log2(FP16_MAX / largest)) - 3) if largest else 0
    if 2.0**power <= trial.scale or not examiner.is_sound(examiner.run(trial.casts, 2.0**power)):
        return "bf16 has the range of fp32."
    return f"With scaler=halfstep.LossScaler(init_scale=2.0**{power}) the precision can stay."


def _matrix_share(examiner: Examiner, trial: Trial) -> float | None:
    work = {m: count for m, count in examiner.watched_reference.work.items() if m is not None}
    narrow = sum(count for m, count in work.items() if trial.casts.dtype_of(m) in HALF)
    return narrow / sum(work.values()) if any(work.values()) else None
