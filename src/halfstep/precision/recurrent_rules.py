"""Send LSTMs and GRUs on the CPU to our own operation, where that covers them."""

import itertools
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.kernels.cells import CELLS
from halfstep.ops import lstm, wide
from halfstep.ops.casts import cast
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.cell_rules import memory_from
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE, HALF

_WIDE, _FEW_UNITS, _FEW_STEPS, _FEW_ROWS = 256, 1 << 14, 8, 512  # see `_why_slower`


class RecurrentRules:
    """The cast rule of `torch.lstm`, `torch.gru` and the plain RNNs."""

    def __init__(self, fast_paths: FastPaths) -> None:
        self._fast_paths = fast_paths

    def recurrent(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        if dtype is None or dtype not in HALF or not (args and getattr(args[0], "is_cpu", False)):
            return cast_rules.recurrent(func, args, kwargs, dtype, native)
        call = _call_of(func, args, kwargs)
        is_ours = not internals.needs_stock_operations() and self._takes(call)
        if call is None or any(each.dtype not in CASTABLE for each in (call.input, *call.state)):
            return cast_rules.recurrent(func, args, kwargs, dtype, native)
        # What a layer remembers stays in fp32, or a loop of calls would round it at every step.
        state = [*(cast(part, dtype).float() for part in call.state[:-1]), memory_from(call.state)]
        input, weights = cast(call.input, dtype), cast(call.weights, dtype)
        if is_ours:
            kernel = self._fast_paths.kernels.operation("recurrent")
            is_native = _is_fused(call) and dtype is torch.bfloat16 and dtype in native
            call = call._replace(input=input, state=state, weights=weights)
            *results, memory = lstm.layers(kernel, call, is_native)
        else:
            at = 1 if call.sizes is None else 2
            first = state[0] if isinstance(args[at], Tensor) else state
            given = input, *args[1:at], first, weights, *args[at + 2 :]
            *results, memory = wide.in_fp32(func, given, {})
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


def _call_of(func: Func, args: Args, kwargs: Kwargs) -> lstm.Call | None:
    kind = func.__name__
    if kind not in CELLS or kwargs or len(args) != 9:
        return None
    input, *rest = args
    sizes = rest.pop(0) if isinstance(args[3], (list, tuple)) else None
    state = rest.pop(0)
    return lstm.Call(kind, input, sizes, [state] if isinstance(state, Tensor) else state, *rest)


def _is_fused(call: lstm.Call) -> bool:
    """Whether torch has one CPU kernel for a call that ours covers."""
    return call.kind == "lstm" and call.sizes is None


def _fits_together(call: lstm.Call) -> bool:
    """The kernel checks nothing. Torch has an error for nearly all that fails here."""
    cell, input, directions = CELLS[call.kind], call.input, 1 + call.both_ways
    dimensions = 3 if call.sizes is None else 2
    if (len(call.state), input.ndim) != (cell.parts, dimensions) or call.state[0].ndim != 3:
        return False
    count, batch, width = call.state[0].shape
    if not (count == call.layers * directions and input.numel() and call.state[0].numel()):
        return False
    lines, shapes = cell.gates * width, list[tuple[int, ...]]()
    for features in (input.shape[-1], *[directions * width] * (call.layers - 1)):
        shapes += [(lines, features), (lines, width), *[(lines,)] * (2 * call.biased)] * directions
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
