"""Step by an elementwise rule: on the core's kernels, or with torch's operations in fp64."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import devices
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.compat.apex.optimizers._base import Entry, Verdict, entry_of, moments_of, number_on
from halfstep.kernels import Kernels, Slot, rules
from halfstep.tensors import CASTABLE, HALF
from halfstep.weights.state import States

Count = float | Tensor | None  # of the steps taken, for a rule that counts them
_FUNCTIONS = {**rules.OPERATORS, "sqrt": torch.sqrt, "power": torch.pow, "where": torch.where}


def step_entries(
    kernels: Kernels,
    rule: rules.Rule,
    entries: Iterable[Entry],
    done: Count,
    states: States,
    verdict: Verdict,
) -> None:
    slots, wide = [], []
    for weight, grad, held in entries:
        if weight.dtype is torch.float64:
            wide.append((weight, grad, held))
            continue
        master = states[weight].ensure_master() if weight.dtype in HALF else None
        count = None if done is None else number_on(weight.device, done, torch.float32)
        slots.append(Slot(weight, master, grad, held, count))
    kernels.update(rule, slots, *verdict)
    for entry in wide:
        _step_in_fp64(rule, entry, 0 if done is None else done, verdict)


@torch.no_grad()
@disable_casts()
def step_rows(
    rule: rules.Rule, rows: Sequence[Sequence[Tensor]], done: Count, verdict: Verdict | None
) -> None:
    """Each row is a gradient, its weight and their moments, as `amp_C`'s functions take them.

    The tensors are the caller's, so moments that the kernels cannot take are copied.
    """
    for row in rows:
        dtypes = {tensor.dtype for tensor in row}
        if not (dtypes <= {*CASTABLE} or dtypes == {torch.float64}):
            raise RuntimeError(
                "A weight, its gradient and its moments must each be fp16, bf16 or fp32, or all "
                f"be fp64. These are {sorted(map(str, dtypes))}."
            )
    entries = []
    for grad, weight, *given in rows:
        state = {m.key: t.reshape_as(weight) for m, t in zip(rule.kept(), given, strict=True)}
        entries.append(entry_of(weight, grad.reshape_as(weight), moments_of(state, rule, weight)))
    if entries:
        verdict = verdict or Verdict.unscaled(entries[0][0].device)
        step_entries(Kernels(), rule, entries, done, States(), verdict)
    for (_, _, *given), (_, _, held) in zip(rows, entries, strict=True):
        for target, value in zip(given, held, strict=True):
            if target.data_ptr() != value.data_ptr():
                target.copy_(value.reshape_as(target))


def _step_in_fp64(rule: rules.Rule, entry: Entry, done: float | Tensor, verdict: Verdict) -> None:
    """A piece at a time, since `evaluate` keeps every value that it works out."""
    (weight, grad, held), (formula, numbers) = entry, rules.trace(rule)
    if not weight.numel():
        return
    device, fp64 = weight.device, torch.float64
    multiplier = number_on(device, verdict.multiplier, fp64)
    applied = number_on(device, verdict.applied, torch.bool)
    functions = {**_FUNCTIONS, "number": lambda index: number_on(device, numbers[index], fp64)}
    given: dict[rules.Term, Any] = {("step",): number_on(device, done, fp64) + 1}
    scalars = [rules.evaluate(term, functions, given) for term in formula.scalars]
    tensors = torch.atleast_1d([weight, grad, *held])
    rows = max(1, devices.piece(device) * len(tensors[0]) // weight.numel())
    for part, its_grad, *moments in zip(*(each.split(rows) for each in tensors), strict=True):
        known: dict[rules.Term, Any] = {("weight",): part, ("grad",): its_grad * multiplier}
        known |= {("scalar", index): each for index, each in enumerate(scalars)}
        known |= {("moment", index): each for index, each in enumerate(moments)}
        new = [rules.evaluate(t, functions, known) for t in (formula.weight, *formula.moments)]
        for old, value in zip((part, *moments), new, strict=True):
            old.copy_(torch.where(applied, value, old))
