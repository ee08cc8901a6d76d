"""Read off a graph of torch.compile the inputs that it writes to and that a checkpoint reads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from halfstep.internals.storages import storage_id
from halfstep.internals.traced_checkpoints import body_of, nodes_within

_NORMS = ("batch_norm", "instance_norm")  # no schema says that they update their statistics
_UPDATES_AT = 5  # the position of the flag that says whether they do


class Overwritten(NamedTuple):
    """A storage that comes into a graph, and is written to there."""

    inputs: list[Node]  # that view it
    checkpoints: list[Node]  # that read it

    @property
    def is_simple(self) -> bool:
        """Whether it is one tensor, which no gradient passes through."""
        return len(self.inputs) == 1 and _value(self.inputs[0]).is_leaf


def overwritten_inputs(module: GraphModule) -> list[Overwritten]:
    """Those that a checkpoint reads."""
    written: set[int | None] = set()
    readers: dict[int | None, list[Node]] = defaultdict(list)
    for node in nodes_within(module):
        written.update(map(_storage, _written_by(node)))
        if (body := body_of(node)) is not None:
            for storage in {_storage(x) for inner in nodes_within(body) for x in _read_by(inner)}:
                readers[storage].append(node)
    inputs: dict[int | None, list[Node]] = defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if (storage := _storage(node)) is not None and storage in written and storage in readers:
            inputs[storage].append(node)
    return [Overwritten(nodes, readers[storage]) for storage, nodes in inputs.items()]


def _value(node: Any) -> Any:
    """The tensor that stood in for its result while tracing, if that is a plain one."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if type(value) is FakeTensor and value.layout is torch.strided else None


def _storage(node: Any) -> int | None:
    return None if (value := _value(node)) is None else storage_id(value)


def _written_by(node: Node) -> Iterator[Any]:
    """Most writes show in a version. Those to lists, and to more than a first operand, do not."""
    if (value := _value(node)) is not None and value._version:
        yield node
    yield from _statistics(node)
    packet = getattr(torch.ops.aten, getattr(node.target, "__name__", ""), None)
    if node.op == "call_function" and isinstance(packet, torch._ops.OpOverloadPacket):
        schemas = (schema.arguments for schema in packet._schemas.values())
        for given, *declared in zip(node.args, *schemas, strict=False):
            if all(each.alias_info and each.alias_info.is_write for each in declared):
                yield from tree_leaves(given)


def _statistics(node: Node) -> Iterator[Node]:
    """The running ones that it updates."""
    flags = [*node.args[_UPDATES_AT:][:1], *map(node.kwargs.get, ("training", "use_input_stats"))]
    if getattr(node.target, "__name__", "").endswith(_NORMS) and any(flags):
        for operand in node.all_input_nodes[1:]:
            value = _value(operand)
            if not (value is None or value.requires_grad or isinstance(value, torch.nn.Parameter)):
                yield operand


def _read_by(node: Node) -> set[Node]:
    """Without what it only keeps up to date, as BatchNorm does its count and its statistics."""
    is_statement = node.op == "call_method" and str(node.target).endswith("_") and not node.users
    return set(node.all_input_nodes[is_statement:]).difference(_statistics(node))
