"""An LSTM or a GRU on our CPU kernel. Each layer is one operation to autograd and the tape.

What passes between layers stays in fp32, so in wide arithmetic every result and gradient is rounded
once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import internals
from halfstep.kernels import recurrent as definition
from halfstep.ops import operators
from halfstep.tensors import CASTABLE


class Call(NamedTuple):
    """The arguments of `torch.lstm` or `torch.gru`, in one form for padded and packed sequences."""

    kind: str  # the function's name
    input: Tensor
    sizes: Tensor | None  # of each step, if packed
    state: Sequence[Tensor]
    weights: Sequence[Tensor]
    biased: bool
    layers: int
    dropout: float
    training: bool
    both_ways: bool
    batch_first: bool = False


class _Form(NamedTuple):
    """What a layer needs beside its tensors."""

    kernel: Any
    kind: str
    sizes: list[int]
    dtype: torch.dtype  # of its output
    time: int | None  # the output's dimension of steps; None for rows, as the input has them
    keep: bool
    native: bool

    def padded(self, rows: Tensor) -> Tensor:
        if self.time is None:
            return rows
        return rows.view(len(self.sizes), -1, rows.shape[1]).transpose(0, self.time)

    def rows(self, padded: Tensor) -> Tensor:
        if self.time is None:
            return padded
        return padded.transpose(0, self.time).reshape(-1, padded.shape[2])


class _Layer(torch.autograd.Function):
    """Saves the operands, the gates and a few states, but not the output."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, form: _Form, input: Tensor, state: Tensor, *weights: Tensor) -> Any:
        operands = input, state, list(weights), form.kind, form.sizes
        out, last, *kept = operators.call(
            "recurrent", form.kernel.forward, *operands, form.dtype, form.keep, form.native
        )
        if form.keep:
            ctx.save_for_backward(*(saved := (input, state, *weights, *kept)))
            ctx.form, ctx.shapes = form, [each.shape for each in saved]
            ctx.is_lean = True
            ctx.forward_bytes = definition.forward_bytes(*operands, form.native)
            ctx.scratch_bytes = definition.backward_bytes(*operands, *_wanted(ctx), form.native)
        return form.padded(out).detach(), last  # autograd forbids edits to a view from a function

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, _, *weights, gates, marks = saved = ctx.saved_tensors
        form, (for_input, for_weights) = ctx.form, _wanted(ctx)
        with internals.disable_function_modes(), internals.disable_autocast():
            d_out = form.rows(d_out)
            # Hooks, or an assignment to `.data`, may have made something else of what was saved.
            as_saved = (
                internals.are_plain_on_cpu([d_out, d_last, input, *weights], CASTABLE)
                and internals.are_plain_on_cpu([gates, marks], [torch.float32])
                and gates.is_contiguous()
                and [each.shape for each in saved] == ctx.shapes
            )
            if torch.is_grad_enabled() or not as_saved:
                wanted = ctx.needs_input_grad[1:]
                return None, *_by_autograd(form, (d_out, d_last), saved[:-2], wanted)
            d_state, *grads = operators.call(
                "recurrent_backward", form.kernel.backward, d_out, d_last, input, weights, gates,
                marks, form.kind, form.sizes, for_input, for_weights, form.native,
            )  # fmt: skip
        return None, grads.pop(0) if for_input else None, d_state, *(grads or [None] * len(weights))


_apply = internals.untransformed_apply(_Layer)


def _wanted(ctx: Any) -> tuple[bool, bool]:
    """Whether the input needs a gradient, and whether a weight does."""
    return ctx.needs_input_grad[1], any(ctx.needs_input_grad[3:])


def _by_autograd(
    form: _Form, given: Sequence[Tensor], operands: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For second derivatives and batched gradients: torch's layer runs again, in fp32."""
    again, function = torch.is_grad_enabled(), getattr(torch, form.kind)
    with torch.enable_grad():
        # Copies, in case one tensor was passed more than once.
        input, state, *weights = wide = [each.to(torch.float32, copy=True) for each in operands]
        first, directions = state.unbind() if len(state) > 1 else state[0], state.shape[1]
        rest = first, weights, len(weights) > 2 * directions, 1, 0.0, True, directions > 1
        if form.sizes[0] == form.sizes[-1]:
            out, *last = function(input.unflatten(0, (len(form.sizes), -1)), *rest, False)
        else:
            out, *last = function(input, torch.tensor(form.sizes, device="cpu"), *rest)
        results = out.flatten(0, -2), torch.stack(last)
    leaves = [each for each, is_wanted in zip(wide, wanted, strict=True) if is_wanted]
    slopes = [each.float() for each in given]
    grads = iter(torch.autograd.grad(results, leaves, slopes, create_graph=again))
    return [next(grads) if is_wanted else None for is_wanted in wanted]


@internals.never_compiled
def layers(kernel: Any, call: Call, native: bool) -> tuple[Tensor, ...]:
    """The results of a call whose tensors fit together. All but its states have one 16-bit dtype.

    `kernel` is the module of `Kernels.operation`. `native`: whether its products are in bf16.
    """
    rows, time = call.input, None
    if call.sizes is None:
        time = int(call.batch_first)
        sizes = [rows.shape[1 - time]] * rows.shape[time]
        rows = rows.transpose(0, time).flatten(0, 1)
    else:
        sizes = call.sizes.tolist()
    count, lasts = len(call.weights) // call.layers, []
    for number, state in enumerate(torch.stack([*call.state]).chunk(call.layers, 1)):
        if number and call.training and call.dropout:
            rows = torch.dropout(rows, call.dropout, True)
        operands = rows, state, *call.weights[number * count : (number + 1) * count]
        keep = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        output = (call.input.dtype, time) if number + 1 == call.layers else (torch.float32, None)
        rows, last = _apply(_Form(kernel, call.kind, sizes, *output, keep, native), *operands)
        lasts.append(last)
        del operands
    return rows, *map(torch.cat, zip(*lasts, strict=True))
