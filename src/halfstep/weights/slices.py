"""Work through tensors a slice at a time, and leave no page of a mapped file resident.

Weights that `from_pretrained` has loaded, offloaded state and a checkpoint that is being read all
lie in mapped files. Reading one makes it resident, so every walk over a run's state comes here.
"""

import copy as copying
import ctypes
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfstep import devices, internals
from halfstep.containers import tensors_in
from halfstep.kernels import checksums
from halfstep.weights import paging

SLICE = 1 << 19  # elements
_NO_DISK = (b"/dev/", b"/memfd:", b"/SYSV")  # shared or pinned memory, and a driver's own


class Streamed:
    """A tensor whose values are made only as they are written: `parts` gives them row by row."""

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, parts: Callable[[], Iterable[Tensor]]
    ) -> None:
        self.shape, self.dtype, self.parts = shape, dtype, parts
        self.nbytes = shape.numel() * dtype.itemsize

    def whole(self) -> Tensor:
        result, done = torch.empty(self.shape, dtype=self.dtype, device="cpu"), 0
        for part in self.parts():
            result.view(-1)[done : done + part.numel()].view(part.shape).copy_(part)
            done += part.numel()
        return result


def parts_of(tensor: Tensor | Streamed) -> Iterable[Tensor]:
    return tensor.parts() if isinstance(tensor, Streamed) else (part for (part,) in walk(tensor))


def write_to(file: IO[bytes], tensor: Tensor | Streamed, between: Callable[[], None]) -> None:
    """Its bytes, in row-major order. `between` is called after each slice."""
    for part in parts_of(tensor):
        file.write(bytes_of(part).data)
        between()


def walk(*tensors: Any, for_host: bool = True) -> Iterator[tuple[Any, ...]]:
    """Matching views of tensors of one shape, in row-major order. Any but the first may be None.

    A tensor whose values no address reaches, such as a sparse one, comes whole. Slices that will
    stay on a device, and are not `for_host`, have the size that suits it.
    """
    row = tuple(None if tensor is None else tensor.detach() for tensor in tensors)
    if not all(tensor is None or internals.has_own_memory(tensor) for tensor in row):
        yield row
        return
    mappings = [None if tensor is None else _mapping_of(tensor) for tensor in row]
    size = max(SLICE, devices.piece(torch.device("cpu") if for_host else tensors[0].device))
    for parts in cut(row, size):
        yield parts
        for part, mapping in zip(parts, mappings, strict=True):
            if mapping is not None:
                _drop_file_pages(part, mapping)


def cut(row: tuple[Any, ...], size: int) -> Iterator[tuple[Any, ...]]:
    """Matching views of at most `size` elements."""
    first = row[0]
    if first.numel() <= size:
        yield row
    elif len(first) == 1:
        yield from cut(tuple(t if t is None else t[0] for t in row), size)
    else:
        count = max(1, size * len(first) // first.numel())
        for start in range(0, len(first), count):
            yield from cut(tuple(t if t is None else t[start : start + count] for t in row), size)


def copy(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for tensors of one shape. A device needs no room to convert."""
    for to, part in walk(target, source):
        put(to, part)
    return target


def on_host(tensor: Tensor) -> Tensor:
    """A copy in ordinary memory."""
    if not may_be_mapped(tensor):
        return tensor.detach().to("cpu", copy=True)
    return copy(torch.empty_like(tensor), tensor)


def deep_copy(value: Any, shared: Iterable[Tensor] = ()) -> Any:
    """`copy.deepcopy`, of all but `shared`."""
    memo = {id(tensor): tensor for tensor in shared}
    for tensor in tensors_in(value):
        if id(tensor) not in memo:
            copying.deepcopy(tensor, memo)
            hand_back(tensor)
    return copying.deepcopy(value, memo)


def put(target: Tensor, value: Tensor) -> None:
    """Of one slice. Writing a private mapping would make its pages ordinary memory for good."""
    if not target.is_cpu and value.is_cpu:
        value = value.to(target.dtype)
    elif may_be_mapped(target) and internals.has_own_memory(value) and not devices.planned():
        value = value.to(target.device, target.dtype)
        if np.array_equal(bytes_of(target), bytes_of(value)):
            return
    with internals.disable_function_modes():  # `Copying` would compare them again
        target.copy_(value)


class Copying(TorchFunctionMode):
    """Has others' `copy_`, as in `load_state_dict`, work by slices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and not torch.is_grad_enabled():
            plain = all(isinstance(t, Tensor) and internals.has_own_memory(t) for t in args)
            if plain and args[0].shape == args[1].shape and any(map(may_be_mapped, args)):
                return copy(*args)
        return func(*args, **(kwargs or {}))


def bytes_of(part: Tensor) -> np.ndarray:
    """Of one slice, in row-major order. Unlike `numpy()`, this leaves the storage resizable."""
    flat = part.cpu().resolve_conj().resolve_neg().contiguous()
    memory: Any = (ctypes.c_uint8 * flat.nbytes).from_address(flat.data_ptr())
    memory.owner = flat
    return np.frombuffer(memory, np.uint8)


def checksum(tensor: Tensor | Streamed) -> int:
    """The CRC-32 of its bytes, in row-major order."""
    total = 0
    for part in parts_of(tensor):
        total = zlib.crc32(bytes_of(part).data, total)
    return total


def fingerprint(tensor: Tensor) -> int:
    """Like `checksum`, but at the speed of memory, on the tensor's device. Never save it."""
    sums = []
    for (part,) in walk(tensor):
        if not part.is_contiguous() or part.storage_offset() * part.itemsize % 8:
            part = part.clone(memory_format=torch.contiguous_format)
        sums.append(checksums.of_dense(part))
    return checksum(torch.cat([each.view(torch.uint8) for each in sums]))


def may_be_mapped(tensor: Tensor) -> bool:
    """A quick test: torch can resize the memory that it has allocated itself."""
    plain = tensor.is_cpu and internals.has_own_memory(tensor)
    return plain and not tensor.untyped_storage().resizable()


def is_mapped(tensor: Tensor) -> bool:
    """Whether its pages go back to a file after a walk."""
    return _mapping_of(tensor) is not None


def hand_back(tensor: Tensor) -> None:
    """After reading a tensor in some other way."""
    if (mapping := _mapping_of(tensor)) is not None:
        _drop_file_pages(tensor, mapping)


def _mapping_of(tensor: Tensor) -> tuple[int, int] | None:
    """The addresses between which the file that holds the tensor is mapped."""
    if sys.platform != "linux" or not may_be_mapped(tensor) or not tensor.numel():
        return None
    start, end = paging.span_of(tensor)
    found: list[int] = []
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            low, high = (int(bound, 16) for bound in line[: line.index(b" ")].split(b"-"))
            if low >= end:
                break
            if high > start:  # advice splits a mapping into several lines
                inode, name = (*line.split(), b"")[4:6]
                if inode == b"0" or name.startswith(_NO_DISK):
                    return None
                found += [low, high]
    return (found[0], found[-1]) if found else None


def _drop_file_pages(part: Tensor, mapping: paging.Span) -> None:
    """Only those that are the file's own, so no edit is lost. They stay in the page cache."""
    with suppress(OSError):
        paging.unmap_unedited(paging.around(paging.span_of(part), mapping))
