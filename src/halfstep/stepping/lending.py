"""Decide which weights a deferred head may borrow: those whose writes a run can foresee."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from halfstep import internals
from halfstep.changes import Changes
from halfstep.stepping.models import ModelGroup
from halfstep.weights.loans import Loan, can_lend
from halfstep.weights.state import States

LEAST_LENT = 1 << 22  # elements; a copy of fewer costs little, and outlasts any edit


def attach(
    group: ModelGroup, states: States, steps: Callable[[Tensor], bool], changes: Changes
) -> None:
    """`steps` is the engine's method, which the model must not keep alive."""
    names, find_steps = group.names, weakref.WeakMethod(steps)

    def lend(view: Tensor) -> Loan | None:
        weight = internals.view_base(view)
        # Nor are the parameters that FSDP gathers, and later frees, among these names.
        if weight not in names or view.numel() < LEAST_LENT or not can_lend(view):
            return None
        steps, learns = find_steps(), weight.requires_grad and torch.is_grad_enabled()
        if learns and not (steps and steps(weight)):  # another optimizer will write it
            return None
        return states[weight].loans.lend(view, names[weight])

    def recall() -> None:
        for weight in names:
            states[weight].loans.recall()

    group.casts.borrow_through(lend)
    changes.add(recall, undo=lambda: None)
