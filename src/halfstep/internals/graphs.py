"""The private calls into autograd: its engine, its nodes and its hooks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.internals.assumptions import assumption, trial_leaf
from halfstep.internals.tracing import is_transforming, while_tracing

_C: Any = torch._C
AccumulateGrad: Any = _C._functions.AccumulateGrad


def node_types(operation: str) -> list[type]:
    """Of the backward nodes of one of torch's operations, such as "Unfold", and of its copy."""
    first = getattr(_C._functions, f"{operation}Backward0")
    return [first, *filter(None, [getattr(_C._functions, f"{first.__name__}_copy", None)])]


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and _C._current_graph_task_id() != -1


def traced_in_backward() -> bool:
    """Whether torch.compile traces this within a backward pass. No guard holds that."""
    return torch.compiler.is_compiling() and _engine_runs()


@while_tracing
def _engine_runs() -> bool:
    return _C._current_graph_task_id() != -1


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


def next_creation_order() -> int:
    """That of the next node which this thread makes."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def gradient_dtype(node: Any, slot: int) -> torch.dtype:
    """The dtype in which autograd sums what flows into one input of a backward node."""
    return node._input_metadata[slot].dtype


def saved_by(node: Any) -> Iterator[Any]:
    """What a backward node holds, as it holds it: no unpack hook is run."""
    return (getattr(saved, "data", None) for saved in slots_of(node))


def argument_of(node: Any, name: str) -> Any:
    """Of the operation that made a backward node, or None. A tensor's unpack hook is run."""
    value = getattr(node, f"_saved_{name}", None)
    is_negative = type(value) is int and value >= 1 << 63  # torch shows it without its sign
    return value - (1 << 64) if is_negative else value  # type: ignore[operator]


def slots_of(node: Any) -> Iterator[Any]:
    """Autograd's record of each tensor that a backward node has saved."""
    _check_saved()
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                found = getattr(node, name)
            except RuntimeError:  # already freed, which backward will report
                continue
            yield from found if isinstance(found, tuple) else (found,)


@assumption("a backward node shows what it holds as `_raw_saved_*.data`")
def _check_saved() -> bool:
    leaf = trial_leaf()
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", lambda _: leaf):
        hooked = leaf.sin()
    (plain,) = saved_by(leaf.sin().grad_fn)
    return plain.data_ptr() == leaf.data_ptr() and list(saved_by(hooked.grad_fn)) == ["packed"]


def can_hook_saved_tensors() -> bool:
    """`vmap` allows such hooks, but hides the storages that ours look at."""
    return not is_transforming() and _C._autograd._saved_tensors_hooks_is_enabled()


@while_tracing
def graph_may_hook() -> bool:
    """Whether what is being compiled may hold a checkpoint. `torch.func.grad` forbids that."""
    return _C._autograd._saved_tensors_hooks_is_enabled()


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack hooks in force. Only the innermost pair is ever called."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def replace_unpack_hook(unpack: Callable[[Any], Tensor]) -> None:
    """In the innermost pair, for what is saved from now on. Its own context still ends it."""
    pack, _ = _C._autograd._top_saved_tensors_default_hooks(False)
    _C._autograd._pop_saved_tensors_default_hooks()
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def gradient_hook_table(tensor: Tensor) -> dict[int, Any]:
    """The live one, which autograd reads at each call."""
    _check_hooks_are_listed()
    return tensor._backward_hooks or {}


@assumption("a tensor lists its hooks in `_backward_hooks`")
def _check_hooks_are_listed() -> bool:
    """No backward: this runs in `prepare`, and a process cannot fork after one on a GPU."""
    leaf = trial_leaf()
    leaf.register_hook(torch.neg)
    return list(gradient_hook_table(leaf).values()) == [torch.neg]


def accumulation_hook_table(tensor: Tensor) -> dict[int, Any]:
    _check_tables_are_live()
    return tensor._post_accumulate_grad_hooks or {}


@assumption("autograd reads a tensor's tables of hooks at each call")
def _check_tables_are_live() -> bool:
    leaf, called = trial_leaf(), list[Tensor]()
    leaf.register_hook(lambda _: None)
    leaf.register_post_accumulate_grad_hook(lambda _: None)
    for table in (gradient_hook_table(leaf), accumulation_hook_table(leaf)):
        table.update(dict.fromkeys(table, called.append))
    leaf.sum().backward()
    return len(called) == 2


def untransformed_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the Python that serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply
