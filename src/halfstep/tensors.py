"""What every part needs to know of tensors: dtypes, bytes and shared memory."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep import internals

HALF = (torch.bfloat16, torch.float16)
CASTABLE = (*HALF, torch.float32)  # fp64 and complex tensors are the user's own choice
DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def laid_out_like(weight: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `value` on the weight's device, with its elements in the weight's order."""
    return torch.empty_like(weight, dtype=dtype).copy_(value)


def total_bytes(values: Iterable[Any], device: torch.device | None = None) -> int:
    """Of the tensors among `values`, or of those on one device."""
    tensors = (value for value in values if isinstance(value, Tensor))
    return sum(size_of(tensor) for tensor in tensors if device in (None, tensor.device))


def size_of(tensor: Tensor) -> int:
    """The bytes that it stores here: with a sparse one's indices, and only a shard's own part."""
    if type(tensor) is not Tensor and (parts := internals.inner_tensors(tensor)):
        return total_bytes(parts)
    if tensor.layout is torch.strided:
        return tensor.numel() * tensor.element_size()
    values = internals.sparse_values(tensor)
    return size_of(values) + 8 * len(values) * tensor.sparse_dim()


def size_name(size: float, *, round_up: bool = False) -> str:
    """Bytes to three digits or more, as text that `memory=` accepts."""
    power = next((p for p in (3, 2, 1) if size >= 1024**p), 0)
    number = size / 1024**power
    digits = 0 if not power else 2 if number < 10 else 1
    if round_up:
        number = math.ceil(number * 10**digits) / 10**digits
    return f"{number:.{digits}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def overlapping(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those that share bytes with another. Neighbours in one flat buffer do not."""
    spans = []
    for tensor in set(tensors):
        plain = type(tensor.data) is Tensor and tensor.layout is torch.strided
        if plain and tensor.numel() and not tensor.is_quantized:
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = tensor.data_ptr()
            end = start + (last + 1) * tensor.element_size()
            spans.append((str(tensor.device), start, end, tensor))
    spans.sort(key=lambda span: span[:3])
    found: set[Tensor] = set()
    furthest = None
    for span in spans:
        same_device = furthest is not None and furthest[0] == span[0]
        if furthest is not None and same_device and span[1] < furthest[2]:
            found.update((furthest[3], span[3]))
        if furthest is None or not same_device or span[2] > furthest[2]:
            furthest = span
    return found


def unexpanded(tensor: Tensor) -> tuple[slice, ...]:
    """The index that takes one entry of each dimension along which it is expanded."""
    return tuple(slice(None if step else 1) for step in tensor.stride())
