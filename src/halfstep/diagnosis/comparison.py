"""The comparison of 16-bit passes with an fp32 reference: first the symptom, then its cause."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from halfstep.diagnosis import drift
from halfstep.diagnosis.origins import Origin
from halfstep.diagnosis.probes import Trial
from halfstep.diagnosis.samples import Summary, Tally, relative_error, summarise
from halfstep.kernels.formats import FP16_MAX
from halfstep.precision import Policy, PolicyAttachment
from halfstep.scaling import LossScaler
from halfstep.weights.attachment import module_names

# Unlike Policy("fp32"), this widens 16-bit inputs and switches a stock autocast off.
_FP32 = Policy("bf16", modules={"": "fp32"})
_LARGE_ERROR = 0.1
_LOSS_TOLERANCE = 0.02
_MASKED = ("softmax", "attention")  # operations that expect -inf, if not in a whole row
_FEW_BITS = 16 * 2.0**-24  # below this, fp16 has fewer than four bits left
_UNREPEATABLE = (
    "each time, in fp32 too, so halfstep.diagnose cannot compare passes. Have the closure first "
    "reset whatever the model carries from call to call, such as a cache or a random generator."
)


class Fault(NamedTuple):
    """What goes wrong in a pass, and where. `kind` becomes that of the `Finding`."""

    kind: str
    module: nn.Module | None
    suspects: Sequence[nn.Module] = ()  # where fp32 may help, most likely first
    origin: Origin | None = None
    symptom: str = ""  # for rounding: what is how far off


class Comparison:
    """Runs the closure in fp32 once, and judges passes under other policies against that."""

    def __init__(
        self, models: Sequence[nn.Module], closure: Callable[[], Any], scaler: LossScaler
    ) -> None:
        self._models, self._run = models, partial(Trial, models, closure)
        self._first_scale = self._floor = scaler.get_scale()
        if scaler.is_enabled() and scaler.get_backoff_factor() < 1:
            self._floor = scaler.state_dict()["min_scale"]
        self._fp32 = PolicyAttachment(models, _FP32, defers=False)
        self.reference = self._run(self._fp32, reference=True)

    @cached_property
    def tracked_reference(self) -> Trial:
        """A second fp32 pass, which also reads the result of every operation."""
        return self._run(self._fp32, tracked=True, reference=True)

    def fault_in_fp32(self) -> Fault | None:
        """What is wrong in fp32 too, so that no precision can cure it."""
        reference = self.reference
        forward = not math.isfinite(reference.loss)
        if not forward and reference.gradients_are_finite:
            return None
        origin = self.tracked_reference.tracker.origin(backward=not forward)
        inherited = self._is_inherited(origin)
        if inherited and reference.bad_input is not None:
            return Fault("bad_input", reference.bad_input)
        for module in (module for model in self._models for module in model.modules()):
            # -inf in a weight may forbid a transition, and a buffer may start from inf.
            found = _summaries(module.parameters(recurse=False))
            if any(each.broken or (inherited and each.low == -math.inf) for each in found):
                return Fault("bad_weights", module)
            at_origin = inherited and origin is not None and origin.module is module
            if at_origin and any(each.broken for each in _summaries(module.buffers(recurse=False))):
                return Fault("bad_weights", module)
        masking = origin is not None and any(word in origin.operation for word in _MASKED)
        if inherited and reference.masked_input is not None and not masking:
            return Fault("bad_input", reference.masked_input)
        if origin is None or origin.module is None:
            return Fault("bad_loss", None, origin=origin)
        return Fault("nan_in_fp32", origin.module, origin=origin)

    def _is_inherited(self, origin: Origin | None) -> bool:
        """Whether the model fails on values that it was given, which it may also absorb."""
        if origin is None:
            return True
        if origin.module is None and not origin.backward:  # before the model, or after it?
            return any(seen.activations.broken for seen in self.reference.modules.values())
        return not origin.fresh

    def attempt(self, casts: PolicyAttachment, *, tracked: bool = False) -> Trial:
        """A pass at the loss scale on which the scaler would settle."""
        scale, largest = self._first_scale, self.largest_gradient(casts)
        while scale > self._floor and scale * largest > FP16_MAX:
            scale = max(self._floor, scale / 2)
        trial = self.run(casts, scale, tracked)
        if scale > self._floor and self._overflows_backward(trial):
            at_floor = self.run(casts, self._floor, tracked)
            if self._overflows_backward(at_floor):
                return at_floor
            while self._overflows_backward(trial):
                scale /= 4
                trial = self.run(casts, scale, tracked) if scale > self._floor else at_floor
        return trial

    def run(self, casts: PolicyAttachment, scale: float, tracked: bool = False) -> Trial:
        """One pass at a given loss scale."""
        trial = self._run(casts, scale, tracked=tracked, random=self.reference.is_random)
        _check_same_batch(self.reference, trial)
        return trial

    def largest_gradient(self, casts: PolicyAttachment) -> float:
        """The largest gradient in fp32, among the modules that `casts` runs in fp16."""
        sizes = [
            max(seen.gradients.largest, seen.weight_gradients.largest)
            for module, seen in self.reference.modules.items()
            if casts.dtype_of(module) is torch.float16
        ]
        return max(sizes, default=0.0)

    def is_sound(self, trial: Trial) -> bool:
        """Whether the pass is finite, and its loss and gradients are close to those in fp32."""
        return not (
            self._broken_modules(trial)
            or not math.isfinite(trial.loss)
            or not trial.gradients_are_finite
            or self._drifting(trial)
            or self._underflowing(trial)
            or drift.symptom(self.reference, trial)
        )

    def fault(self, trial: Trial) -> Fault | None:
        """The first cause of what is wrong with the pass, if anything is."""
        if self.is_sound(trial):
            return None
        broken, drifting = self._broken_modules(trial), self._drifting(trial)
        backward = self._overflows_backward(trial)
        forward = bool(broken) or not math.isfinite(trial.loss)
        if not (forward or backward or drifting):
            if modules := self._underflowing(trial):
                return Fault("underflow", modules[0], self._with_consumers(modules))
            return self._rounding_fault(trial)
        tracker = (trial if trial.tracked else self.run(trial.casts, trial.scale, True)).tracker
        harmless = self.tracked_reference.tracker.starts
        if not forward:
            self._check_repeatable(drifting)
        # Drift may come from an overflow that was swallowed, as by 1 / inf.
        origin = tracker.origin(backward=False, harmless=harmless, masks=forward)
        if forward or (drifting and origin is not None):
            module = origin.module if origin else next(iter(broken), None)
            adds = origin is not None and origin.after and origin.operation in ("add", "sub")
            kind = "residual_overflow" if adds else "forward_overflow"
            return Fault(kind, module, [module] if module is not None else [], origin)
        if drifting:
            symptom = drift.of_loss(self.reference, trial) + ", and an output more than 10%"
            return Fault("rounding", drifting[0], drifting[:1], symptom=symptom)
        return _backward_fault(tracker.origin(backward=True, harmless=harmless))

    def _rounding_fault(self, trial: Trial) -> Fault:
        """For a loss or gradients that are far off, where both outputs and loss are not."""
        if drift.symptom(self.reference, self.tracked_reference):
            raise ValueError(f"The closure gives another loss or other gradients {_UNREPEATABLE}")
        suspects = drift.suspects(self.reference, trial)
        symptom = drift.symptom(self.reference, trial)
        return Fault("rounding", next(iter(suspects), None), suspects, symptom=symptom)

    def _check_repeatable(self, drifting: list[nn.Module]) -> None:
        """Drift says nothing of 16 bits if fp32 drifts from itself."""
        first, second = self.reference.modules, self.tracked_reference.modules
        for module in drifting:
            if module in second and _is_far_off(
                first[module].activations, second[module].activations
            ):
                raise ValueError(
                    f"{module_names(self._models)[module]!r} ({type(module).__name__}) gives other "
                    f"outputs {_UNREPEATABLE}"
                )

    def _overflows_backward(self, trial: Trial) -> bool:
        return not trial.gradients_are_finite and not self._broken_modules(trial)

    def _broken_modules(self, trial: Trial) -> list[nn.Module]:
        expected = self.reference.modules
        return [
            module
            for module, seen in trial.modules.items()
            if seen.activations.broken
            and not (module in expected and expected[module].activations.broken)
        ]

    def _drifting(self, trial: Trial) -> list[nn.Module]:
        """The modules whose outputs are far off, if the loss is too."""
        if abs(trial.loss - self.reference.loss) <= _LOSS_TOLERANCE * abs(self.reference.loss):
            return []
        return [
            module
            for module, seen in self.reference.modules.items()
            if module in trial.modules
            and _is_far_off(seen.activations, trial.modules[module].activations)
        ]

    def _underflowing(self, trial: Trial) -> list[nn.Module]:
        """The modules whose gradients vanish, innermost and last first, if a weight's suffers."""
        if torch.float16 not in trial.casts.dtypes:
            return []
        seen = self.reference.modules
        both = [(m, seen[m], trial.modules[m]) for m in seen if m in trial.modules]
        vanishing = {
            module: None
            for module, wide, narrow in both
            if _vanishes(wide.weight_gradients, narrow.weight_gradients, trial.scale)
            or _vanishes(wide.gradients, narrow.gradients, trial.scale)
        }
        weights = [(a.weight_gradients, b.weight_gradients, trial.scale) for _, a, b in both]
        if not vanishing or not any(_vanishes(*each) or _is_far_off(*each) for each in weights):
            return []
        return [m for m in reversed(vanishing) if not any(c in vanishing for c in m.children())]

    def _with_consumers(self, modules: list[nn.Module]) -> list[nn.Module]:
        """A module's gradient is made by the one that comes next."""
        leaves = [m for m in self.reference.modules if next(m.children(), None) is None]
        following = dict(pairwise(leaves))
        return [*modules, *(following[module] for module in modules if module in following)]


def _is_far_off(expected: Tally, found: Tally, scale: float = 1.0) -> bool:
    return (relative_error(expected, found, scale) or 0) > _LARGE_ERROR


def _vanishes(expected: Tally, found: Tally, scale: float) -> bool:
    if expected.largest and found.summaries and not found.largest:
        return True
    if expected.largest * scale > 1:  # then nothing that small can matter
        return False
    return (relative_error(expected, found, scale, below=_FEW_BITS) or 0) > _LARGE_ERROR


def _backward_fault(origin: Origin | None) -> Fault:
    if origin is None:
        return Fault("backward_overflow", None)
    owners = [] if origin.module is None else [origin.module]
    suspects = [*owners, *origin.sources]
    if origin.operation == "ToCopyBackward":  # it is narrow because the tensor before it is
        suspects = [*origin.sources, *owners]
        if origin.module is None or next(origin.module.children(), None) is not None:
            owners = suspects
    return Fault("backward_overflow", next(iter(owners), None), suspects, origin)


def _summaries(tensors: Iterable[torch.Tensor]) -> list[Summary]:
    return [found for each in tensors if each.is_floating_point() and (found := summarise(each))]


def _check_same_batch(first: Trial, second: Trial) -> None:
    for ours, theirs in zip(first.inputs or (), second.inputs or (), strict=False):
        if ours is None or theirs is None:
            continue
        error = relative_error(Tally(summaries={0: ours}), Tally(summaries={0: theirs}))
        # A closure may compute its inputs from the weights, and then they differ a little.
        if error is None or _LARGE_ERROR < error < math.inf:
            raise ValueError(
                "The closure gave the model other inputs the second time. halfstep.diagnose calls "
                "it several times, so take the batch from the loader before, outside the closure. "
                "If the model edits its input in place, hand it a clone."
            )
