"""The linear layer whose result is deferred, and the two ways in which its gradients are made.

Usually its backward gets a deferred gradient, and computes the logits once more to evaluate that. A
summed loss can spare this product: it makes the layer's gradients `Ahead`, while it has each tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from halfstep import internals
from halfstep.devices.tiles import rows_in_a_tile
from halfstep.internals import subclasses
from halfstep.kernels import linear as definition
from halfstep.kernels.pages import in_huge_pages
from halfstep.ops import sums
from halfstep.ops.deferred.expressions import (
    Borrowed,
    Expression,
    Mapped,
    Product,
    Rows,
    Selected,
    Tile,
    plainly,
    put,
    requests,
    take,
    tiles,
    unchanged,
    working_bytes,
)
from halfstep.ops.deferred.tensor import Deferred, expression_of, real, rows_of
from halfstep.ops.linear import save_operands, saved_operands


class Arithmetic(NamedTuple):
    """What the policy gives a head."""

    linear: Callable[..., Tensor]  # `F.linear`, as the policy runs it
    add_product: Callable[[Tensor, Tensor, Tensor], None]  # `total += first.T @ second`
    loss_kernel: Any  # on a CPU, the module of `Kernels.operation("cross_entropy")`
    note_whole: Callable[[str], None]  # is told which call needed all the logits at once


class Ticket(NamedTuple):
    """Says that a gradient is the one that `loss` foresaw, times `slope`.

    Calls from Python take it away, and so does a tensor's hook that returns another gradient. In
    a node's hook, TorchScript, `vmap` or an inner backward look like autograd, but add to `steps`.
    """

    loss: object
    task: int  # the backward pass in which that holds
    slope: Tensor
    steps: int = 0  # the arithmetic operations that it has been through

    def after(self, steps: int) -> "Ticket":
        return self._replace(steps=self.steps + steps)


class _Gradients:
    """Of a head's input, weight and bias, added up over tiles in fp32."""

    def __init__(self, head: "_Head", input: Any, weight: Any, total: Tensor | None = None) -> None:
        self._arithmetic, self._input, self._weight = head.arithmetic, input, weight
        count, width, depth = head.sizes
        for_input, for_weight, for_bias = head.wanted

        def zeros(*shape: int) -> Tensor:
            return in_huge_pages(
                torch.empty(shape, dtype=torch.float32, device=head.device)
            ).zero_()

        self.input = zeros(count, depth) if for_input else None
        self.weight = zeros(width, depth) if for_weight and total is None else total
        self.bias = zeros(width) if for_bias else None

    def add(self, rows: Rows, d_out: Tensor) -> None:
        if self.input is not None:
            part = self.input.new_zeros(len(rows), self.input.shape[1])
            self._arithmetic.add_product(part, d_out.t(), self._weight)
            put(self.input, rows, part)
        if self.weight is not None:
            self._arithmetic.add_product(self.weight, d_out, take(self._input, rows))
        if self.bias is not None:
            self._arithmetic.add_product(self.bias[None], d_out.new_ones(len(rows), 1), d_out)

    def results(self) -> list[Tensor | None]:
        return [self.input, self.weight, self.bias]


class _Head:
    """What a call's expression and its backward node share. The node must not hold the copies.

    Attributes:
        wanted: Whether the input, the weight and the bias need gradients.
        order: When its node was made, among those of the graph.
        is_reduced: Whether some loss depends on it already.
        ahead: The loss that has made its gradients, those, and the steps from that loss to here.
    """

    def __init__(self, arithmetic: Arithmetic, input: Tensor, weight: Tensor, bias: Any) -> None:
        self.arithmetic, self.device = arithmetic, weight.device
        self.sizes = input.shape[:-1].numel(), *weight.shape
        tracking = torch.is_grad_enabled()
        self.wanted = [
            tracking and t is not None and t.requires_grad for t in (input, weight, bias)
        ]
        self.order, self.is_reduced = 0, False
        self.ahead: tuple[object, list[Tensor | None], int] | None = None


class _Project(torch.autograd.Function):
    """Saves what a linear layer saves, and returns the expression as a tensor."""

    @staticmethod
    @internals.never_compiled
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Any, product: Any, source: Any
    ) -> Any:
        for_input, for_weight, _ = product.head.wanted
        save_operands(ctx, input if for_weight else None, weight if for_input else None)
        ctx.head, ctx.source, ctx.shape, ctx.dtype = product.head, source, input.shape, weight.dtype
        ctx.set_materialize_grads(False)
        product.head.order = internals.creation_order(ctx)
        return Deferred.of(product, (*input.shape[:-1], len(weight)))

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        head = ctx.head
        (input, weight), ahead, head.ahead = saved_operands(ctx), head.ahead, None
        if d_out is None:
            return (None,) * 5
        with internals.disable_function_modes(), internals.disable_autocast():
            usual = isinstance(d_out, Deferred) or internals.has_own_memory(d_out)
            if torch.is_grad_enabled() or not usual:  # second derivatives, or a batch
                linear = head.arithmetic.linear
                found = definition.backward(d_out * 1, input, weight, False, head.wanted[2], linear)
                return *(found.pop(0) if wanted else None for wanted in head.wanted), None, None
            into = sums.find(ctx, 1, ctx.source) if head.wanted[1] else sums.Sum()
            if ahead is not None and (slope := _slope(d_out, ahead[0], ahead[2])) is not None:
                d_input, d_weight, d_bias = (t if t is None else t.mul_(slope) for t in ahead[1])
            else:
                del ahead
                total = into.in_fp32()
                d_input, d_weight, d_bias = _from_tiles(head, d_out, input, weight, total)
                d_weight = d_weight if total is None else None
                ctx.scratch_bytes = _scratch_of_tiles(head, d_out, d_weight is not None)
            d_input = None if d_input is None else d_input.view(ctx.shape)
            return d_input, _hand_over(d_weight, into, ctx.dtype), d_bias, None, None


def _hand_over(grad: Tensor | None, into: sums.Sum, dtype: torch.dtype) -> Tensor | None:
    """An fp32 gradient becomes the parameter's sum, or joins it, or is rounded to `dtype`."""
    if grad is None or into.hand_over(grad) is None:
        return None
    if (total := into.in_fp32()) is None:
        return into.hand_over(grad.to(dtype))
    total += grad
    return None


_NODE = f"{_Project.__name__}Backward"


def _slope(d_out: Tensor, loss: object, steps: int) -> Tensor | None:
    if isinstance(d_out, Deferred) and expression_of(d_out) and not d_out.store.edited:
        ticket = d_out.ticket
        expected = loss, subclasses.backward_id(), steps
        if ticket is not None and (ticket.loss, ticket.task, ticket.steps) == expected:
            return ticket.slope
    return None


def _scratch_of_tiles(head: _Head, d_out: Tensor, makes_weight: bool) -> int:
    """What `_from_tiles` holds beyond the rounded gradient, which comes after the last tile."""
    (count, width, depth), gradient = head.sizes, expression_of(d_out)
    tile = min(count, rows_in_a_tile(head.device, width)) * width * d_out.element_size()
    held, weight = tile + (working_bytes([gradient]) if gradient else 0), width * depth
    return 4 * weight + max(0, held - 2 * weight) if makes_weight else held


def _from_tiles(head: _Head, d_out: Tensor, input: Any, weight: Any, total: Any) -> list[Any]:
    with plainly():
        gradient = rows_of(d_out, "backward")
        rows = None if input is None else real(input, "linear").reshape(-1, input.shape[-1])
        gradients = _Gradients(head, rows, weight, total)
        for tile in tiles(gradient):
            shape = tile.stop - tile.start, gradient.width
            values = torch.empty(shape, dtype=gradient.dtype, device=gradient.device)
            tile.fill(values, gradient)
            tile.products.clear()
            gradients.add(np.arange(tile.start, tile.stop), values)
            del values
    return gradients.results()


def project(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arithmetic: Arithmetic,
    loan: Borrowed | None,
) -> Tensor:  # fmt: skip
    """`F.linear` in `dtype`, deferred. The expression reads the weight through `loan`, if given.

    It gets copies of the other operands, so that nothing which happens to them changes the logits.
    """
    source = sums.source_of(weight)
    operands: Any = [each if each is None else each.to(dtype) for each in (input, weight, bias)]
    head = _Head(arithmetic, *operands)
    with plainly():
        product = Product(
            _own(operands[0], input).reshape(-1, input.shape[-1]),
            loan or _own(operands[1], weight),
            None if bias is None else _own(operands[2], bias),
            head,
        )
    return _Project.apply(*operands, product, source)


def _own(cast: Tensor, given: Tensor) -> Tensor:
    return cast.detach().clone() if cast is given else cast.detach()


class Ahead:
    """Carries a summed loss's gradient back to the heads during forward, a piece at a time.

    Backward still runs through autograd's nodes, on a deferred gradient that is never evaluated. A
    head uses what is made here only if that gradient arrives with its `Ticket`, which a hook or
    a second loss takes away.
    """

    def __init__(self, heads: list[Product], steps: dict[Expression, int]) -> None:
        self.token, self._steps = object(), {product: steps[product] for product in heads}
        self._gradients = {p: _Gradients(p.head, p.input, p.weight) for p in heads}

    @staticmethod
    def plan(node: Any, logits: Expression, *others: Expression) -> "Ahead | None":
        """If the way to each head is known, is the only one, and takes each row once."""
        heads: list[Product] = []
        waiting, steps = [logits], {logits: 0}
        for expression in waiting:
            if isinstance(expression, Product):
                heads += [expression] * any(expression.head.wanted)
            elif isinstance(expression, Selected):
                waiting += expression.inputs
                steps[waiting[-1]] = steps[expression]
            elif isinstance(expression, Mapped) and expression.slopes is not None:
                for place, slope in expression.slopes.items():
                    waiting.append(expression.inputs[place])
                    steps[waiting[-1]] = steps[expression] + (slope is not unchanged)
            else:
                return None
            if len(waiting) > 64:
                return None
        asked = requests([logits, *others], np.arange(logits.count))
        for product in heads:
            rows, *again = asked[product]
            if again or heads.count(product) > 1 or len(np.unique(rows)) < len(rows):
                return None
            # In fp16 a gradient needs the loss scale, which only backward knows.
            if product.head.is_reduced or product.dtype is torch.float16:
                return None
        return Ahead(heads, steps) if heads and _has_only_torchs_nodes(node, heads) else None

    def pull(self, tile: Tile, expression: Expression, rows: Rows, grad: Tensor) -> None:
        """Write a piece's gradients over the heads' results, which have had their last use."""
        arrived, waiting = [], [(expression, rows, grad)]
        while waiting:
            expression, rows, grad = waiting.pop()
            needs = expression.needs(rows)
            if isinstance(expression, Selected):
                columns, width = expression.columns, expression.inputs[0].width
                if expression.width < width:
                    grad = F.pad(grad, (columns.start, width - columns.stop))
                waiting.append((*needs[0], grad))
            elif isinstance(expression, Mapped):
                grad, result = grad.to(expression.dtype), tile.value(expression, rows)
                values = [tile.value(*need) for need in needs]
                for place, slope in (expression.slopes or {}).items():
                    waiting.append((*needs[place], slope(grad, result, values)))
            elif isinstance(expression, Product) and expression in self._gradients:
                arrived.append((tile.products[expression], rows, grad))
        for (made, matrix), rows, grad in arrived:
            put(matrix, np.searchsorted(made, rows), grad)

    def add(self, tile: Tile) -> None:
        """After all the pieces of a tile."""
        for product, gradients in self._gradients.items():
            gradients.add(*tile.products[product])

    def finish(self) -> None:
        for product, gradients in self._gradients.items():
            product.head.ahead = self.token, gradients.results(), self._steps[product]


def _has_only_torchs_nodes(last: Any, heads: list[Product]) -> bool:
    """From the heads to this node. A custom function may send a gradient anywhere."""
    first, nodes = min(product.head.order for product in heads), {last: None}
    waiting = [last]
    for node in waiting:
        if node is None or internals.creation_order(node) < first or node.name() == _NODE:
            continue
        if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
            return False
        new = {each: None for each, _ in node.next_functions if each not in nodes}
        nodes |= new
        waiting += new
    return True
