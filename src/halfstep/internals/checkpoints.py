"""The private calls into `torch.utils.checkpoint`."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from halfstep.internals.assumptions import assumption, trial_leaf
from halfstep.internals.graphs import slots_of

_C: Any = torch._C
COMPILED_CHECKPOINT = "tag_activation_checkpoint"  # the name under which it meets a function mode
# The node of a reentrant checkpoint, which calls its `run_function` and starts a backward of that.
ReentrantCheckpoint: Any = checkpoint.CheckpointFunction._backward_cls

_GLOBALS = vars(checkpoint)
_REENTRANT_CODE = checkpoint.CheckpointFunction.forward.__code__
# From torch 2.14 on, `checkpoint` and its form as a decorator share one body.
_BODY = inspect.unwrap(_GLOBALS.get("_checkpoint_impl", checkpoint.checkpoint))
_NON_REENTRANT_CODE = _BODY.__code__
_Hooks = _GLOBALS.get("_checkpoint_internal_hook", torch.autograd.graph.saved_tensors_hooks)
_COLLECTOR = _GLOBALS["_recomputation_hook"].__name__


def may_be_in_checkpoint() -> bool:
    """A quick test: one kind hooks saved tensors, and the other is an `autograd.Function`."""
    return not torch.compiler.is_compiling() and (
        _C._autograd._top_saved_tensors_default_hooks(False) is not None
        or not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


@assumption("a function mode can tell that it runs in a checkpoint, eager or compiled")
def check_checkpoints_show() -> bool:
    """For a mode to call when it is made. It leaves out `checkpoint`, which loads the compiler."""
    signs = []

    def body(leaf: Any) -> Any:
        signs.append(may_be_in_checkpoint())
        return leaf.exp()

    checkpoint.CheckpointFunction.apply(body, False, trial_leaf())
    return signs == [True] and hasattr(torch.ops.higher_order, COMPILED_CHECKPOINT)


def checkpoint_replays() -> Iterator[tuple[Any, str]]:
    """Where each stock checkpoint around the caller keeps what it will replay, innermost first.

    Torch has no way to ask. This can go once a checkpoint restores torch function modes itself.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is _GLOBALS:
            _check_replays()
            if frame.f_code is _REENTRANT_CODE:
                yield frame.f_locals["ctx"], "run_function"
            elif frame.f_code is _NON_REENTRANT_CODE:
                steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
                if steps is not None and "new_frame" in steps.f_locals:
                    yield steps.f_locals["new_frame"], "recompute_fn"
        frame = frame.f_back


@assumption("the frames of a checkpoint lead to the function that it will replay")
def _check_replays() -> bool:
    replayed = []

    def replay(original: Callable[..., Any], *args: Any) -> Any:
        replayed.append(original)
        return original(*args)

    def body(x: Tensor) -> Tensor:
        for holder, name in checkpoint_replays():
            setattr(holder, name, functools.partial(replay, getattr(holder, name)))
        return x.exp()

    for reentrant in (True, False):
        options: Any = {"use_reentrant": reentrant, "preserve_rng_state": False}
        checkpoint.checkpoint(body, trial_leaf(), **options).sum().backward()
    return len(replayed) == 2


def replaying_checkpoint() -> Any:
    """The non-reentrant one whose replay gets what is saved now, if there is one."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or not getattr(hooks[0], "__qualname__", "").startswith(_COLLECTOR):
        return None
    return _free_variable(inspect.unwrap(hooks[0]), "target_frame_ref")()


def checkpointed_by(frame: Any) -> Any:
    """The function of such a checkpoint, or whatever has taken the place of its replay."""
    replay = inspect.unwrap(frame.recompute_fn)
    return _free_variable(replay, "fn") if isinstance(replay, types.FunctionType) else replay


def _free_variable(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def is_left_to_checkpoint(saved: Any) -> bool:
    """Whether a node holds this for a tensor that a non-reentrant checkpoint will make again."""
    return type(saved) is _GLOBALS["_Holder"]


def checkpoints_of(node: Any) -> list[Any]:
    """Those that will make its saved tensors again, each by a call of its `recompute_fn`."""
    _check_recomputed()
    slots = (each for each in slots_of(node) if is_left_to_checkpoint(getattr(each, "data", None)))
    return [inspect.getclosurevars(each.unpack_hook).nonlocals["frame"] for each in slots]


def recomputed_by(frame: Any) -> list[Tensor]:
    """What one of those has made, and backward has yet to use."""
    return [tensor for made in frame.recomputed.values() for tensor in made.values()]


@assumption("a node leads to its checkpoint, which shows what it has recomputed")
def _check_recomputed() -> bool:
    options: Any = {"use_reentrant": False, "preserve_rng_state": False}
    result = checkpoint.checkpoint(lambda x: x.exp().sin().cos(), trial_leaf(), **options)
    (frame,), before = checkpoints_of(result.grad_fn), []
    result.grad_fn.register_hook(lambda *_: before.extend(recomputed_by(frame)))
    result.sum().backward()
    return len(before) == 2 and callable(frame.recompute_fn)


def hooking_saved_tensors(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> AbstractContextManager[None]:
    """`saved_tensors_hooks` that a selective checkpoint does not take for the user's.

    Under those, torch 2.14 warns and 2.16 raises, unless told whether to pack its cache with them.
    """
    ours: Any = functools.partial(pack)
    ours._checkpoint_internal = True
    return _Hooks(ours, unpack)
