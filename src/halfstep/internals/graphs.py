"""The private calls into autograd: its engine, its nodes and its hooks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
AccumulateGrad: Any = _C._functions.AccumulateGrad


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and _C._current_graph_task_id() != -1


def graph_is_retained() -> bool:
    """Whether the backward that is running leaves its graph for another."""
    return _C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """The backward node that is being evaluated, or None."""
    return _C._current_autograd_node()


def creation_order(node: Any) -> int:
    return node._sequence_nr()


def gradient_dtype(node: Any, slot: int) -> torch.dtype:
    """The dtype in which autograd sums what flows into one input of a backward node."""
    return node._input_metadata[slot].dtype


def saved_by(node: Any) -> Iterator[Any]:
    """What a backward node holds, as it holds it: no unpack hook is run."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                found = getattr(node, name)
            except RuntimeError:  # already freed, which backward will report
                continue
            for saved in found if isinstance(found, tuple) else (found,):
                yield getattr(saved, "data", None)


def can_hook_saved_tensors() -> bool:
    return not torch.compiler.is_compiling() and _C._autograd._saved_tensors_hooks_is_enabled()


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack hooks in force. Only the innermost pair is ever called."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def gradient_hook_table(tensor: Tensor) -> dict[int, Any]:
    """The live one, which autograd reads at each call."""
    return tensor._backward_hooks or {}


def accumulation_hook_table(tensor: Tensor) -> dict[int, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def untransformed_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the Python that serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply
