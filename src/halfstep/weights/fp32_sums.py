"""Find the places in a backward graph where many gradients meet, and sum them in fp32.

Autograd adds what flows into a tensor in that tensor's dtype, and a bf16 sum of ones stops at 256.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.internals.nodes import running_backwards
from halfstep.internals.subclasses import backward_id
from halfstep.tensors import HALF

Edge = tuple[Any, int]  # a backward node, and one of its inputs or outputs

# One extra rounding is harmless, and a tied embedding would pay dearly to avoid it.
_MOST_USES_OF_A_WEIGHT = 2
# Above what a residual stream or a gate has, so that ordinary activations cost nothing.
_MOST_USES_OF_A_RESULT = 8
_HARMFUL_USES = {torch.bfloat16: 64, torch.float16: 512}  # from here on, a sum is percents off
_PARTS = ("SelectBackward", "SliceBackward")  # their terms seldom overlap


def reachable(
    roots: Iterable[Any], stops_at: Callable[[Any], bool] | None = None
) -> tuple[list[Any], list[Any]]:
    """The nodes that backward will reach, and each of them again for every feed after its first."""
    nodes, again = list(roots), []
    seen = set(nodes)
    for node in nodes if stops_at is None else filterfalse(stops_at, nodes):
        for earlier, _ in node.next_functions:
            if earlier in seen:
                again.append(earlier)
            elif earlier is not None:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes, again


def roots_of(outputs: object) -> Iterable[Any]:
    """The nodes of a tensor, or of the tensors in a tuple."""
    some = outputs if isinstance(outputs, tuple) else (outputs,)
    return dict.fromkeys(filter(None, (t.grad_fn for t in some if isinstance(t, Tensor))))


def graph_of(outputs: object, stops_at: Callable[[Any], bool] | None = None) -> list[Any]:
    return reachable(roots_of(outputs), stops_at)[0]


def running_roots() -> list[Any]:
    """Those of the backward passes that are under way."""
    return list(dict.fromkeys(root for some, _ in running_backwards() for root in some))


def leaves_of(loss: Tensor) -> tuple[set[Tensor], bool]:
    """Those that its graph shows, and whether they are all: a reentrant checkpoint hides some."""
    nodes = graph_of(loss)
    leaves = {node.variable for node in nodes if type(node) is internals.AccumulateGrad}
    return leaves, not any(type(node) is internals.ReentrantCheckpoint for node in nodes)


def feeds(nodes: Iterable[Any]) -> dict[Edge, list[Edge]]:
    """For each input that these nodes lead to, the outputs that feed it."""
    found: dict[Edge, list[Edge]] = defaultdict(list)
    for node in nodes:
        for output, edge in enumerate(node.next_functions):
            found[edge].append((node, output))
    return found


def widen_sums(
    nodes: list[Any], again: list[Any], widen_weight: Callable[[Tensor], bool], hooks: ExitStack
) -> None:
    """`widen_weight` says whether it gave a leaf an fp32 gradient. `hooks` undoes the rest."""
    crowded = {
        node
        for node, more in Counter(again).items()
        if more >= _MOST_USES_OF_A_WEIGHT
        and not (type(node) is internals.AccumulateGrad and widen_weight(node.variable))
        and more >= _MOST_USES_OF_A_RESULT
    }
    for (node, slot), sources in feeds(nodes).items() if crowded else ():
        is_crowded = node in crowded and len(sources) > _MOST_USES_OF_A_RESULT
        if is_crowded and internals.gradient_dtype(node, slot) in HALF:
            total = _WideSum(len(sources))
            hooks.enter_context(node.register_prehook(partial(total.flush, slot)))
            for source, output in sources:
                hooks.enter_context(source.register_hook(partial(total.divert, output)))


class PlainPasses:
    """Warns of long 16-bit sums in passes that no run has begun, and so nobody could widen."""

    def __init__(self) -> None:
        self._latest, self._count, self._has_warned = -1, 0, False
        self._crowded: set[int] = set()  # the ids of such weights in the latest pass

    def note(self, weight: Tensor, name: str) -> None:
        """From a 16-bit weight's hook. It looks at passes 1, 2, 4 and so on."""
        if self._has_warned:
            return
        if self._latest != backward_id():
            self._latest, self._count = backward_id(), self._count + 1
            self._crowded = set() if self._count & (self._count - 1) else _crowded_leaves()
        if id(weight) in self._crowded:
            self._has_warned = True
            errors.warn(
                f"This graph uses {name!r} many times. Outside run.backward(), torch adds up those "
                "gradients in 16 bits, which loses the later terms. Use run.backward(loss), or a "
                "'-mixed' precision."
            )


def _crowded_leaves() -> set[int]:
    found = set()
    for (node, _), sources in feeds(reachable(running_roots())[0]).items():
        if type(node) is internals.AccumulateGrad:
            uses = sum(not source.name().startswith(_PARTS) for source, _ in sources)
            if uses >= _HARMFUL_USES.get(internals.gradient_dtype(node, 0), math.inf):
                found.add(id(node.variable))
    return found


class _WideSum:
    """Diverts the gradients on their way to one tensor, and lets the last one carry their sum."""

    def __init__(self, terms: int) -> None:
        self._to_come = terms
        self._opened = False
        self._total: Tensor | None = None

    def divert(self, output: int, grads: tuple[Any, ...], _: object) -> tuple[Any, ...] | None:
        self._to_come -= 1
        grad = grads[output]
        if grad is None or grad.layout is not torch.strided:
            return None
        if not self._opened:  # goes through, because `flush` cannot add to an absent gradient
            self._opened = True
            return None
        self._total = grad.float() if self._total is None else self._total + grad
        carried = None
        if not self._to_come:
            carried, self._total = self._total.to(grad.dtype), None
        return (*grads[:output], carried, *grads[output + 1 :])

    def flush(self, slot: int, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """For when the last term turned out to be absent."""
        if self._total is None:
            return None
        whole, self._total = (self._total + grads[slot]).to(grads[slot].dtype), None
        return (*grads[:slot], whole, *grads[slot + 1 :])
