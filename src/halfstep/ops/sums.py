"""Let an operation's backward add a weight's gradient straight into `.grad`.

Autograd would have it make a tensor as large as the weight, cast that, and add it. Going round
autograd is right only if autograd would do nothing else with that tensor. This file checks the way
from the operation to the parameter, and the run whose backward it is checks the parameter. The
operation then returns None, so the parameter's node still runs, and DDP's reducer with it.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals import nodes
from halfstep.kernels import Kernels
from halfstep.ops import operators

LEAST = 1 << 18  # elements of a weight; fewer do not repay the checks
LARGE_ON_DEVICE = 1 << 24  # elements; up to here an accelerator's work is too short to hide Python
_TILE_ON_CPU = 1 << 20
_TRANSPOSES = ("TBackward0", "TransposeBackward0", "PermuteBackward0")
# Their hooks count bytes, or keep other runs out. None needs to see a weight's gradient.
_HARMLESS = ("halfstep.memory.", "halfstep.stepping.", "halfstep.weights.")
_SUMMED = "halfstep.summed"


class _Owner(Protocol):
    """The side of `weights.gradients.Gradients` that operations use."""

    def is_open(self, tensor: Tensor) -> bool: ...
    def sum_in_fp32(self, tensor: Tensor, start: bool) -> Tensor | None: ...
    def sum_in_24_bits(self, tensor: Tensor) -> tuple[Tensor, Tensor] | None: ...
    def sum_in_16_bits(self, tensor: Tensor) -> Tensor | None: ...
    def begin_sum(self, tensor: Tensor, term: Tensor) -> bool: ...


class Split(NamedTuple):
    """A 24-bit sum, as in `kernels.formats`. Both tensors must be written equally often."""

    high: Tensor
    low: Tensor


class Sum:
    """Where one operand's gradient goes. This one leaves it to autograd.

    Tensors are shaped like the operand. Whoever is given one must add their whole term to it.
    """

    def in_fp32(self, *, start: bool = False) -> Tensor | None:
        """The sum, if it has to be in fp32 for this term, or if `start` asks for that."""
        return None

    def in_24_bits(self) -> Split | None:
        """Ask this first: compact state may keep the sum so, where others need fp32."""
        return None

    def in_any_dtype(self) -> Tensor | None:
        """The sum, for a term that is complete before it is added."""
        return None

    def hand_over(self, grad: Tensor) -> Tensor | None:
        """Takes a term that nothing else refers to, and gives what backward must return.

        A first term becomes `.grad` at once, where the rows of a tied embedding can join it.
        """
        return grad


class _OpenSum(Sum):
    """A parameter's `.grad`."""

    def __init__(self, owner: _Owner, node: Any, leaf: Tensor, transposed: bool) -> None:
        self._owner, self._node, self._leaf, self._transposed = owner, node, leaf, transposed

    def in_fp32(self, *, start: bool = False) -> Tensor | None:
        return self._given(self._owner.sum_in_fp32(self._leaf, start))

    def in_24_bits(self) -> Split | None:
        parts = self._owner.sum_in_24_bits(self._leaf)
        return None if parts is None else Split._make(map(self._given, parts))

    def in_any_dtype(self) -> Tensor | None:
        total = self.in_fp32()
        return self._given(self._owner.sum_in_16_bits(self._leaf)) if total is None else total

    def hand_over(self, grad: Tensor) -> Tensor | None:
        if not self._owner.begin_sum(self._leaf, grad.t() if self._transposed else grad):
            return grad
        self._given(grad)
        return None

    def _given(self, total: Tensor | None) -> Tensor | None:
        if total is None:
            return None
        self._node.metadata.setdefault(_SUMMED, set()).add(self._leaf)
        return total.t() if self._transposed else total


def summed_by(node: Any) -> set[Tensor]:
    """The parameters to whose `.grad` a backward node has added by itself."""
    return node.metadata.get(_SUMMED, set())


def tile(weight: Tensor) -> int:
    """How many elements of a gradient torch's own product makes at once."""
    return _TILE_ON_CPU if weight.is_cpu else LARGE_ON_DEVICE


def source_of(weight: Tensor) -> Tensor | None:
    """For `find`: a matrix as the model has passed it, if it may be a parameter or its view."""
    if weight.requires_grad and weight.ndim == 2 and weight.numel() >= LEAST:
        return weight if internals.view_base(weight).is_leaf else None
    return None


def find(ctx: Any, index: int, source: Tensor | None) -> Sum:
    """In the backward of `ctx`, for its tensor at `index`: `source`, or our cast or `t()` of it."""
    owner: Any = None if source is None else internals.backward_owner()
    if source is None or owner is None or torch.is_grad_enabled():
        return Sum()
    if internals.running_node() is not ctx:  # the compiler is tracing backward
        return Sum()
    way = [ctx.next_functions[index][0]]
    while way[-1] is not None and way[-1].name() in (*_TRANSPOSES, "ToCopyBackward0"):
        way.append(way[-1].next_functions[0][0])
    if type(way[-1]) is not internals.AccumulateGrad:
        return Sum()
    leaf = way[-1].variable
    if not (source is leaf or _is_unwatched_transpose(source, leaf, way)):
        return Sum()
    if not (owner.is_open(leaf) and nodes.will_accumulate(way[-1])) or _has_hooks(ctx, way):
        return Sum()
    return _OpenSum(owner, ctx, leaf, sum(node.name() in _TRANSPOSES for node in way) % 2 == 1)


def _is_unwatched_transpose(view: Tensor, leaf: Tensor, way: list[Any]) -> bool:
    """The model has made this view, so it may have asked for the view's own gradient."""
    if len(way) < 2 or view.grad_fn is not way[-2] or view.stride() != leaf.stride()[::-1]:
        return False
    watched = view.retains_grad or internals.gradient_hook_table(view)
    return view.shape == leaf.shape[::-1] and not watched


def _has_hooks(ctx: Any, way: list[Any]) -> bool:
    registers = (each for node in way for each in (node.register_prehook, node.register_hook))
    hooks = (hook for each in (ctx.register_hook, *registers) for hook in nodes.hooks_of(each))
    return not all(nodes.home_of(hook).startswith(_HARMLESS) for hook in hooks)


class Adder(NamedTuple):
    """Whose product goes into a sum. Torch's is rounded to 16 bits first, and ours is not."""

    kernel: Any = None  # the module of `Kernels.operation("linear")`, or None for torch's
    paired: bool = False  # whether the kernel multiplies in native bf16

    def scratch(self, weight: Tensor) -> int:
        """The most bytes of a tile. A CPU widens it to add it."""
        size = min(weight.numel(), tile(weight)) * (6 if weight.is_cpu else 2)
        return size if self.kernel is None else 0


def add_product(into: Tensor | Split, d_out: Tensor, input: Tensor, adder: Adder) -> None:
    """`into += d_out.T @ input`, in fp32 and with no graph. All but the last dimension are rows."""
    total, low = into if isinstance(into, Split) else (into, None)
    if total.shape != (d_out.shape[-1], input.shape[-1]):
        raise RuntimeError(
            f"A gradient of shape {[d_out.shape[-1], input.shape[-1]]} does not fit its weight, "
            f"which is {list(total.shape)}. Do not assign to `.data` between forward and backward."
        )
    if not (total.numel() and d_out.numel()):
        return
    if total.stride(1) != 1:
        total, low, d_out, input = total.t(), None if low is None else low.t(), input, d_out
    if adder.kernel is not None:
        operators.call("linear_add", adder.kernel.add, total, low, d_out, input, adder.paired)
        return
    slopes, features = d_out.reshape(-1, len(total)).t(), input.reshape(-1, total.shape[1])
    if features.dtype is torch.float32 and low is None:
        total.addmm_(slopes, features)
        return
    rows = max(1, tile(total) // total.shape[1])
    for part in (slice(first, first + rows) for first in range(0, len(total), rows)):
        if low is None:
            total[part].add_(slopes[part] @ features)
        else:
            add_term = Kernels().operation("linear").add_term
            operators.call(
                "linear_add_term", add_term, total[part], low[part], slopes[part] @ features
            )
