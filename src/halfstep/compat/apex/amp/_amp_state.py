"""apex's process-wide state, under the names that programs read and assign."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from halfstep.compat._imports import not_provided, refusal

__getattr__ = refusal(__name__)

_MADE_LATER = ("handle", "loss_scalers", "max_loss_scale", "min_loss_scale", "opt_properties")


class AmpState:
    """The attributes without a default are absent until amp is initialised; programs test that."""

    handle: Any
    loss_scalers: list[Any]
    opt_properties: Any
    min_loss_scale: float | None
    max_loss_scale: float

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1

    def __getattr__(self, name: str) -> Any:
        if name in _MADE_LATER:
            level = " with opt_level='O1'" if name == "handle" else ""
            raise AttributeError(f"amp has no {name!r} yet. Call amp.initialize{level} first.")
        raise AttributeError(not_provided(f"apex.amp._amp_state.{name}"))


_amp_state = AmpState()


def maybe_print(msg: str, rank0: bool = False) -> None:
    elsewhere = rank0 and dist.is_available() and dist.is_initialized() and dist.get_rank() != 0
    if _amp_state.verbosity > 0 and not elsewhere:
        print(msg)


def warn_or_err(msg: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(msg)
    print(f"Warning:  {msg}")


def warn_deprecated() -> None:
    warnings.warn(
        "apex.amp is deprecated; halfstep is standing in for it. The native form is "
        "halfstep.prepare(model, optimizer).",
        FutureWarning,
        stacklevel=3,
    )


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer steps, whose gradients are the ones to clip."""
    stash = getattr(optimizer, "_amp_stash", None)
    if stash is not None and stash.with_masters:
        stash.catch_up()
    for group in optimizer.param_groups:
        yield from group["params"]
