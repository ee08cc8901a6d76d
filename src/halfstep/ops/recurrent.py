"""Recurrent layers on an accelerator.

cuDNN wants a layer's weights in one buffer, and otherwise warns and copies them itself. Where torch
has no fused kernel for a dtype it unrolls the layer, and sums gradients over time in that dtype.
Both depend on the build and the device, so a layer of torch's own is asked.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.ops import wide
from halfstep.ops.casts import cast_call
from halfstep.tensors import HALF

Func = Callable[..., Any]
_LAYERS: dict[Func, Callable[..., nn.RNNBase]] = {
    torch.lstm: nn.LSTM,
    torch.gru: nn.GRU,
    torch.rnn_tanh: nn.RNN,
    torch.rnn_relu: functools.partial(nn.RNN, nonlinearity="relu"),
}


def call(func: Func, args: Sequence[Any], dtype: torch.dtype) -> Any:
    """`torch.lstm` or the like, with the positional arguments that `nn.LSTM` gives it."""
    if dtype in HALF and not _is_fused(func, args[0].device, dtype, torch.backends.cudnn.enabled):
        in_fp32 = functools.partial(_in_one_buffer, func, torch.float32)
        return wide.call(in_fp32, cast_call(args, {}, dtype)[0], {}, dtype)
    return _in_one_buffer(func, dtype, *args)


def _in_one_buffer(func: Func, dtype: torch.dtype, *given: Any) -> Any:
    args = list(given)
    at = 3 if len(args) > 3 and isinstance(args[3], (list, tuple)) else 2  # packed, or padded
    weights, bias, layers = args[at : at + 3]
    both_ways = args[8 if at == 3 else 7]
    state = args[at - 1] if func is torch.lstm else [args[at - 1]] * 2
    width, hidden = (each.shape[-1] for each in state)
    sizes = weights[0].shape[1], hidden, 0 if width == hidden else width
    layout = _layout(func, args[0].device, dtype.itemsize, *sizes, layers, bias, both_ways)
    if layout is not None and not _lie_as(weights, layout[0], dtype):
        args[at] = _laid_out(weights, *layout, dtype)
    return func(*cast_call(args, {}, dtype)[0])


def _lie_as(weights: Sequence[Tensor], offsets: Sequence[int], dtype: torch.dtype) -> bool:
    return len(set(map(internals.storage_id, weights))) == 1 and all(
        weight.dtype is dtype and weight.storage_offset() == offset
        for weight, offset in zip(weights, offsets, strict=True)
    )


def _laid_out(
    weights: Sequence[Tensor], offsets: Sequence[int], length: int, dtype: torch.dtype
) -> list[Tensor]:
    """Copies at these offsets of one buffer, with zeros between."""
    pieces, places, end = [], {}, 0
    for offset, index in sorted(zip(offsets, range(len(weights)), strict=True)):
        if offset > end:
            pieces.append(weights[0].new_zeros(offset - end))
        places[index], end = len(pieces), offset + weights[index].numel()
        pieces.append(weights[index].reshape(-1))
    if length > end:
        pieces.append(weights[0].new_zeros(length - end))
    parts = torch.cat(pieces).to(dtype).split([len(piece) for piece in pieces])
    return [parts[places[index]].view(weight.shape) for index, weight in enumerate(weights)]


def _blank(
    func: Func, device: torch.device, dtype: torch.dtype, *sizes: int, **options: Any
) -> Any:
    """A layer whose making draws no random numbers. Moving it flattens its weights."""
    return _LAYERS[func](*sizes, **options, dtype=dtype, device="meta").to_empty(device=device)


@functools.cache
def _layout(
    func: Func,
    device: torch.device,
    itemsize: int,
    inputs: int,
    hidden: int,
    projected: int,
    layers: int,
    bias: bool,
    both_ways: bool,
) -> tuple[list[int], int] | None:
    """Each weight's offset in the buffer, and its length. None if no buffer is wanted."""
    options = {"bias": bias, "bidirectional": both_ways} | (
        {"proj_size": projected} if projected else {}
    )
    dtype = {2: torch.float16, 4: torch.float32}[itemsize]  # torch does not flatten bf16
    with internals.disable_dispatch_modes():
        layer = _blank(func, device, dtype, inputs, hidden, layers, **options)
    weights = [weight for group in layer.all_weights for weight in group]
    if len(set(map(internals.storage_id, weights))) > 1:
        return None
    length = weights[0].untyped_storage().nbytes() // itemsize
    return [weight.storage_offset() for weight in weights], length


@functools.cache
def _is_fused(func: Func, device: torch.device, dtype: torch.dtype, cudnn: bool) -> bool:
    """Whether one backward node serves all the steps. `cudnn` only keeps the answers apart."""
    with (
        internals.disable_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        internals.hooking_saved_tensors(
            Tensor.detach, Tensor.detach
        ),  # or a checkpoint would count these
        warnings.catch_warnings(action="ignore"),
    ):
        steps = torch.zeros(2, 1, 8, dtype=dtype, device=device)
        node = _blank(func, device, dtype, 8, 8)(steps)[0].grad_fn
    return any(word in node.name() for word in ("Rnn", "Lstm"))
