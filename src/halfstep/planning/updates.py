"""The update of an optimizer that has no fused rule: its own code runs on fake tensors too."""

from functools import partial

import torch
from torch.optim import Optimizer

from halfstep.optim.binding import state_holder
from halfstep.optim.fallback import SwappedMasters
from halfstep.planning.rehearsal import Rehearsal
from halfstep.stepping import Engine


def estimated(optimizers: list[Optimizer]) -> list[str]:
    """The assumptions about those whose own code a plan does not run."""
    notes = []
    for optimizer in optimizers:
        name, holder = type(optimizer).__name__, state_holder(optimizer)
        if holder is not optimizer:
            notes.append(f"{name} keeps no tensors beside those of its {type(holder).__name__}.")
        if not _can_run(holder):
            notes.append(
                f"The code of {type(holder).__name__} is not run. Its state is taken for that of "
                "Adam, and its temporaries for two copies of the weights."
            )
    return notes


def temporaries(rehearsal: Rehearsal, engine: Engine) -> int | None:
    """The most bytes that an update holds beside its state, which this makes.

    None if the engine's own count has to serve: it is exact for fused updates.
    """
    own = [bound for bound in engine.optimizers if not bound.is_fused()]
    if not own or not all(_can_run(bound.optimizer) for bound in own):
        return None
    # Gradients that are clipped or unscaled are copies.
    is_changed = engine.options.clip_norm is not None or engine.scaler.is_enabled()
    multiplier, device = torch.tensor(0.5 if is_changed else 1.0), engine.groups[0].memory.device
    fused = (bound for bound in engine.optimizers if bound not in own)
    most = max((bound.stage_bytes(engine.kernels, device) for bound in fused), default=0)
    for bound in own:
        for group in bound.optimizer.param_groups if rehearsal.is_for_a_gpu else ():
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = _takes_lists(bound.optimizer)
        for _ in range(2):  # the first step makes the state
            swapped = SwappedMasters(bound.optimizer, engine.states)
            with torch.no_grad(), rehearsal.setting_up():
                swapped.show(multiplier, None)
            peak = rehearsal.peak_of(bound.local.call_step)
            # Writing the masters takes a few pieces, which on a CPU are small and very many.
            peak = max(peak, rehearsal.peak_of(partial(swapped.hide, keep=rehearsal.is_for_a_gpu)))
        most = max(most, peak - rehearsal.live)
    return most


def _can_run(optimizer: Optimizer) -> bool:
    """Another library's may hand addresses to its kernels, and these two need values."""
    kind = type(optimizer)
    is_known = kind.__module__.startswith(("torch.optim", "halfstep.optim"))
    return is_known and kind not in (torch.optim.LBFGS, torch.optim.SparseAdam)


def _takes_lists(optimizer: Optimizer) -> bool:
    """By default, on a GPU. Each of its temporaries then exists for all weights at once."""
    return not isinstance(optimizer, torch.optim.Adafactor)
