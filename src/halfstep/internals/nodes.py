"""Ask autograd about the nodes of the backward that is running."""

from collections.abc import Callable
from typing import Any

import torch


def will_accumulate(accumulator: Any) -> bool:
    """Whether the innermost backward will add to this leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(accumulator)  # type: ignore[attr-defined]
    except RuntimeError:  # `autograd.grad` is about to return that gradient
        return False


def hooks_of(register: Callable[..., Any]) -> list[Any]:
    """The Python hooks that a node has got by its `register_hook`, or by its `register_prehook`.

    A node does not show them, but they share one table, to which a new hook's handle leads.
    """
    handle = register(_do_nothing)
    table = handle.hooks_dict_ref()
    handle.remove()
    return list(table.values())


def _do_nothing(*_: object) -> None:
    pass
