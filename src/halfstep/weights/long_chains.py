"""Warn of a 16-bit tensor that a loop updates so often that the roundings add up.

No cast rule can mend this. A rule sees one call, and a running sum looks like a residual stream.
"""

import graphlib
from typing import Any

import torch

from halfstep import errors, internals
from halfstep.tensors import HALF, dtype_name

# By the start of a backward node's name. Through other nodes a value does not go on adding up.
_SUMS = ("AddBackward", "SubBackward", "AddcmulBackward", "ToCopyBackward")
_PRODUCTS = ("MulBackward", "DivBackward", "LerpBackward")
_EXACT = tuple(
    f"{name}Backward"
    for name in ("Where", "Clamp", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Neg")
)
# A gate near 1 is rounded the same way in every step. With this weight, a recurrence is reported
# from about 35 steps in bf16, and a sum from 256 terms, where each can be 5 to 10% off.
_GATE = 6
_FEWEST_NODES = 64


class LongChains:
    """Looks at the graphs of passes 1, 2, 4 and so on, and warns once."""

    def __init__(self) -> None:
        self._count, self._has_warned = 0, False

    def look(self, nodes: list[Any]) -> None:
        self._count += 1
        if self._has_warned or self._count & (self._count - 1) or len(nodes) < _FEWEST_NODES:
            return
        if (dtype := _dtype_of_a_long_chain(nodes)) is not None:
            self._has_warned = True
            errors.warn(
                f"{errors.ROUNDING}: a loop updates a {dtype_name(dtype)} tensor many times, as in "
                "`total = total + term` or `state = gate * state + term`, and rounds it each time. "
                "Small terms and gates near 1 are lost. Call `.float()` on its first value."
            )


def _dtype_of_a_long_chain(nodes: list[Any]) -> torch.dtype | None:
    """Long: each rounding can be off by half its dtype's epsilon, and those add up to 1."""
    sources = {node: [each for each, _ in node.next_functions] for node in nodes if _is_link(node)}
    rounded: dict[Any, float] = {}
    for node in graphlib.TopologicalSorter(sources).static_order():
        if node in sources:
            rounded[node] = max(rounded.get(each, 0.0) for each in sources[node])
            if (dtype := internals.gradient_dtype(node, 0)) in HALF:
                rounded[node] += _roundings(node, sources[node]) * torch.finfo(dtype).eps / 2
                if rounded[node] >= 1:
                    return dtype
    return None


def _is_link(node: Any) -> bool:
    """A product in fp32 is none, or every hand-written norm would be."""
    if (name := node.name()).startswith(_PRODUCTS):
        return internals.gradient_dtype(node, 0) in HALF
    return name.startswith(_SUMS + _EXACT)  # type: ignore[no-any-return]


def _roundings(node: Any, sources: list[Any]) -> int:
    """A gate is a product of activations. One with a constant may be with a mask, and exact."""
    computed = [each is not None and type(each) is not internals.AccumulateGrad for each in sources]
    if (name := node.name()).startswith(_PRODUCTS) and sum(computed) > 1:
        return _GATE
    return int(name.startswith((*_SUMS, "LerpBackward")))
