"""The owner of `offload=`: it chooses a placement that fits the budget, and has it followed.

Activations are not known before a pass has been measured. So at first all that can leave does,
unless the weights, their state and their gradients fit, and what there is room for comes back.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.devices.pinned import can_address_host
from halfstep.internals import fsdp
from halfstep.kernels import Kernels
from halfstep.kernels.pieces import Row
from halfstep.memory import heap, storages
from halfstep.memory.attachment import MemoryAttachment
from halfstep.memory.footprint import Footprint
from halfstep.memory.passes import inputs_of
from halfstep.memory.profiles import volume
from halfstep.offload import averages, inventory
from halfstep.offload.inventory import Inventory, Peaks
from halfstep.offload.mapped import MappedStore
from halfstep.offload.pinned import PinnedStore
from halfstep.offload.placement import Demand, Placement, place
from halfstep.offload.residence import Residence
from halfstep.offload.schedule import Schedule, Streams
from halfstep.offload.staging import ShelvedStore
from halfstep.offload.store import Store
from halfstep.optim.binding import BoundOptimizer
from halfstep.weights.attachment import module_names, parameter_names
from halfstep.weights.gradients import Gradients
from halfstep.weights.state import States
from halfstep.wrappers import Layer, Order, has_forward, merging_methods


def make_store(target: object, device: torch.device) -> Store:
    if not isinstance(target, str | os.PathLike) or not str(target).strip():
        kind = ValueError if isinstance(target, str) else TypeError
        raise kind(f"offload must be a folder, 'cpu' or None, not {target!r}.")
    if not internals.can_swap_memory():
        raise RuntimeError(
            f"offload= cannot move a tensor's memory in torch {torch.__version__}. Install torch "
            "2.13 or newer, or leave it out."
        )
    to_host = isinstance(target, str) and target.strip().lower() == "cpu"
    if can_address_host(device):
        return PinnedStore(device) if to_host else ShelvedStore(device, target)
    if device.type != "cpu":
        raise ValueError(f"offload= does not work on {device.type}. Leave it out.")
    if to_host:
        raise ValueError(
            "offload='cpu' moves a GPU's tensors to the host, but this model computes on the CPU. "
            "Give a folder on a disk, or name the GPU with device=."
        )
    return MappedStore(target)


class Offload:
    """Serves all the models of one engine. Making one checks the target, and changes nothing."""

    def __init__(
        self,
        target: object,
        memory: MemoryAttachment,
        states: States,
        gradients: Gradients,
        bound: Sequence[BoundOptimizer],
        footprint: Callable[[torch.device], Footprint],
    ) -> None:
        """`memory` serves every backward. `footprint` counts as if nothing had left."""
        self.target, self._store = target, make_store(target, memory.device)
        self._memory, self._states, self._gradients = memory, states, gradients
        self._bound, self._footprint = bound, footprint
        self._inventory = Inventory(states, memory.device)
        self._residence = Residence(self._store, gradients, self._optimizers)
        self._schedule = Schedule(
            self._store, self._residence.visits, self._residence.send_gradients
        )
        self._demand, self._smallest = Demand((), ()), Placement()
        self._measured: Peaks | None = None
        self._assumed: Peaks | None = None  # by the placement
        self._counted: Footprint | None = None  # as the budget was last told
        self._profiler: Callable[[], Any] = lambda: None
        self._passes, self._passes_so_far = 1, 0  # of the longest step, and of this one
        self._volume = self._largest_volume = 0  # of this pass's inputs, and of a finished one's
        self._evaluated = 0  # the largest volume since the last pass
        self._is_inside = self._has_warned = False

    @property
    def placement(self) -> Placement:
        return self._residence.placement

    @property
    def kernels(self) -> Kernels:
        """Those with which the run must take its norms and its updates."""
        return self._residence.kernels

    def attach(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        dtypes: Mapping[Tensor, torch.dtype],
        changes: Changes,
        *,
        training: bool,
    ) -> None:
        """Before the weights get their `dtypes`, so that what leaves is made in the store."""
        if any(map(fsdp.is_unit, module_names(models))):
            raise ValueError(
                "offload= cannot place what FSDP has sharded. Leave it out, and give fully_shard "
                "offload_policy=CPUOffloadPolicy()."
            )
        weights, limit = list(parameter_names(models)), self._limit
        if not self._inventory.weights():
            changes.add(undo=self._store.close)
        changes.add(undo=partial(self._go_back, self._demand, self.placement))
        changes.add(undo=self._inventory.add(models, training=training))
        count = partial(self._count, [*self._optimizers(), *optimizers], dtypes)
        self._store.open([*weights, *_buffers(models)], lambda: place(count(), None))
        self._demand = demand = count()
        self._smallest, self._assumed = place(demand, None), None
        inventory.check_optimizers(optimizers, limit, demand)
        roomy = limit is not None and sum(item.size for item in demand.items) <= limit
        self._residence.expect(Placement() if roomy else self._smallest)
        states = [self._states[weight] for weight in weights]
        changes.add(undo=partial(self._residence.dismiss, states))
        self._residence.admit(states)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """One that has been bound after its models were added."""
        with _own_work():
            demand = self._count(self._optimizers())
            inventory.check_optimizers([optimizer], self._limit, demand)
            self._place(demand, self._measured)

    def recount(self) -> None:
        """Place anew, because some parameters are about to have more state."""
        with _own_work():
            self._place(self._count(self._optimizers()), self._measured)

    def serve(self, copies: Mapping[nn.Module, nn.Module], changes: Changes) -> None:
        """Have the modules' copies in an average hold their weights only while they compute."""
        known = [block for block in self._inventory.blocks if block.module in copies]
        blocks = {block.module for block in known}
        for module in filter(has_forward, blocks | {block.model for block in known}):
            changes.wrap(copies[module], averages.Fetches(self._store, is_block=module in blocks))

    def in_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        """For work on tensors that may have left, outside a pass and the optimizer's kernels."""
        return averages.in_batches(self._store, self.placement.window, rows)

    def _optimizers(self) -> list[Optimizer]:
        return [each.optimizer for each in self._bound]

    def _go_back(self, demand: Demand, placement: Placement) -> None:
        self._demand, self._smallest = demand, place(demand, None)
        self._residence.expect(placement)
        self._schedule.follow(self._inventory.blocks, placement)

    def move(self, models: Sequence[nn.Module], changes: Changes) -> None:
        """Once the weights have their dtypes, and the optimizers are bound."""
        changes.add(self._detach, undo=lambda: None)  # after a failure, all is valid where it is
        for index, block in self._inventory.blocks_of(models):
            changes.wrap(block.module, Streams(self._schedule, index, self._make_room))
        for model in models:
            if not isinstance(model, torch.jit.ScriptModule):
                changes.wrap(model, _ChecksBeforeSaving(self), internals.SAVE_METHOD)
                if has_forward(model):
                    changes.wrap(model, _Begins(self))
        for module in module_names(models) if self._store.shelf is not None else ():
            for name in merging_methods(module):
                changes.wrap(module, _OnDevice(self._residence, self._states), name)
        on_device = [weight for weight in parameter_names(models) if not weight.is_cpu]
        changes.add(undo=lambda: list(map(self._residence.visits.unshelve, on_device)))
        with _own_work():
            for buffer in _buffers(models):
                self._store.restore(buffer)
            self._follow(self.placement)
            self._store.settle()
        heap.trim()
        if (budget := self._memory.budget) is not None:
            whole = self._footprint(self._memory.device)
            if inventory.resident(whole, self._demand, self._smallest).at_update > budget.limit:
                budget.stops_early = False  # no pass can fit, so let one find out what would

    def _detach(self) -> None:
        with _own_work():
            self._follow(Placement())
        self._residence.dismiss()
        self._store.close()

    @property
    def _limit(self) -> int | None:
        setting = self._memory.setting  # at set-up there is no budget yet
        return setting if isinstance(setting, int) else None

    def _count(
        self, optimizers: Sequence[Optimizer], dtypes: Mapping[Tensor, torch.dtype] | None = None
    ) -> Demand:
        store = self._store
        return self._inventory.demand(
            optimizers, self._passes, store.in_flight, dtypes, store.borrowed, bool(store.shelf)
        )

    def counted(self, device: torch.device) -> Footprint:
        """What a budget has to count."""
        whole = self._footprint(device)
        smallest = inventory.resident(whole, self._demand, self._smallest)
        found = inventory.resident(whole, self._demand, self.placement)
        self._counted = found._replace(tensors=())
        if self.placement.away:  # or activations would be kept in it
            room = inventory.headroom(device, self._limit)
            found = found._replace(headroom=sum(room), reserved=room.objects)
        return found._replace(smallest=smallest)

    def check(self) -> None:
        """Raise if a value has been lost."""
        self._store.check()

    @contextmanager
    def forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Around a call of a model. It catches up with what the user has changed or read."""
        if self._is_inside:
            yield
            return
        trains = torch.is_grad_enabled()
        with _own_work():
            self._store.check()
            self._schedule.begin_forward(model)
            self._schedule.sweep()
            self._residence.visits.move_newcomers(each.module for each in self._inventory.blocks)
            inputs = volume(inputs_of(args, kwargs)[1])
            (self._before_pass if trains else self._before_evaluation)(inputs)
            self._residence.settle(restore=trains)
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False
            self._store.arrive()  # what has come stays, for the loss and for backward

    def _before_pass(self, inputs: int) -> None:
        if self._passes_so_far and self._gradients.present():
            self._passes = max(self._passes, self._passes_so_far + 1)
        self._volume, self._evaluated = max(self._volume, inputs), 0
        # Attention may grow with the square of a length.
        self._place(self._count(self._optimizers()), self._guess(self._volume, power=2))

    def _before_evaluation(self, inputs: int) -> None:
        if inputs > max(self._evaluated, self._largest_volume, self._volume):
            self._evaluated = inputs
            self._place(self._demand, self._guess(inputs, power=1))

    def _guess(self, inputs: int, power: int) -> Peaks | None:
        """The peaks of a larger call than any so far. A guess never makes a first tensor leave."""
        if self._measured is None or not (self.placement.away and self._largest_volume):
            return self._measured
        growth = max(1, inputs / self._largest_volume) ** power
        return Peaks(*(int(peak * growth) for peak in self._measured))

    def _place(self, demand: Demand, peaks: Peaks | None) -> None:
        is_new = demand.outline() != self._demand.outline()
        if not is_new and peaks == self._assumed:
            return
        smallest = place(demand, None) if is_new else self._smallest
        if self._limit is None or (peaks is None and self.placement.away):
            found = smallest
        else:
            whole = self._footprint(self._memory.device)
            found = inventory.fit(
                demand, whole, peaks or Peaks(0, 0), self._limit, self._memory.device
            )
        self._store.reserve(found)
        self._demand, self._smallest, self._assumed = demand, smallest, peaks
        self._residence.admit(self._states[weight] for weight in self._inventory.weights())
        self._follow(found)

    def _follow(self, placement: Placement, *, restore: bool = True) -> None:
        self._residence.expect(placement)
        self._schedule.follow(self._inventory.blocks, placement)
        self._residence.settle(restore=restore)

    def _make_room(self) -> None:
        """Between the blocks of a pass that is being measured: all leaves once it is too large."""
        budget, counted = self._memory.budget, self._counted
        if budget is None or counted is None or self.placement is self._smallest:
            return
        if budget.profiler is not None:
            self._profiler = weakref.ref(budget.profiler)
        if (profiler := self._profiler()) is not None:
            has_all = counted.has_all_gradients
            peak = max(profiler.without_gradients if has_all else profiler.with_gradients)
            if counted.fixed + peak > budget.limit:
                self._assumed = None
                self._follow(self._smallest, restore=False)

    def watch_backward(self, loss: Tensor, stack: ExitStack) -> None:
        """Until `stack` closes. It must come before the budget's own watch."""
        self._passes_so_far = self._passes_so_far + 1 if self._gradients.present() else 1
        if not self._has_warned and internals.has_compiled() and self._schedule.has_missed_most():
            self._has_warned = True
            errors.warn(
                "offload= cannot follow blocks in compiled code, so all their weights and "
                "gradients come into memory during a pass. Leave out torch.compile."
            )
        stack.push(self._end_backward)
        self._residence.visits.watch_backward(loss, stack)

    def _end_backward(self, error: object, *_: object) -> None:
        budget, self._profiler = self._memory.budget, lambda: None
        inputs, self._volume = self._volume, 0
        with _own_work():
            try:
                self._schedule.end_backward(complete=error is None)
            finally:
                self._store.settle()
            if error is None and budget is not None and any(peaks := budget.peaks()):
                self._measured = Peaks(*peaks)
                self._largest_volume = max(self._largest_volume, inputs)
                self._place(self._demand, self._measured)

    def before_update(self) -> None:
        self._store.check_can_write()
        self._store.settle()
        self._passes_so_far = 0


def _buffers(models: Sequence[nn.Module]) -> list[Tensor]:
    buffers = (buffer for model in models for buffer in model.buffers())
    return list(filter(internals.has_own_memory, buffers))


@contextmanager
def _own_work() -> Iterator[None]:
    with storages.unobserved(), torch.inference_mode(False), torch.no_grad():
        yield


class _ChecksBeforeSaving(Layer):
    """On a model's `state_dict`."""

    def __init__(self, offload: Offload) -> None:
        self.offload = offload

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.offload.check()
        return self.inner(*args, **kwargs)


class _OnDevice(Layer):
    """On an adapter's `merge` and `unmerge`, which add the device's tensors to a frozen weight."""

    order = Order.INNERMOST

    def __init__(self, residence: Residence, states: States) -> None:
        self.residence, self.states = residence, states

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weights = list(self.wrapper.module.parameters())
        try:
            with torch.no_grad(), self.residence.visits.forward(weights):
                return self.inner(*args, **kwargs)
        finally:
            for weight in weights:
                self.states[weight].home.put_away()


class _Begins(Layer):
    """On a model's `forward`, outside the budget's layer.

    The watch for edits must come before it: taking a weight's address would look like a write.
    """

    order = Order.BUFFERS

    def __init__(self, offload: Offload) -> None:
        self.offload = offload

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if internals.is_transforming() or internals.in_backward():
            return self.inner(*args, **kwargs)
        with self.offload.forward(self.wrapper.module, args, kwargs):
            return self.inner(*args, **kwargs)
