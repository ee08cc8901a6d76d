"""Run an LSTM or a GRU cell with 16-bit products, and with its gates and its memory in fp32.

In bf16 a forget gate of 0.999 is 1, and a state that is rounded at every step loses what a slow
gate adds to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import devices, internals
from halfstep.kernels.cells import CELLS, Cell
from halfstep.ops.casts import cast
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE, HALF

NAMES = tuple(f"{kind}_cell" for kind in CELLS)
_ARGUMENTS = ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")


class CellRules:
    """The cast rule of `torch.lstm_cell` and `torch.gru_cell`."""

    def __init__(self, fast_paths: FastPaths) -> None:
        self._fast_paths = fast_paths

    def cell(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        kind = "lstm" if func is torch.lstm_cell else "gru"
        given: Any = (*args, *[kwargs.get(name) for name in _ARGUMENTS[len(args) :]])
        input, state, from_input, from_state, *biases = given
        state = list(state) if isinstance(state, (list, tuple)) else [state]
        cell, weights = CELLS[kind], (from_input, from_state)
        if dtype not in HALF or not _fits_together(cell, input, state, weights, biases):
            return cast_rules.matrix(func, args, kwargs, dtype, native)  # or torch's own error
        driven, fed = (
            self._fast_paths.matrix(F.linear, operands, {}, dtype, native).float()
            for operands in ((input, from_input), (state[0], from_state))
        )
        memory, biases = memory_from(state), cast(biases, torch.float32)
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


def memory_from(state: Sequence[Tensor]) -> Tensor:
    """A copy, since a program may store the next state in the same buffer before backward."""
    return state[-1].to(torch.float32, copy=True)


def _fits_together(cell: Cell, input: Any, state: list[Any], weights: Any, biases: Any) -> bool:
    """The formulas would broadcast what torch refuses."""
    biases = [bias for bias in biases if bias is not None]
    tensors = [input, *state, *weights, *biases]
    if not all(isinstance(each, Tensor) and each.dtype in CASTABLE for each in tensors):
        return False
    if input.ndim != 2 or state[0].ndim != 2 or len(biases) not in (0, 2):
        return False
    (batch, features), width = input.shape, state[0].shape[1]
    lines = cell.gates * width
    shapes = [*[(batch, width)] * cell.parts, (lines, features), (lines, width)]
    return [tuple(each.shape) for each in tensors[1:]] == shapes + [(lines,)] * len(biases)
