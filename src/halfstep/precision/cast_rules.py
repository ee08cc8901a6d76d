"""How each row of the table is carried out.

A rule gets the call, the dtype that the policy asks of it, and the dtypes that this CPU multiplies
natively. Where casts are switched off the dtype is None, and a rule only makes its operands agree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from halfstep import devices, internals
from halfstep.ops import lookups, wide
from halfstep.ops import recurrent as recurrent_layers
from halfstep.ops.casts import cast, cast_call, operands, widest
from halfstep.precision import masks
from halfstep.tensors import CASTABLE, HALF

Func = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]
Native = frozenset[torch.dtype]
Target = torch.dtype | None
Rule = Callable[[Func, Args, Kwargs, Target, Native], Any]

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm)
_CONVOLUTIONS = (
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)


def plain(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if kwargs.get("dtype") is not None:  # the caller has chosen
        return func(*args, **kwargs)
    out = kwargs.get("out")
    if out is not None:
        if isinstance(out, Tensor) and out.dtype in CASTABLE:
            args, kwargs = cast_call(args, kwargs, out.dtype)
        return func(*args, **kwargs)
    if dtype is torch.float32 and args and is_large_half(args[0]):
        return wide.in_fp32(func, args, kwargs)
    args, kwargs = cast_call(args, kwargs, dtype or widest(args, kwargs))
    return func(*args, **kwargs)


def is_large_half(value: object) -> bool:
    """Whether keeping it for backward, in place of its fp32 copy, repays the hooks."""
    return isinstance(value, Tensor) and value.dtype in HALF and value.numel() >= 1 << 16


def unchanged(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    return func(*args, **kwargs)


def matrix(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if (
        dtype
        and dtype in native
        and func is F.linear
        and not kwargs
        and _is_dense(args[0])
        and _is_dense(args[1])
    ):
        return func(*[cast(each, dtype) for each in args])  # the commonest call, the short way
    dtype = dtype or widest(args, kwargs)
    emulated = False
    for tensor in operands((*args, *kwargs.values())):
        if not (_is_dense(tensor) or tensor.is_nested):
            dtype = torch.float32  # sparse products sum in their own dtype, or lack the kernel
        emulated = emulated or (tensor.is_cpu and tensor.dtype in CASTABLE)
    if kwargs.get("out") is not None or not (emulated and dtype in HALF and dtype not in native):
        return plain(func, args, kwargs, dtype, native)
    args, kwargs = cast_call(args, kwargs, dtype)
    if len(args) > 1 and not kwargs and _is_large_matrix(args[1]):
        if func is F.linear:
            return wide.linear_in_tiles(*args)
        if func in _MATMULS:
            return wide.linear_in_tiles(args[0], args[1].t())
    if func in _CONVOLUTIONS and _is_large_batch(*args[:2]):
        return wide.convolve_in_pieces(func, args, kwargs)
    return wide.call(func, args, kwargs, dtype)


def serial(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """On any device, the terms are added in fp32 and rounded once."""
    dtype = dtype or widest(args, kwargs)
    if any(tensor.is_cpu for tensor in operands((*args, *kwargs.values()))):
        return matrix(func, args, kwargs, dtype, frozenset())
    result = plain(func, args, kwargs, torch.float32, native)
    return result if "out" in kwargs else cast(result, dtype)


def _is_large_batch(input: Any = None, weight: Any = None) -> bool:
    if weight is None or internals.needs_stock_operations():
        return False
    batched = internals.are_plain_on_cpu([input], HALF) and input.ndim == weight.ndim > 2
    return batched and len(input) >= 2 * wide.samples_in_a_piece(input, weight)


def _is_dense(tensor: Tensor) -> bool:
    """The compiler takes no sparse tensors, and forbids reading `layout` in a custom backward."""
    return is_dynamo_compiling() or tensor.layout is torch.strided


def _is_large_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and value.numel() > wide.TILE


def product(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """An outer product of fp32 tables, as in rotary angles, gains no speed and needs its bits."""
    if _sums_nothing(func, args) and not any(isinstance(t, nn.Parameter) for t in operands(args)):
        if func is torch.einsum and "," not in args[0]:  # a view, through which programs write
            return func(*args, **kwargs)
        dtype = None if widest(args, kwargs) is torch.float32 else dtype
    return matrix(func, args, kwargs, dtype, native)


def _sums_nothing(func: Func, args: Args) -> bool:
    if not args:
        return False
    if isinstance(args[0], str):
        inputs, arrow, output = args[0].partition("->")
        letters = [letter for letter in inputs if letter.isalpha()]
        return set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    left = args[1] if func is Tensor.__rmatmul__ else args[0]
    return func is not torch.einsum and not left.is_nested and left.shape[-1:] == (1,)


def recurrent(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    is_cast = not kwargs and args[0].dtype in CASTABLE
    if is_cast and args[0].get_device() >= 0 and not internals.needs_stock_operations():
        return recurrent_layers.call(func, args, dtype or widest(args, kwargs))
    # Torch's 16-bit kernels on a CPU round the gates and the state at every step.
    return matrix(func, args, kwargs, dtype, frozenset())


def attention_arguments(args: Args, kwargs: Kwargs) -> Kwargs:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    return {**dict(zip(names, args, strict=False)), **kwargs}


def attention(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    named = attention_arguments(args, kwargs)
    if masks.may_cover_a_row(named.get("attn_mask"), bool(named.get("is_causal"))):
        func, named = internals.unfused_attention, masks.with_causal_merged(named)
    mask = named.pop("attn_mask", None)
    dtype = dtype or widest((), named)
    if masks.is_additive(mask):
        # The CPU's kernel accepts an fp32 mask, and a position bias then keeps its bits.
        in_fp32 = mask.is_cpu and (mask.dtype is not dtype or dtype not in native)
        mask = masks.cast(mask, torch.float32 if in_fp32 else dtype)
    return matrix(lambda **rest: func(attn_mask=mask, **rest), (), named, dtype, native)


def grouped(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if len(args) > 1 and (dtype or args[1].dtype) in CASTABLE:
        args = (*cast(args[:2], dtype or args[1].dtype), *args[2:])
    return func(*args, **kwargs)


def write(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if args[0].dtype in CASTABLE:
        args, kwargs = cast_call(args, kwargs, args[0].dtype)
    return func(*args, **kwargs)


def rounded_write(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """The same, made in fp32 and rounded once."""
    if (target := args[0]).dtype not in HALF:
        return write(func, args, kwargs, dtype, native)
    args, kwargs = cast_call(args, kwargs, torch.float32)  # edited, so backward must keep the copy
    return target.copy_(func(*args, **kwargs))


def sparse(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    """Makes a sparse tensor. Values that do not learn keep their memory, which it shares."""
    if any(map(learns_in_half, operands((*args, *kwargs.values())))):
        return plain(func, args, kwargs, dtype, native)
    return func(*args, **kwargs)


def learns_in_half(source: Any) -> bool:
    return source.dtype in HALF and source.requires_grad and torch.is_grad_enabled()


def lookup(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if func is F.embedding_bag and args[1].dtype in CASTABLE:
        if args[1].dtype in HALF:
            return lookups.embedding_bag(*args, **kwargs)
        return plain(func, args, kwargs, torch.float32, native)
    if func is F.embedding and (
        _sums_in_half(args[0], args[1], kwargs) or lookups.adds_rows(*args, **kwargs)
    ):
        return cast(lookups.embedding(*args, **kwargs), dtype or args[1].dtype)
    result = func(*args, **kwargs)
    return cast(result, dtype) if dtype else result


def _sums_in_half(index: Tensor, weight: Tensor, options: Kwargs) -> bool:
    return learns_in_half(weight) and (
        options.get("sparse") or devices.rounds_embedding_sums(weight.device, index.numel())
    )


def statistics(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    if not args or args[0].dtype not in CASTABLE:
        return func(*args, **kwargs)
    rest, named = cast_call(args[1:], kwargs, torch.float32)
    result = func(cast(args[0], dtype) if dtype else args[0], *rest, **named)
    before, after = (*args[1:], *kwargs.values()), (*rest, *named.values())
    given = {id(value) for value in (kwargs.get("weight"), kwargs.get("bias"))}
    for original, used in zip(before, after, strict=True):
        is_statistic = isinstance(original, Tensor) and not original.requires_grad
        if is_statistic and used is not original and id(original) not in given:
            original.data.copy_(used)
    return result


def fill(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
    def within_range(value: Any) -> Any:
        if type(value) not in (int, float) or not math.isfinite(value):
            return value
        limit = torch.finfo(args[0].dtype).max
        return max(-limit, min(limit, value))

    if not args or args[0].dtype not in HALF:
        return func(*args, **kwargs)
    return func(*map(within_range, args), **{k: within_range(v) for k, v in kwargs.items()})
