"""Read off a finished graph what waits for backward, for the report."""

import weakref
from collections import Counter, defaultdict
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.internals.generated import is_compiled_node
from halfstep.memory import storages
from halfstep.memory.replay import Observer, Replayer, Saved
from halfstep.memory.scratch import Lstm
from halfstep.memory.storages import OFFLOADED, RECOMPUTED, Holder
from halfstep.ops import wide
from halfstep.tensors import HALF
from halfstep.weights import fp32_sums


class _Meter(Observer, Protocol):
    """The side of the report's meter that a census uses."""

    device: torch.device
    live: int
    resident: list[Tensor]

    def track(self, storage: UntypedStorage) -> int: ...
    def used_of(self, size: int) -> int: ...
    def expect(self, node: Any, lstm: Lstm, workspace: int) -> None: ...


class Extent(NamedTuple):
    """What a census has seen, for a later one."""

    order: int  # that of the next node that was to be made
    counted: weakref.WeakSet[UntypedStorage]


class Census:
    """Reads off a graph what waits for backward, and has a meter track it.

    Each storage counts once, for the first region that has it.

    Attributes:
        regions: Bytes by reason, for the `id` of each region's module; None is all the rest.
        growth: The bytes on the device so far, during each operation of the forward pass.
        total: The same, as backward begins.
        in_fp32: An estimate of what autograd would save in fp32, with nothing recomputed.
        waited: The bytes that were there during the `earlier` census's backward, and not in it.
        hidden: Whether compiled graphs, or others' hooks such as a checkpoint's, hold some tensors.
    """

    def __init__(self, loss: Tensor, meter: _Meter, planned: bool, earlier: Extent | None) -> None:
        self.regions: dict[int | None, Counter[str]] = defaultdict(Counter)
        self.growth: list[int] = []
        self.in_fp32, self.waited, self.hidden = 0, 0, False
        self._meter = meter
        self.extent = Extent(internals.next_creation_order(), weakref.WeakSet())
        self._earlier: Extent | None = None  # while a node is counted that is older than it
        self._by_choice = "chosen by the plan" if planned else "too small to replay"
        tensors = list(filter(storages.has_storage, meter.resident))
        self._placed = storages.ids_of(tensors)
        self._widened: set[object] = set(self._placed)
        # A 16-bit tensor as large as an fp32 weight is taken for its cast, which fp32 would lack.
        self._casts = Counter(t.numel() for t in tensors if t.dtype is torch.float32 and t.ndim > 1)
        nodes = [n for n in fp32_sums.graph_of(loss) if not isinstance(n, internals.AccumulateGrad)]
        for node in sorted(nodes, key=internals.creation_order):
            self.hidden |= is_compiled_node(node)
            is_older = earlier is not None and internals.creation_order(node) < earlier.order
            self._earlier = earlier if is_older else None
            lstm = self._note_lstm(node) if node.name().startswith("MkldnnRnnLayer") else None
            for item in internals.saved_by(node):
                self._count(wide.packed_source(item))
            scratch = lstm.forward if lstm else getattr(node, "forward_bytes", 0)
            self.growth.append(meter.live + scratch)
        self.total = meter.live

    def _note_lstm(self, node: Any) -> Lstm | None:
        """None if others' hooks hide what it has saved."""
        layouts = [*filter(None, map(_layout_of, internals.saved_by(node)))]
        sequences = [sizes for _, _, sizes, _ in layouts if len(sizes) == 3]
        workspaces = [sizes[0] for dtype, _, sizes, _ in layouts if dtype is torch.uint8]
        if len(sequences) < 2 or not workspaces:
            return None
        # Its input and its output. States that were widened come first, as those of all layers.
        (steps, batch, inputs), (_, _, hidden) = sequences[-2:]
        lstm = Lstm(steps * batch, inputs, hidden, internals.gradient_dtype(node, 0).itemsize)
        self._meter.expect(node, lstm, workspaces[0])
        return lstm

    def _count(self, item: Any) -> None:
        if isinstance(item, Tensor):
            self._count_tensor(item, "", "saved by autograd")
        elif isinstance(item, Saved):
            if item.replayer is not None:
                self._count_replayer(item.replayer)
            if item.tensor is not None:
                self._count_tensor(item.tensor, item.region, item.reason)
            elif item.holder is not None:
                self._count_holder(item.holder, item.region, "input", item.layout[0])
        elif item is not None:
            self.hidden = True

    def _count_tensor(self, tensor: Tensor, region: str, reason: str) -> None:
        if storages.has_storage(tensor) and tensor.device == self._meter.device:
            self._add(tensor.untyped_storage(), region, reason, tensor.dtype)

    def _count_replayer(self, replayer: Replayer) -> None:
        if id(replayer) in self._placed or replayer.finished:
            return
        self._placed.add(id(replayer))
        replayer.observers.append(weakref.ref(self._meter))
        for value, holder in replayer.holders.items():
            reason = self._by_choice if value in replayer.sizes else "returned"
            self._count_holder(holder, replayer.region, replayer.reasons.get(value, reason))
        for value in replayer.dropped:
            size, users = self._meter.used_of(replayer.sizes[value]), replayer.users([value])
            self._row(replayer.region)[RECOMPUTED] += size
            if users and users[0].tensor is None:
                self._widen((id(replayer), value), size, users[0].layout[0])

    def _count_holder(
        self, holder: Holder, region: str, reason: str, dtype: torch.dtype | None = None
    ) -> None:
        if isinstance(holder, Saved):  # the enclosing region has it
            self._count(holder)
        for storage, why in holder.usage(reason):
            self._add(storage, region, why, dtype)

    def _add(
        self, storage: UntypedStorage, region: str, why: str, dtype: torch.dtype | None
    ) -> None:
        if id(storage) not in self._placed:
            self._placed.add(id(storage))
            if size := storage.nbytes() if why == OFFLOADED else self._meter.track(storage):
                self._row(region)[why] += size
                self.extent.counted.add(storage)
                if self._earlier and why != OFFLOADED and storage not in self._earlier.counted:
                    self._earlier.counted.add(storage)
                    self.waited += size
        if dtype is not None:
            self._widen(id(storage), self._meter.used_of(storage.nbytes()), dtype)

    def _row(self, region: str) -> Counter[str]:
        return self.regions[getattr(region, "module_id", None)]

    def _widen(self, key: object, size: int, dtype: torch.dtype) -> None:
        if key in self._widened:
            return
        self._widened.add(key)
        if dtype not in HALF:
            self.in_fp32 += size
        elif self._casts[size // 2]:
            self._casts[size // 2] -= 1
        else:
            self.in_fp32 += 2 * size


def _layout_of(packed: Any) -> storages.Layout | None:
    """Of something that a graph has saved, also if it has been dropped."""
    item = wide.packed_source(packed)
    if isinstance(item, Saved):
        return item.layout if item.tensor is None else storages.layout_of(item.tensor)
    return storages.layout_of(item) if isinstance(item, Tensor) else None
