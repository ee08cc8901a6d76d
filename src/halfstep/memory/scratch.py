"""The memory that the CPU's kernels take for themselves, and that no tensor shows.

Each rule was read off the process's resident memory, or torch's allocator, around single operations
on x86. `tests/planning/test_scratch.py` and `tests/memory/test_formulas.py` hold them to that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.internals.processor import samples_unfolded
from halfstep.kernels import convolution, recurrent
from halfstep.memory import storages
from halfstep.tensors import HALF

Args = Sequence[Any]
Rule = Callable[[Args, Sequence[Tensor]], int]
LSTM = "mkldnn_rnn_layer"
TO_SELECT = 16  # bytes for each element of a mask: itself and its running sum, as longs
_BLOCK = 64  # queries, in our attention kernel


class Lstm(NamedTuple):
    """One layer and direction of oneDNN's LSTM.

    Its workspace has room for several layers, and pages that are never written take no memory.
    """

    rows: int  # steps times the batch size
    inputs: int
    hidden: int
    itemsize: int

    @property
    def workspace(self) -> int:
        """As it is allocated."""
        wider, size = max(self.inputs, self.hidden), self.itemsize
        return self.rows * (self.hidden * (5 * size + 12) + wider * (4 * size + 12))

    @property
    def written(self) -> int:
        """Of the workspace, by forward: four gates and the cell."""
        return 5 * self.rows * self.hidden * self.itemsize

    @property
    def forward(self) -> int:
        """The gates in fp32, and the weights in another layout."""
        return 16 * self.rows * self.hidden + self._weights

    def backward(self, d_out: Tensor | None) -> int:
        """The gradients of the states and the gates, and copies of the weights and of theirs."""
        states = 16 * self.rows * max(self.inputs, self.hidden)
        outputs = 4 + (d_out is None or not d_out.is_contiguous())  # as with `batch_first`
        return states + outputs * self.rows * self.hidden * self.itemsize + 2 * self._weights

    @property
    def _weights(self) -> int:
        return 4 * self.hidden * (self.inputs + self.hidden) * self.itemsize


def lstm_of(args: Args) -> Lstm:
    """From the arguments of its forward or its backward."""
    input, from_hidden = args[0], args[2]
    return Lstm(input.shape[:-1].numel(), input.shape[-1], from_hidden.shape[1], input.itemsize)


def of_operation(name: str, args: Args, results: Sequence[Tensor]) -> int:
    """The most that it holds beside its operands and results. `name` has its namespace."""
    rule = _rule_for(name)
    return 0 if rule is None or not results else rule(args, results)


def of_call(func: Any, args: Args, results: Sequence[Any]) -> int:
    """The same for any call that has really run. It is 0 where no rule holds, as on a GPU."""
    if func.namespace not in ("aten", "halfstep") or _rule_for(func.name()) is None:
        return 0
    made = [each for each in results if isinstance(each, Tensor)]
    with storages.unobserved():
        tensors = (each for each in (*args, *made) if isinstance(each, Tensor))
        is_known = all(storages.is_plain(each) and each.is_cpu for each in tensors)
        return of_operation(func.name(), args, made) if is_known else 0


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def _convolution(args: Args, results: Sequence[Tensor]) -> int:
    """oneDNN converts the operands to blocked layouts, frees those, and converts the result."""
    input, weight, transposed, out = args[0], args[1], args[6], results[0]
    if (window := weight.shape[2:].numel()) > 1 and (samples := samples_unfolded(*args)):
        places = (input if transposed else out).shape[2:].numel()
        return samples * places * weight.shape[1] * window * input.itemsize
    if _is_channels_last(input) or _is_channels_last(weight):
        return weight.nbytes
    return max(input.nbytes + weight.nbytes, out.nbytes * (2 if transposed else 1))


def _convolution_backward(args: Args, results: Sequence[Tensor]) -> int:
    d_out, input, weight, _, strides, _, _, transposed, *_, wanted = args
    of_weight = weight.numel() * max(weight.itemsize, 4 * wanted[1])  # its gradient sums in fp32
    if _is_channels_last(input) or _is_channels_last(weight):
        return of_weight
    is_strided = wanted[0] and max(strides) > 1 and not transposed
    blocked = max(d_out.nbytes, input.nbytes * is_strided) + input.nbytes + of_weight
    return blocked + _made_contiguous(args, results)


def _own_convolution_backward(args: Args, results: Sequence[Tensor]) -> int:
    d_out, input, weight_shape, form = args[0], args[1], args[5], convolution.Form(*args[7:])
    return convolution.bytes_of_slices(weight_shape, input, d_out, form)


def _promoted(args: Args, results: Sequence[Tensor]) -> int:
    """The CPU casts whole operands to their common dtype before it starts."""
    operands = [each for each in args if isinstance(each, Tensor) and each.ndim]
    common = functools.reduce(torch.promote_types, (t.dtype for t in operands), results[0].dtype)
    cast = [each for each in operands if each.dtype is not common]
    if results[0] is args[0] and args[0].dtype is not common:  # in place, through a wider result
        cast.append(args[0])
    return sum(map(Tensor.numel, cast)) * common.itemsize


def _sum(args: Args, results: Sequence[Tensor]) -> int:
    return 0 if args[0].dtype is results[0].dtype else args[0].numel() * results[0].itemsize


def _mean(args: Args, results: Sequence[Tensor]) -> int:
    return 4 * args[0].numel() if args[0].itemsize == 2 else _sum(args, results)


def _made_contiguous(args: Args, results: Sequence[Tensor]) -> int:
    return sum(t.nbytes for t in args[:2] if isinstance(t, Tensor) and not t.is_contiguous())


def _product(args: Args, results: Sequence[Tensor]) -> int:
    """BLAS takes rows or columns that lie apart, but no broadcast, such as a sum's gradient."""
    steps = [(each, sorted(each.stride())) for each in args if isinstance(each, Tensor)][-2:]
    return sum(each.nbytes for each, step in steps if step[0] != 1 and min(each.shape) > 1)


def _of_first(copies: int, more: int = 0) -> Rule:
    """Some copies of the first operand, and `more` bytes for each of its elements."""
    return lambda args, _: args[0].numel() * (copies * args[0].itemsize + more)


def _mask_as_indices(indices: Sequence[Tensor | None], values: Tensor) -> int:
    """A mask becomes a long for each of its dimensions and of the elements that it selects."""
    masks = (each for each in indices if each is not None and each.dtype is torch.bool)
    return sum(8 * mask.ndim * min(mask.numel(), values.numel()) for mask in masks)


def _isin(args: Args, results: Sequence[Tensor]) -> int:
    """Torch sorts both together, unless the second has few elements."""
    if not isinstance(args[0], Tensor) or not isinstance(args[1], Tensor):
        return 0
    sizes = args[0].numel(), args[1].numel()
    return (24 + 2 * args[0].itemsize) * sum(sizes) if sizes[1] >= 10 * sizes[0] ** 0.145 else 0


def _through_fp32(args: Args, results: Sequence[Tensor]) -> int:
    return 4 * results[0].numel() if results[0].dtype in HALF else 0


def _flash_backward(args: Args, results: Sequence[Tensor]) -> int:
    return 0 if args[0].transpose(1, 2).is_contiguous() else args[0].nbytes


def _own_attention(query: Tensor, key: Tensor, mask: Tensor | None, tables: int, more: int) -> int:
    """Each thread has some tables of one head in fp32, and all share the mask in fp32."""
    threads = min(torch.get_num_threads(), query.shape[:2].numel())
    own = key.shape[2] * (tables * key.shape[3] + more)
    return 4 * (threads * own + (0 if mask is None else mask.numel()))


def _recurrent(args: Args, results: Sequence[Tensor]) -> int:
    input, state, weights, kind, sizes, *_, native = args
    return recurrent.forward_bytes(input, state, weights, kind, sizes, native)


def _recurrent_backward(args: Args, results: Sequence[Tensor]) -> int:
    _, state, input, weights, _, _, *options = args
    return recurrent.backward_bytes(input, state, weights, *options)


_RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "halfstep::convolution": lambda *_: 0,
    "halfstep::convolution_backward": _own_convolution_backward,
    LSTM: lambda args, _: lstm_of(args).forward,
    f"{LSTM}_backward": lambda args, _: lstm_of(args).backward(args[10]),
    **dict.fromkeys(("add", "sub", "mul", "div", "addcmul", "addcdiv"), _promoted),
    "sum": _sum,
    "mean": _mean,
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _made_contiguous),
    **dict.fromkeys(("_softmax", "_softmax_backward_data"), _made_contiguous),
    **dict.fromkeys(("_log_softmax", "_log_softmax_backward_data"), _made_contiguous),
    "_safe_softmax": lambda args, _: args[0].numel(),  # a mask
    **dict.fromkeys(("mm", "addmm"), _product),
    "index": lambda args, results: _mask_as_indices(args[1], results[0]),
    "index_put": lambda args, _: _mask_as_indices(args[1], args[2]),
    "masked_select": lambda args, _: TO_SELECT * max(args[0].numel(), args[1].numel()),
    **dict.fromkeys(("gather", "scatter", "scatter_add"), _through_fp32),
    **dict.fromkeys(("median", "nanmedian", "logsumexp", "multinomial"), _of_first(1)),
    "kthvalue": _of_first(1, 8),
    "_unique2": _of_first(1, 16),
    "isin": _isin,
    "cumsum": _sum,
    **dict.fromkeys(("abs", "angle"), lambda args, _: args[0].nbytes * args[0].is_complex()),
    "_fft_c2r": lambda args, _: 2 * args[0].nbytes * (len(args[1]) > 1),
    "_fft_c2c": lambda args, _: args[0].nbytes * (args[0].ndim - 1 not in args[1]),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _flash_backward,
    "attention": lambda args, _: _own_attention(args[0], args[1], args[3], 2, 0),
    "attention_backward": lambda args, _: _own_attention(args[1], args[2], args[4], 4, 2 * _BLOCK),
    "recurrent": _recurrent,
    "recurrent_backward": _recurrent_backward,
}


@functools.cache
def _rule_for(name: str) -> Rule | None:
    name = name.partition(".")[0].removesuffix("_")
    return _RULES.get(name) or _RULES.get(name.partition("::")[2])
