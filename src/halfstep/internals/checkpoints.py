"""Finding the stock checkpoints around a call."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import checkpoint

_C: Any = torch._C
COMPILED_CHECKPOINT = "tag_activation_checkpoint"  # the name under which it meets a function mode
# The node of a reentrant checkpoint, which calls its `run_function` and starts a backward of that.
ReentrantCheckpoint: Any = checkpoint.CheckpointFunction._backward_cls
_REENTRANT_CODE = checkpoint.CheckpointFunction.forward.__code__
# From torch 2.14 on, `checkpoint` and its form as a decorator share one body.
_BODY = inspect.unwrap(getattr(checkpoint, "_checkpoint_impl", checkpoint.checkpoint))
_NON_REENTRANT_CODE = _BODY.__code__


def may_be_in_checkpoint() -> bool:
    """A quick test: one kind hooks saved tensors, and the other is an `autograd.Function`."""
    return not torch.compiler.is_compiling() and (
        _C._autograd._top_saved_tensors_default_hooks(False) is not None
        or not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def checkpoint_replays() -> Iterator[tuple[Any, str]]:
    """Where each stock checkpoint around the caller keeps what it will replay, innermost first.

    Torch has no way to ask. This can go once a checkpoint restores torch function modes itself.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _REENTRANT_CODE:
            yield frame.f_locals["ctx"], "run_function"
        elif frame.f_code is _NON_REENTRANT_CODE:
            steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if steps is not None and "new_frame" in steps.f_locals:
                yield steps.f_locals["new_frame"], "recompute_fn"
        frame = frame.f_back
