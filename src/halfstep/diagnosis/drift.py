"""Whether a finite pass ends far from the fp32 one, in its loss or its weights' gradients."""

import math
from collections.abc import Hashable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from torch import nn

from halfstep.diagnosis.probes import ModuleStatistics, Trial
from halfstep.diagnosis.samples import Tally, relative_error

_LOSS = 0.05
_ROUNDING = 2.0**-7  # of an output, in the coarser 16-bit dtype
# ReLUs that change sides turn a healthy gradient by a good deal, but they leave its length.
_DIRECTION, _LENGTH = 1 / 3, 0.1
_ONE_WEIGHT = 0.5
_MATTERS = 0.02  # of the whole gradient's norm
_NOISE = 1e-5  # of a typical element: what fp32 leaves of a gradient that should be zero


class _Gradient(NamedTuple):
    """Estimated norms of one parameter's gradient, without the loss scale."""

    module: nn.Module
    name: Hashable
    numel: int
    expected: float
    found: float
    error: float


def symptom(reference: Trial, trial: Trial) -> str:
    """What is far off, in words. It is empty if nothing is."""
    gap = abs(trial.loss - reference.loss)
    if gap > _LOSS * abs(reference.loss) and gap > _ROUNDING * _terms_of_loss(reference):
        return of_loss(reference, trial)
    gradients = list(_gradients(reference, trial))
    expected = math.hypot(*(each.expected for each in gradients))
    found = math.hypot(*(each.found for each in gradients))
    error = math.hypot(*(each.error for each in gradients))
    if expected and (error > _DIRECTION * expected or abs(found - expected) > _LENGTH * expected):
        return f"the gradients are {error / expected:.0%} off"
    for each in _spoilt(gradients):
        owner = type(each.module).__name__
        return f"the gradient of a {owner}'s {each.name!r} is {each.error / each.expected:.0%} off"
    return ""


def of_loss(reference: Trial, trial: Trial) -> str:
    return f"the loss is {trial.loss:.4g} where fp32 gives {reference.loss:.4g}"


def suspects(reference: Trial, trial: Trial) -> list[nn.Module]:
    """The modules where the error may start, most likely first."""
    both = [
        (m, seen, trial.modules[m]) for m, seen in reference.modules.items() if m in trial.modules
    ]
    outputs = [m for m, a, b in both if _is_off(a.activations, b.activations, 1.0)]
    owners = [each.module for each in _spoilt(list(_gradients(reference, trial)))]
    # The gradient of an output is made by the module that uses it.
    last: list[nn.Module] = []
    leaves = [each for each in both if next(each[0].children(), None) is None]
    for (module, a, b), after in zip_longest(leaves, leaves[1:]):
        if _is_off(a.gradients, b.gradients, trial.scale):
            last = [after[0], module] if after and after[1].follows else [module]
    return [*outputs[:1], *last, *owners[-1:]]


def _is_off(expected: Tally, found: Tally, scale: float) -> bool:
    return (relative_error(expected, found, scale) or 0) > _LENGTH


def _terms_of_loss(reference: Trial) -> float:
    """The size of what the loss adds up, which is far more than the loss if the terms cancel."""
    for seen in reversed(reference.modules.values()):
        output, grad = seen.activations.summaries.get(0), seen.gradients.summaries.get(0)
        if output is not None and grad is not None and output.numel == grad.numel > 1:
            terms = np.abs(output.sample.astype(float) * grad.sample)
            return float(np.nan_to_num(terms, posinf=0).mean()) * output.numel
    return 0.0


def _gradients(reference: Trial, trial: Trial) -> Iterator[_Gradient]:
    for module, seen in reference.modules.items():
        others = (trial.modules.get(module) or ModuleStatistics()).weight_gradients.summaries
        for name, summary in seen.weight_gradients.summaries.items():
            wide, other = summary.sample.astype(float), others.get(name)
            if other is None or other.numel == summary.numel:  # sparse ones may differ
                narrow = 0 * wide if other is None else other.sample.astype(float) / trial.scale
                each = math.sqrt(summary.numel / len(wide))
                norms = (each * float(np.linalg.norm(v)) for v in (wide, narrow, narrow - wide))
                yield _Gradient(module, name, summary.numel, *norms)


def _spoilt(gradients: list[_Gradient]) -> list[_Gradient]:
    """Those far off that are a fair part of the whole, or that 16 bits have mostly lost."""
    whole = math.hypot(*(each.expected for each in gradients))
    typical = whole / math.sqrt(sum(each.numel for each in gradients) or 1)
    return [
        each
        for each in gradients
        if each.error > _ONE_WEIGHT * each.expected > _NOISE * typical * math.sqrt(each.numel)
        and (each.error > _MATTERS * whole or each.found < each.expected / 4)
    ]
