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
from halfstep.internals.nodes import hooks_of, running_backwards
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
            others = hooks_of(node.register_prehook)  # a checkpoint's graph is shown twice
            if any(isinstance(each, _WideSum) and each.slot == slot for each in others):
                continue
            hooks.enter_context(node.register_prehook(total := _WideSum(slot, len(sources))))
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


@internals.outside_graphs
def _crowded_leaves() -> set[int]:
    found = set()
    for (node, _), sources in feeds(reachable(running_roots())[0]).items():
        if type(node) is internals.AccumulateGrad:
            uses = sum(not source.name().startswith(_PARTS) for source, _ in sources)
            if uses >= _HARMFUL_USES.get(internals.gradient_dtype(node, 0), math.inf):
                found.add(id(node.variable))
    return found


class _WideSum:
    """Diverts the gradients on their way to one tensor, and lets the last one carry their sum.

    The last may be absent, and a hook cannot replace an absent gradient. So the first goes through,
    and the sum is then added to that, before the tensor's own hooks get it.
    """

    def __init__(self, slot: int, terms: int) -> None:
        self.slot, self._to_come = slot, terms
        self._first: Tensor | None = None
        self._total: Tensor | None = None

    def divert(self, output: int, grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        grad = grads[output]
        if grad is not None and grad.layout is torch.strided:
            if self._first is None:
                grad = self._first = grad.clone()  # other edges may share the original
            else:
                self._total = grad.float() if self._total is None else self._total + grad
                grad = None
        self._to_come -= 1
        if not self._to_come:
            first, self._first = self._first, None
            if first is not None and self._total is not None:
                if grad is None and grads[output] is not None:
                    grad, self._total = self._total.to(first.dtype), None
                elif internals.holders_of(first):
                    first.add_(self._total)
                    self._total = None
        return (*grads[:output], grad, *grads[output + 1 :])

    def __call__(self, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The last resort, where torch has added the first to a sparse term or to a root's."""
        if self._total is None:
            return None
        slot, total, self._total = self.slot, self._total, None
        return (*grads[:slot], (total + grads[slot]).to(grads[slot].dtype), *grads[slot + 1 :])
