"""The operation at which values stop being finite, forward or backward.

Finding it means reading every result, so that is done only once a pass has shown a symptom.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfstep import internals
from halfstep.diagnosis.samples import extremes, is_broken, is_readable
from halfstep.memory import storages
from halfstep.memory.program import flatten, traits_of

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # the left factor


class Origin(NamedTuple):
    """An operation whose result is not finite."""

    module: nn.Module | None  # None: the closure's own code
    operation: str
    backward: bool
    after: nn.Module | None  # the child that had last returned
    sources: tuple[nn.Module, ...]  # in backward, the modules that this gradient is for
    fresh: bool  # whether its operands were finite


class OriginTracker(internals.TorchDispatchMode):
    """Reads the result of every operation, and notes the module that ran it.

    Attributes:
        starts: The places where values stopped being finite.
        work: The multiply-adds of the matrix products in each module's own forward code.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.starts: set[tuple[Any, ...]] = set()
        self.work: Counter[nn.Module | None] = Counter()
        self._events: list[tuple[Origin, bool]] = []  # and whether the result is broken
        self._stack: list[nn.Module | None] = [None]
        self._owners: dict[Any, nn.Module | None] = {}
        self._returned: nn.Module | None = None
        self._spreading = False
        self._previous: tuple[int, str] = (0, "")

    def enter(self, module: nn.Module, inputs: Iterable[Tensor]) -> None:
        """Called before a module's forward."""
        self.claim(inputs)
        self._stack.append(module)
        self._returned, self._previous = None, (0, "")

    def leave(self, outputs: Iterable[Tensor]) -> None:
        """Called after a module's forward, even one that raised."""
        self.claim(outputs)
        self._returned, self._previous = self._stack.pop(), (0, "")

    def claim(self, tensors: Iterable[Tensor]) -> None:
        """The nodes behind these that have no owner yet were made by the current module."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._owners:
                self._owners[node] = self._stack[-1]
                nodes += [earlier for earlier, _ in node.next_functions]

    def finish(self) -> None:
        """Let go of the autograd graph."""
        self._owners.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        if traits.view or traits.uninitialised:
            return func(*args, **kwargs)
        with storages.unobserved():
            operands = _floating([*args, *kwargs.values()])
            before = _extremes(operands) if traits.writes and not traits.overwrites else None
        result = func(*args, **kwargs)
        with storages.unobserved():
            name = func.overloadpacket.__name__
            if not internals.in_backward():
                self.work[self._stack[-1]] += _multiply_adds(name, args, result)
            # In forward, the later results of an operation may be workspaces with unset bytes.
            results = _floating(flatten(result)[: None if internals.in_backward() else 1])
            is_cast = name == "_to_copy" and operands
            if is_cast and internals.storage_id(operands[0]) == self._previous[0]:
                name = self._previous[1]  # wide arithmetic overflows as it rounds the result
            low, high = _extremes(results)
            if not math.isfinite(low + high):
                given = before or _extremes(operands[bool(traits.writes) :])
                if not is_broken(given[1]):  # else it only spreads
                    self._note(name, is_broken(high), math.isfinite(given[0]))
                elif not self._spreading:
                    self._spreading = True  # from a weight or a buffer, if nothing came before
                    self._note(name, True, False)
            if results:
                self._previous = internals.storage_id(results[0]), name
        return result

    def _note(self, name: str, broken: bool, fresh: bool) -> None:
        node = internals.running_node() if len(self._stack) == 1 else None
        if node is None:
            origin = Origin(
                self._stack[-1], name.strip("_"), internals.in_backward(), self._returned, (), fresh
            )
        else:
            owners = (self._owners.get(earlier) for earlier, _ in node.next_functions)
            sources = tuple(owner for owner in owners if owner is not None)
            name = node.name().rpartition(":")[2].rstrip("0123456789")
            origin = Origin(self._owners.get(node), name, True, None, sources, fresh)
        if fresh or broken:
            self.starts.add(origin[:3])
            self._events.append((origin, broken))

    def origin(
        self, *, backward: bool, harmless: Container[Any] = (), masks: bool = True
    ) -> Origin | None:
        """The first start of NaN or +inf, or the -inf that led to it.

        Masks overflow to -inf all the time, so that counts only for want of another cause, and
        only with `masks`.
        """
        negative = None
        for origin, broken in self._events:
            if origin.backward != backward or origin[:3] in harmless:
                continue
            if broken:
                return origin if origin.fresh else negative or origin
            if backward:
                return origin
            negative = origin
        return negative if masks else None


def _floating(values: Iterable[Any]) -> list[Tensor]:
    return [v for v in flatten(list(values)) if is_readable(v) and v.is_floating_point()]


def _extremes(tensors: list[Tensor]) -> tuple[float, float]:
    found = [extremes(tensor) for tensor in tensors] or [(0.0, 0.0)]
    if any(math.isnan(high) for _, high in found):
        return math.nan, math.nan
    return min(low for low, _ in found), max(high for _, high in found)


def _multiply_adds(name: str, args: Any, result: Any) -> int:
    if name in _PRODUCTS:
        return result.numel() * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        transposed = args[6]
        return (args[0] if transposed else result).numel() * math.prod(args[1].shape[1:])
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        return 2 * args[0].numel() * args[1].shape[-2]
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        matrices = [w for w in _floating(args[1:3] if name[0] == "m" else args[1]) if w.ndim == 2]
        return math.prod(args[0].shape[:-1]) * sum(matrix.numel() for matrix in matrices)
    return 0
