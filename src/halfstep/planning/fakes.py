"""Fake tensors, and the ledger that counts their bytes.

A fake tensor is a plain `torch.Tensor`: on the meta device for a GPU, and for the CPU on address
space that is never touched. Torch's `FakeTensor` is a subclass with a storage on another device, so
the tape, the kernels and deferred logits would all stand back from it, and so would transformers.

Some have known values: small tensors that come from the inputs and from constants alone, such as
masks and positions. Models read those to choose their way.
"""

import mmap
import sys
import weakref
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import internals
from halfstep.internals import fakes
from halfstep.memory.storages import Layout, layout_of

CPU = torch.device("cpu")
_MOST_FLOATS, _MOST_INTEGERS = 1 << 16, 1 << 25  # elements of a tensor whose values are worked out
_LEAST_MAPPED = 1 << 16  # bytes
# Linux refuses a mapping beyond its memory, unless it is told to reserve nothing (MAP_NORESERVE).
_UNRESERVED = {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {}


def is_small(dtype: torch.dtype, elements: int) -> bool:
    is_real = dtype.is_floating_point or dtype.is_complex
    return elements <= (_MOST_FLOATS if is_real else _MOST_INTEGERS)


def on(storage: UntypedStorage, layout: Layout) -> Tensor:
    dtype, offset, sizes, strides = layout
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, sizes, strides)


def blank_storage(size: int, device: torch.device) -> UntypedStorage:
    if device != CPU or size < _LEAST_MAPPED:
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    pages = mmap.mmap(-1, size, **_UNRESERVED)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    vars(storage)["resizable"] = lambda: True  # or the tape would take it for NumPy's memory
    return storage


class Record(weakref.ref[UntypedStorage]):
    """What is known of one fake storage.

    Attributes:
        size: The bytes that it counts for. It has none until it is first used.
        known: Whether its values are known. They are in `values`, or else in its own memory.
        assumptions: On which those values rest.
        is_twin: Whether it stands for a tensor that the closure holds.
        is_fake: Whether the plan has made it.
        allocated: The number of the sample from which it has waited for its first use.
        born: The number of the first sample that counted it.
    """

    size = born = 0
    known = is_twin = is_fake = False
    allocated: int | None = None
    values: UntypedStorage | None = None
    assumptions: frozenset[str] = frozenset()


class Ledger:
    """Makes fake tensors, and counts those on one device for as long as they live.

    Attributes:
        samples: The bytes in use during each operation.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.live = device, 0
        self.samples: list[int] = []
        self._records: dict[int, Record] = {}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}

    def find(self, tensor: Tensor) -> Record | None:
        return self._records.get(id(tensor.untyped_storage()))

    def enter(self, tensor: Tensor) -> Record:
        if (record := self.find(tensor)) is None:
            storage = tensor.untyped_storage()
            record = Record(storage, partial(_freed, weakref.ref(self), id(storage)))
            self._records[id(storage)] = record
        return record

    def count(self, tensor: Tensor, size: int | None = None) -> None:
        """From now on: its whole storage, or `size` bytes of it."""
        record = self.enter(tensor)
        size = tensor.untyped_storage().nbytes() if size is None else size
        if size > record.size and tensor.device == self.device:
            self.live += size - record.size
            # A GPU gives memory at once, and the host when it is written.
            if record.allocated is not None and not record.size and self.device != CPU:
                self.samples[record.allocated :] = [
                    sample + size for sample in self.samples[record.allocated :]
                ]
            record.size, record.born = size, len(self.samples)

    def blank(self, layout: Layout, size: int, device: torch.device) -> Tensor:
        """With a storage of `size` bytes, and no values."""
        tensor = on(blank_storage(size, device), layout)
        self.enter(tensor).is_fake = True
        return tensor

    def holding(self, values: Tensor, device: torch.device, assumed: Iterable[str] = ()) -> Tensor:
        """With these values, which are on the CPU and which nobody else has."""
        storage = values.untyped_storage()
        tensor = (
            values if device == CPU else self.blank(layout_of(values), storage.nbytes(), device)
        )
        record = self.enter(tensor)
        record.known, record.assumptions, record.is_fake = True, frozenset(assumed), True
        record.values = None if device == CPU else storage
        return tensor

    def values_of(self, tensor: Tensor) -> Tensor:
        """Of a tensor whose values are known, on the CPU. Writing to them writes to it."""
        values = self.enter(tensor).values
        return tensor if values is None else on(values, layout_of(tensor))

    def own(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is fake, and else its twin."""
        if (found := self._twins.get(id(tensor))) is not None:
            return found[1]
        if tensor.layout is torch.strided and (self.find(tensor) or not tensor.numel()):
            return tensor
        return self.twin(tensor)

    def twin(
        self, tensor: Tensor, dtype: torch.dtype | None = None, *, resident: bool = False
    ) -> Tensor:
        """The fake that takes a real or a meta tensor's place. A weight's values are never used."""
        if (found := self._twins.get(id(tensor))) is not None:
            return found[1]
        if not is_ordinary(tensor):
            kind = type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
            raise NotImplementedError(f"only plain, dense tensors can be faked, and not a {kind}")
        is_weight = isinstance(tensor, nn.Parameter)
        most = _MOST_FLOATS if resident else _MOST_INTEGERS
        with fakes.without_dispatch(), internals.disable_function_modes(), torch.no_grad():
            count = tensor.numel()
            if is_weight or tensor.is_meta or count > most or not is_small(tensor.dtype, count):
                like = torch.empty_like(tensor, dtype=dtype, device="meta")
                twin = self.blank(layout_of(like), like.nbytes, self.device)
            else:
                twin = self.holding(tensor.detach().to(CPU, copy=True), self.device)
            twin = nn.Parameter(twin, False) if is_weight else twin
            twin.requires_grad = tensor.requires_grad
            self.enter(twin).is_twin = True
            if resident or is_weight:
                self.count(twin)
        vars(twin).update({k: v for k, v in vars(tensor).items() if not callable(v)})
        self._twins[id(tensor)] = tensor, twin
        return twin


def is_ordinary(tensor: Tensor) -> bool:
    """Dense, and with no behaviour of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized)


def _freed(ledger: "weakref.ref[Ledger]", key: int, record: Record) -> None:
    if (alive := ledger()) is not None:
        alive._records.pop(key, None)
        alive.live -= record.size
