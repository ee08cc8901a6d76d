"""Checksums that any device computes in one launch: the column sums of memory, read as words.

The sums wrap around, and so are exact in any order.
"""

import functools
import math

import torch
from torch import Tensor

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_FEWEST_COLUMNS, _MOST_COLUMNS = 61, 4093


def of_dense(tensor: Tensor) -> Tensor:
    """Of the tensor's own part of its storage."""
    dtype, *place = columns(int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes)
    words = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), *place)  # type: ignore[call-overload]
    return words.sum(0, dtype=dtype)


@functools.lru_cache(1024)
def columns(start: int, size: int) -> tuple[torch.dtype, int, tuple[int, int], tuple[int, int]]:
    """The dtype, offset, sizes and strides of the matrix that covers these bytes of a storage.

    The rows overlap a little, so that they end where the bytes do. Their distance is a prime that
    divides no dimension, so moved values land in other columns. Their number is prime too, so
    neither a repeating pattern nor flipped signs cancel.
    """
    dtype = next(word for word in _WORDS if math.gcd(start, size) % word.itemsize == 0)
    words = size // dtype.itemsize
    step = min(max(math.isqrt(words), _FEWEST_COLUMNS), _MOST_COLUMNS)
    # Skipping to a smaller prime number of rows would widen each by the whole gap.
    while words >= 3 * step and not (words % step and _is_prime(words // step) and _is_prime(step)):
        step += 1
    rows = words // step if words >= 3 * step else 1
    return dtype, start // dtype.itemsize, (rows, words - (rows - 1) * step), (step, 1)


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))
