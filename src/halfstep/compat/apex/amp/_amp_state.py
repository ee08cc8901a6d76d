"""amp's process-wide state, under the names that programs use, and each thread's off switch."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from halfstep.compat._imports import not_provided

_MADE_LATER = ("handle", "loss_scalers", "max_loss_scale", "min_loss_scale", "opt_properties")


class AmpState:
    """amp's state. Attributes without a default are absent at first; programs test that."""

    handle: Any
    loss_scalers: list[Any]
    opt_properties: Any
    min_loss_scale: float | None
    max_loss_scale: float

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1
        self.memory: Any = None  # what `halfstep run --memory` has put on the models

    def __getattr__(self, name: str) -> Any:
        if name in _MADE_LATER:
            level = " with opt_level='O1'" if name == "handle" else ""
            raise AttributeError(f"amp has no {name!r} yet. Call amp.initialize{level} first.")
        raise AttributeError(not_provided(f"apex.amp._amp_state.{name}"))


_amp_state = AmpState()


class _Thread(threading.local):
    """Whether `disable_casts` has suspended O1's casts in the current thread."""

    suspended = False


this_thread = _Thread()


@contextmanager
def disable_casts() -> Iterator[None]:
    """Run plain torch in this thread. It nests, and does nothing where no casts are on."""
    before, this_thread.suspended = this_thread.suspended, True
    try:
        yield
    finally:
        this_thread.suspended = before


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
        "apex.amp is deprecated; halfstep replaces it here. The native form is "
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
