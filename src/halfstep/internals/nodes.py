"""Ask autograd about the nodes of the backward that is running."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.autograd import graph

from halfstep.internals.assumptions import assumption, trial_leaf


def will_accumulate(accumulator: Any) -> bool:
    """Whether the innermost backward will add to this leaf's `.grad`."""
    _check_answers()
    try:
        return torch._C._will_engine_execute_node(accumulator)  # type: ignore[attr-defined]
    except RuntimeError:  # `autograd.grad` is about to return that gradient
        return False


def hooks_of(register: Callable[..., Any]) -> list[Any]:
    """The Python hooks that a node has got by its `register_hook`, or by its `register_prehook`.

    A node does not show them, but they share one table, to which a new hook's handle leads.
    """
    _check_one_table()
    handle = register(_do_nothing)
    table = handle.hooks_dict_ref()
    handle.remove()
    return list(table.values())


def home_of(hook: object) -> str:
    """The name of the module in which a hook was written."""
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", ""))


def register_first(node: Any, hook: Callable[..., Any]) -> Any:
    """`node.register_hook`, for a hook that must run before those that it has."""
    _check_one_table()
    handle = node.register_hook(hook)
    table = handle.hooks_dict_ref()
    for key in list(table)[:-1]:  # autograd goes by the order of insertion
        table[key] = table.pop(key)
    return handle


def running_backwards() -> list[tuple[list[Any], tuple[Any, ...]]]:
    """The root nodes and the `inputs` of each. A device's nodes run on another thread than it."""
    _check_backwards_show()
    # No variable may hold this very frame: it would keep all its callers' tensors alive.
    return [call for top in sys._current_frames().values() for call in _backwards_from(top)]


def _backwards_from(frame: FrameType | None) -> Iterator[tuple[list[Any], tuple[Any, ...]]]:
    code = graph._engine_run_backward.__code__
    while frame is not None:  # `traceback.walk_stack` works out line numbers, which is slow
        if frame.f_code is code:
            outputs, args = frame.f_locals["t_outputs"], frame.f_locals["args"]
            yield list(map(graph._get_grad_fn_or_grad_acc, outputs)), args[3]
        frame = frame.f_back


class _NotingTable(OrderedDict[int, Any]):
    """A tensor's table of hooks, which lists in `homes` where each was written."""

    def __init__(self) -> None:
        self.homes: dict[int, str] = {}

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook)
        self.homes[key] = home_of(hook)

    def __delitem__(self, key: int) -> None:
        super().__delitem__(key)
        del self.homes[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """As a part of a hook's handle."""
        kept = [pair for pair in self.items() if not hasattr(pair[1], "__torch_unserializable__")]
        return OrderedDict, (kept,)


def homes_of_new_hooks(result: Any) -> dict[int, str]:
    """A live table, for an operation's result that has no hooks yet. It keeps nothing alive."""
    table = result._backward_hooks = _NotingTable()
    result.grad_fn._register_hook_dict(result)
    return table.homes


def _do_nothing(*_: object) -> None:
    pass


@assumption("the engine says that a leaf's node will run only if it adds to `.grad`")
def _check_answers() -> bool:
    leaf, other, answers = trial_leaf(), trial_leaf(), []
    node, loss = torch.autograd.graph.get_gradient_edge(leaf).node, (leaf * other).sum()
    loss.register_hook(lambda _: answers.append(will_accumulate(node)))
    for wanted in (leaf, other):
        torch.autograd.grad(loss, wanted, retain_graph=True)
        loss.backward(inputs=wanted, retain_graph=True)
    return answers == [False, True, False, False]


@assumption("a backward's roots and inputs are arguments of `_engine_run_backward`")
def _check_backwards_show() -> bool:
    leaf, found = trial_leaf(), list[Any]()
    (loss := leaf.sum()).register_hook(lambda _: found.extend(running_backwards()))
    torch.autograd.grad(loss, leaf)
    return any(roots == [loss.grad_fn] and inputs[0] is leaf for roots, inputs in found)


@assumption("a node's Python hooks share one table")
def _check_one_table() -> bool:
    node = torch.autograd.graph.get_gradient_edge(trial_leaf()).node
    registers = node.register_prehook, node.register_hook
    return all(each(print) and hooks_of(each) == [print] for each in registers)
