"""Helpers for raw storages, which is what the tape tracks: a view is only sizes and strides."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import _torch

Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]  # offset, sizes, strides

_PLAIN = (Tensor, nn.Parameter)
_BLOCK = 4096


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all there is to say about it."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def has_storage(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided


def is_weight(tensor: Tensor) -> bool:
    return isinstance(_torch.view_base(tensor), nn.Parameter)


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


def view(storage: UntypedStorage, layout: Layout) -> Tensor:
    return torch.empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])


def as_bytes(storage: UntypedStorage) -> Tensor:
    return view(storage, (torch.uint8, 0, (storage.nbytes(),), (1,)))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return as_bytes(storage).clone().untyped_storage()


def same_bytes(first: UntypedStorage, second: UntypedStorage) -> bool:
    return first.nbytes() == second.nbytes() and all(
        map(torch.equal, _parts(first), _parts(second))
    )


def fingerprint(storage: UntypedStorage) -> list[Tensor]:
    """A sum for each 4 KiB, so that moved rows show too. One read, at the speed of memory."""
    return [part.sum(1) if part.ndim == 2 else part.clone() for part in _parts(storage)]


def _parts(storage: UntypedStorage) -> list[Tensor]:
    """Whole blocks as rows of words, and the bytes left over."""
    blocks, rest = divmod(storage.nbytes(), _BLOCK)
    parts = [view(storage, (torch.int64, 0, (blocks, _BLOCK // 8), (_BLOCK // 8, 1)))]
    return [*parts, view(storage, (torch.uint8, blocks * _BLOCK, (rest,), (1,)))] if rest else parts


class unobserved:
    """For our own work, which no cast policy, autocast or enclosing tape may see."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = guards = (
            _torch.disable_function_modes(),
            _torch.disable_dispatch_modes(),
            _torch.disable_autocast(),
        )
        for guard in guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
