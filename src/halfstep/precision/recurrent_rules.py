"""Run LSTMs, GRUs and their cells with the gates and the memory in fp32.

In bf16 a forget gate of 0.999 is 1, and a state that is rounded at every step loses what a slow
gate adds to it. Layers on the CPU go to our own operation, where that covers them.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import devices, internals
from halfstep.kernels.cells import CELLS, Cell
from halfstep.ops import lstm, wide
from halfstep.ops.casts import cast
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE, HALF

CELL_NAMES = tuple(f"{kind}_cell" for kind in CELLS)
_CELL_ARGUMENTS = ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")
_WIDE, _FEW_UNITS, _FEW_STEPS, _FEW_ROWS = 256, 1 << 14, 8, 512  # see `_why_slower`


class RecurrentRules:
    """The cast rules of recurrent layers and cells."""

    def __init__(self, fast_paths: FastPaths) -> None:
        self._fast_paths = fast_paths

    def cell(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """For `torch.lstm_cell` and `torch.gru_cell`. Their products have 16 bits."""
        kind = "lstm" if func is torch.lstm_cell else "gru"
        given: Any = (*args, *[kwargs.get(name) for name in _CELL_ARGUMENTS[len(args) :]])
        input, state, from_input, from_state, *biases = given
        state = list(state) if isinstance(state, (list, tuple)) else [state]
        weights = [from_input, from_state, *[bias for bias in biases if bias is not None]]
        cell = CELLS[kind]
        if dtype not in HALF or not _fits_a_cell(cell, input, state, weights):
            return cast_rules.matrix(func, args, kwargs, dtype, native)  # or torch's own error
        driven, fed = (
            self._fast_paths.matrix(F.linear, operands, {}, dtype, native).float()
            for operands in ((input, from_input), (state[0], from_state))
        )
        memory, biases = _remembered(state[-1]), cast(biases, torch.float32)
        if devices.has_fused_cells(input.device.type) and not internals.needs_stock_operations():
            after = internals.FUSED_CELLS[kind](driven, fed, memory, *biases)[: cell.parts]
        else:
            gates = [
                (product if bias is None else product + bias).chunk(cell.gates, 1)
                for product, bias in zip((driven, fed), biases, strict=True)
            ]
            kept = cell.activate(gates[0], gates[1], torch)
            after = cell.advance(kept, [*state[:-1], memory], torch)
        # An LSTM's hidden state is only ever an operand of products.
        return (cast(after[0], dtype), after[1]) if kind == "lstm" else after[0]

    def layers(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """For `torch.lstm`, `torch.gru` and the plain RNNs."""
        if dtype is None or dtype not in HALF or not (args and getattr(args[0], "is_cpu", False)):
            return cast_rules.recurrent(func, args, kwargs, dtype, native)
        call = _call_of(func, args, kwargs)
        is_ours = not internals.needs_stock_operations() and self._takes(call)
        if call is None or any(each.dtype not in CASTABLE for each in (call.input, *call.state)):
            return cast_rules.recurrent(func, args, kwargs, dtype, native)
        input, weights = cast(call.input, dtype), cast(call.weights, dtype)
        call = call._replace(input=input, state=[*map(_remembered, call.state)], weights=weights)
        if is_ours:
            kernel = self._fast_paths.kernels.operation("recurrent")
            is_native = _is_fused(call) and dtype is torch.bfloat16 and dtype in native
            *results, memory = lstm.layers(kernel, call, is_native)
        else:
            *results, memory = wide.in_fp32(func, _arguments_of(call), {})
        return *cast(results, dtype), memory

    def _takes(self, call: lstm.Call | None) -> bool:
        obstacle = self._obstacle(call)
        if call is not None and obstacle is None:
            obstacle = _why_slower(call)
        return self._fast_paths.takes("recurrent", obstacle)

    def _obstacle(self, call: lstm.Call | None) -> str | None:
        if call is None:
            return "not an LSTM or a GRU, as torch's modules call it"
        if not internals.are_plain_on_cpu((call.input, *call.state, *call.weights), CASTABLE):
            return "not dense tensors on the CPU, in 16 or 32 bits"
        if not self._fast_paths.suits_cpu:
            return "another kind of CPU"
        if len({part.shape for part in call.state}) > 1:
            return "a projection"
        return None if _fits_together(call) else "unusual shapes"


def _remembered(state: Tensor) -> Tensor:
    """A copy, since a program may store the next state in the same buffer before backward."""
    return state.to(torch.float32, copy=True)


def _call_of(func: Func, args: Args, kwargs: Kwargs) -> lstm.Call | None:
    kind = func.__name__
    if kind not in CELLS or kwargs or len(args) != 9:
        return None
    input, *rest = args
    sizes = rest.pop(0) if isinstance(args[3], (list, tuple)) else None
    state = rest.pop(0)
    return lstm.Call(kind, input, sizes, [state] if isinstance(state, Tensor) else state, *rest)


def _arguments_of(call: lstm.Call) -> Args:
    state = call.state if call.kind == "lstm" else call.state[0]
    if call.sizes is None:
        return call.input, state, *call[4:]
    return call.input, call.sizes, state, *call[4:-1]


def _is_fused(call: lstm.Call) -> bool:
    """Whether torch has one CPU kernel for a call that ours covers."""
    return call.kind == "lstm" and call.sizes is None


def _weight_shapes(cell: Cell, features: int, width: int, biased: bool) -> list[tuple[int, ...]]:
    lines = cell.gates * width
    return [(lines, features), (lines, width), *[(lines,)] * (2 * biased)]


def _fits_a_cell(cell: Cell, input: Any, state: list[Any], weights: list[Any]) -> bool:
    """The formulas would broadcast what torch refuses."""
    tensors = [input, *state, *weights]
    if not all(isinstance(each, Tensor) and each.dtype in CASTABLE for each in tensors):
        return False
    if input.ndim != 2 or state[0].ndim != 2:
        return False
    (batch, features), width = input.shape, state[0].shape[1]
    shapes = [(batch, width)] * cell.parts + _weight_shapes(cell, features, width, len(weights) > 2)
    return [tuple(each.shape) for each in tensors[1:]] == shapes


def _fits_together(call: lstm.Call) -> bool:
    """The kernel checks nothing. Torch has an error for nearly all that fails here."""
    cell, input, directions = CELLS[call.kind], call.input, 1 + call.both_ways
    dimensions = 3 if call.sizes is None else 2
    if (len(call.state), input.ndim) != (cell.parts, dimensions) or call.state[0].ndim != 3:
        return False
    count, batch, width = call.state[0].shape
    if not (count == call.layers * directions and input.numel() and call.state[0].numel()):
        return False
    shapes = []
    for features in (input.shape[-1], *[directions * width] * (call.layers - 1)):
        shapes += _weight_shapes(cell, features, width, call.biased) * directions
    if [weight.shape for weight in call.weights] != shapes:
        return False
    if call.sizes is None:
        return input.shape[not call.batch_first] == batch
    if call.sizes.dtype is not torch.long or call.sizes.ndim != 1:
        return False
    sizes = call.sizes.tolist()
    shrinks = all(0 < after <= before for before, after in itertools.pairwise(sizes))
    return shrinks and sum(sizes) == len(input) and sizes[0] == batch


def _why_slower(call: lstm.Call) -> str | None:
    """Torch costs less for each call. Where it unrolls, each step costs it more."""
    rows, (_, batch, width) = call.input.shape[:-1].numel(), call.state[0].shape
    if _is_fused(call):
        is_small = width < _WIDE and rows * width < _FEW_UNITS
    else:
        is_small = rows < min(_FEW_STEPS * batch, _FEW_ROWS)
    return "too small" if is_small else None
