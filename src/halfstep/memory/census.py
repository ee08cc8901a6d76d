"""Read off a graph what waits for backward: where it is, how large, and why it is there."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.memory import storages
from halfstep.memory.holders import Resident
from halfstep.memory.offload import Parcel
from halfstep.memory.program import SOURCE
from halfstep.memory.saved import Replayer, Saved
from halfstep.ops import wide
from halfstep.tensors import HALF
from halfstep.weights import fp32_sums

RECOMPUTED, OFFLOADED = "recomputed", "offloaded"
_OUTSIDE = "saved by autograd"


class Census:
    """Counts each storage once, for the first region that has it.

    Attributes:
        regions: Bytes by reason, for the `id` of each region's module; None is all the rest.
        held: The storages that are kept on the device.
        growth: Their bytes so far, after each operation of the forward pass.
        in_fp32: An estimate of what autograd would save in fp32, with nothing recomputed.
        hidden: Whether hooks of others, such as a stock checkpoint's, hold some tensors.
    """

    def __init__(
        self, loss: Tensor, device: torch.device, resident: Iterable[Tensor], planned: bool
    ) -> None:
        self.regions: dict[int | None, Counter[str]] = defaultdict(Counter)
        self.held: list[UntypedStorage] = []
        self.replayers: dict[Replayer, None] = {}
        self.growth: list[int] = []
        self.in_fp32 = 0
        self.hidden = False
        self._device, self._total = device, 0
        self._by_choice = "chosen by the plan" if planned else "too small to replay"
        tensors = [tensor for tensor in resident if storages.has_storage(tensor)]
        self._placed = {id(tensor.untyped_storage()) for tensor in tensors}
        self._widened: set[object] = set(self._placed)
        # A 16-bit tensor as large as an fp32 weight is taken for its cast, which fp32 would lack.
        self._casts = Counter(t.numel() for t in tensors if t.dtype is torch.float32 and t.ndim > 1)
        roots = [] if loss.grad_fn is None else [loss.grad_fn]
        nodes, _ = fp32_sums.reachable(roots)
        nodes = [node for node in nodes if not isinstance(node, internals.AccumulateGrad)]
        for node in sorted(nodes, key=internals.creation_order):
            for item in internals.saved_by(node):
                self._count(wide.packed_source(item))
            self.growth.append(self._total)

    def _count(self, item: Any) -> None:
        if isinstance(item, Tensor):
            self._count_tensor(item, None, _OUTSIDE)
        elif isinstance(item, Saved):
            if item.replayer is not None:
                self._count_replayer(item.replayer)
            region = _module_id(item.region)
            if item.tensor is not None:
                self._count_tensor(item.tensor, region, getattr(item, "reason", "not replayable"))
            elif item.holder is not None:
                self._count_holder(item.holder, region, "input")
                if isinstance(item.holder, Parcel):
                    self._widen(item.holder.copy, item.holder.copy.nbytes, item.layout[0])
        elif item is not None:
            self.hidden = True

    def _count_tensor(self, tensor: Tensor, region: int | None, reason: str) -> None:
        if storages.has_storage(tensor) and tensor.device == self._device:
            storage = tensor.untyped_storage()
            self._keep(storage, region, reason)
            self._widen(id(storage), storage.nbytes(), tensor.dtype)

    def _count_replayer(self, replayer: Replayer) -> None:
        if replayer in self.replayers or replayer.finished:
            return
        self.replayers[replayer] = None
        region = _module_id(replayer.region)
        sizes, unreplayable, unfaithful = replayer.origins
        for value, holder in replayer.holders.items():
            if value in sizes:
                reason = self._by_choice
            elif value in unfaithful:
                reason = "differed in verification"
            elif value in unreplayable:
                reason = "not replayable"
            else:
                reason = "input" if replayer.program.producers[value] == SOURCE else "returned"
            self._count_holder(holder, region, reason)
        for value in replayer.dropped:
            self.regions[region][RECOMPUTED] += sizes[value]
            users = [saved for ref in replayer.users[value] if (saved := ref())]
            if users and users[0].tensor is None:
                self._widen((replayer, value), sizes[value], users[0].layout[0])

    def _count_holder(self, holder: object, region: int | None, reason: str) -> None:
        if isinstance(holder, Resident):
            if not holder.weight:
                self._keep(holder.storage, region, reason)
        elif isinstance(holder, Parcel):
            if id(holder.copy) not in self._placed:
                self._placed.add(id(holder.copy))
                self.regions[region][OFFLOADED] += holder.copy.nbytes
        else:  # the enclosing region has it
            self._count(holder)

    def _keep(self, storage: UntypedStorage, region: int | None, reason: str) -> None:
        if id(storage) not in self._placed and storage.device == self._device and storage.nbytes():
            self._placed.add(id(storage))
            self.held.append(storage)
            self.regions[region][reason] += storage.nbytes()
            self._total += storage.nbytes()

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


def _module_id(label: str) -> int | None:
    return getattr(label, "module_id", None)
