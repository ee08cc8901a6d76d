"""Keep a compiled checkpoint from drawing other random numbers in backward than in forward.

The compiler rewinds only the global generator, and only for operators that it sees and that say
they are random. Another library's attention with dropout does not say so. Its results are kept, as
the tape keeps them.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from halfstep.internals import traced_checkpoints as traced

# The last two decode weights, which must not be kept. Torch's other namespaces start with "_".
_REPEATABLE = ("aten", "prims", "halfstep", "higher_order", "bitsandbytes", "torchao")


def keep_hidden_draws(module: GraphModule) -> None:
    """For a graph that has just been traced."""
    for body in filter(None, map(traced.body_of, traced.nodes_within(module))):
        traced.inline_nested_regions(body)
        if any(map(_is_opaque, traced.nodes_within(body))):  # a policy costs the compiler's cache
            traced.keep_results(body, _may_differ)


def _is_opaque(node: Node) -> bool:
    """Whether it calls another library's operator, or Python code that has not been traced."""
    home = str(getattr(node.target, "__module__", ""))
    if node.op == "call_function" and home.startswith("torch._ops."):
        return _is_foreign(home.rpartition(".")[2])
    return traced.calls_untraced_code(node)


def _may_differ(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_generator = any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values()))
    return has_generator or _is_foreign(operator.namespace)


def _is_foreign(namespace: str) -> bool:
    return namespace not in _REPEATABLE and not namespace.startswith("_")
