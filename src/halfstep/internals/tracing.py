"""The private calls into torch.compile, torch.func and torch.jit."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from halfstep.internals.assumptions import broken

_C: Any = torch._C
_LEGACY_VMAP = _C.DispatchKeySet(_C._dispatch_key_parse("VmapMode"))


def never_compiled(method: Any) -> Any:
    """Keeps torch.compile out of a function, and all it calls, where a graph has broken around it.

    Unlike `torch.compiler.disable` this costs nothing for each call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
    return method


def while_tracing(function: Any) -> Any:
    """Has torch.compile call it once, as it traces, and take the result for a constant.

    This is `torch.compiler.assume_constant_result`, which would import the compiler.
    """
    function._dynamo_marked_constant = True
    return function


def uncompiled() -> AbstractContextManager[object]:
    """Has compiled code run eagerly, without importing the compiler if nobody has."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or inside_compiled(module) is not module


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters["stats"]["unique_graphs"])


def inside_compiled(module: nn.Module) -> nn.Module:
    """What `torch.compile(module)` has wrapped, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    if inner is None and type(module).__qualname__ == "OptimizedModule":
        raise broken("a compiled module holds the original as `_orig_mod`")
    return module if inner is None else inner


def script_builtins() -> dict[int, str]:
    """The live table of the operator that TorchScript calls for a function, by its id."""
    return torch.jit._builtins._get_builtin_table()


def is_transforming() -> bool:
    """Whether torch.compile or torch.func is tracing, where shapes cannot depend on data."""
    return torch.compiler.is_compiling() or _C._are_functorch_transforms_active()


def needs_stock_operations() -> bool:
    """Whether something is tracing, or forward-mode derivatives are being taken."""
    return is_transforming() or torch.autograd.forward_ad._current_level >= 0 or _C._is_tracing()


def compiler_takes_operators() -> bool:
    """Whether torch.compile is tracing, and nothing else that needs stock operations.

    An exported program must load without halfstep.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        and not _is_exporting()
        and not _C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


@while_tracing
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced, it is always true in some releases


@contextmanager
def outside_vmap() -> Iterator[None]:
    """For work that is the same for a whole batch of gradients, random operations included."""
    with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(_LEGACY_VMAP):
        yield
