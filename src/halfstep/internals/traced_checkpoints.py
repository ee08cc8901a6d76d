"""Read a graph that torch.compile has just traced, and choose what its checkpoints recompute."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from halfstep.internals.checkpoints import COMPILED_CHECKPOINT
from halfstep.internals.tracing import NESTED_REGION

_KNOWN = ("torch", "_operator", "builtins", "math", "halfstep")
_POLICY = "_checkpoint_context_fn"


def nodes_within(module: GraphModule) -> Iterator[Node]:
    """With those of the graphs within it."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def calls_untraced_code(node: Node) -> bool:
    """Whether its target is somebody's Python function, as `allow_in_graph` leaves it."""
    home = str(getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return node.op == "call_function" and home not in _KNOWN


def differentiates(node: Node) -> bool:
    """Whether it runs a backward pass within the graph, as `torch.func.grad` does."""
    return node.target in (torch.autograd.grad, torch._functorch.eager_transforms._autograd_grad)


def body_of(node: Node) -> GraphModule | None:
    """What it recomputes, if it is a checkpoint."""
    if getattr(node.target, "__name__", "") != COMPILED_CHECKPOINT:
        return None
    return getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr,arg-type]


def undo_checkpoint(node: Node) -> None:
    """Make it a plain call of its body."""
    node.target, node.kwargs = torch.ops.higher_order.wrap, {}
    node.graph.owning_module.recompile()  # type: ignore[union-attr]


def inline_nested_regions(body: GraphModule) -> None:
    """Make each `nested_compile_region` a plain call, so that the compiler sees its operations."""
    for node in nodes_within(body):
        if node.op == "call_function" and getattr(node.target, "__name__", "") == NESTED_REGION:
            graph, _, *operands = node.args
            node.args = graph, *operands
            undo_checkpoint(node)


def keep_results(body: GraphModule, is_kept: Callable[..., bool]) -> None:
    """Of the operators for which `is_kept(operator, args, kwargs)`, unless it has a policy."""

    def policy(context: object, operator: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        kept = is_kept(operator, args, kwargs)
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy, True)
    body.meta.setdefault(_POLICY, contexts)
