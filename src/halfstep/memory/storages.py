"""Helpers for raw storages, which is what the tape tracks: a view is only sizes and strides."""

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import internals

Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]  # offset, sizes, strides

PLAIN = (Tensor, nn.Parameter)


is_plain = internals.has_own_memory  # a storage and a layout then say all there is to say


def has_storage(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided


def is_weight(tensor: Tensor) -> bool:
    base = internals.view_base(tensor)
    return type(base) is not Tensor and isinstance(base, nn.Parameter)  # the second is slow


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


def view(storage: UntypedStorage, layout: Layout) -> Tensor:
    dtype, offset, sizes, strides = layout
    return _blank(dtype, storage.device).new().set_(storage, offset, sizes, strides)


@functools.cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its `new` takes half the time of `torch.empty`."""
    with unobserved():
        return torch.empty(0, dtype=dtype, device=device)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return view(storage, (torch.uint8, 0, (storage.nbytes(),), (1,)))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return as_bytes(storage).clone().untyped_storage()


def same_bytes(first: UntypedStorage, second: UntypedStorage) -> bool:
    return first.nbytes() == second.nbytes() and all(
        map(torch.equal, _parts(first), _parts(second))
    )


def _parts(storage: UntypedStorage) -> tuple[Tensor, Tensor]:
    """Whole words, which compare faster, and the bytes left over."""
    words, rest = divmod(storage.nbytes(), 8)
    layouts = (torch.int64, 0, (words,), (1,)), (torch.uint8, 8 * words, (rest,), (1,))
    return view(storage, layouts[0]), view(storage, layouts[1])


class unobserved:
    """For our own work, which no cast policy, autocast or enclosing tape may see."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = guards = (
            internals.disable_function_modes(),
            internals.disable_dispatch_modes(),
            internals.disable_autocast(),
        )
        for guard in guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
