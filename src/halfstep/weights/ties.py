"""Find distinct parameters that share memory."""

from collections.abc import Iterable

import torch
from torch import Tensor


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
