"""Keep each parameter's tensors where a placement has put them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import internals
from halfstep.containers import tensors_in
from halfstep.kernels import Kernels
from halfstep.memory import storages
from halfstep.offload.placement import Kind, Placement
from halfstep.offload.staging import StagedKernels
from halfstep.offload.store import Store
from halfstep.offload.streaming import StreamedKernels
from halfstep.offload.visits import Visits
from halfstep.weights import slices
from halfstep.weights.gradients import Gradients
from halfstep.weights.homes import IN_MEMORY, Home
from halfstep.weights.state import ParameterState

Part = tuple[Tensor, Kind, bool]  # and whether it is placed away


class Residence:
    """Moves tensors between memory and a store. A move changes no value.

    Attributes:
        placement: The one that holds now.
        kernels: Those with which the run must take its norms and its updates.
        visits: Of the frozen weights that wait as CPU tensors.
    """

    def __init__(
        self, store: Store, gradients: Gradients, optimizers: Callable[[], Sequence[Optimizer]]
    ) -> None:
        self.store, self._gradients, self._optimizers = store, gradients, optimizers
        kernels = StreamedKernels if store.device.type == "cpu" else StagedKernels
        self.placement, self.kernels = Placement(), kernels(store)
        self.visits = Visits(store)
        self._states: dict[ParameterState, None] = {}
        self._all_in_memory = False

    def admit(self, states: Iterable[ParameterState]) -> None:
        for state in states:
            if state not in self._states:
                self._states[state], state.home = None, _Address(self, state)
        self._all_in_memory = False

    def dismiss(self, states: Iterable[ParameterState] | None = None) -> None:
        for state in list(self._states if states is None else states):
            self._states.pop(state, None)
            state.home = IN_MEMORY

    def expect(self, placement: Placement) -> None:
        """New tensors follow it from now on."""
        if placement is not self.placement:
            self.store.reserve(placement)
            self.placement, self.kernels.window = placement, placement.window
            self._all_in_memory = False

    def settle(self, *, restore: bool = True) -> None:
        """Catch up with the placement. What leaves goes first, and makes room for the rest."""
        if self._all_in_memory:
            return
        for state in self._states:
            self._shelve(state)
        parts = [part for state in self._states for part in self._parts(state)]
        self._send(parts)
        if restore:
            for weight in (tensor for tensor, _, away in parts if not away):
                self.visits.unshelve(weight)
            back = [self.store.restore(tensor, kind) for tensor, kind, away in parts if not away]
            self.store.reserve(self.placement)  # which may free the space that they had
            self._all_in_memory = all(back) and not self.placement.away

    def put_away(self, state: ParameterState) -> None:
        if self.placement.away:
            with storages.unobserved(), torch.inference_mode(False):
                self._shelve(state)
                self._send(self._parts(state))

    def _shelve(self, state: ParameterState) -> None:
        """Give its tensors the device on which they are to wait."""
        self.move_moments(state, shelve=True)
        if (weight := state.parameter) in self.placement.shelved:
            self.visits.shelve(state)
        elif weight in self.visits and state.home.is_away():
            self.visits.unshelve(weight)
            self._send(self._parts(state))  # before the next one comes

    def shelf_for(self, weight: Tensor) -> Store | None:
        """The store on the CPU that has a device's moments, if these are placed there."""
        is_away = (weight, Kind.STATE) in self.placement.away and weight.device == self.store.device
        return self.store.shelf if is_away else None

    def move_moments(self, state: ParameterState, *, shelve: bool) -> None:
        """To the shelf or from it. They change their device, and so are new tensors."""
        if (shelf := self.store.shelf) is None:
            return
        shelve = shelve and self.shelf_for(state.parameter) is not None
        for entry in (optimizer.state.get(state.parameter) for optimizer in self._optimizers()):
            if not isinstance(entry, dict):
                continue
            for key, old in entry.items():
                if not (isinstance(old, Tensor) and old.ndim and internals.has_own_memory(old)):
                    continue
                if shelve and not old.is_cpu:
                    entry[key] = slices.copy(shelf.zeros(Kind.STATE, old, old.dtype), old)
                elif not shelve and shelf.holds(old):
                    entry[key] = slices.copy(state.blank(old, old.dtype), old)

    def _send(self, parts: Iterable[Part]) -> None:
        leaving = [(tensor, kind) for tensor, kind, away in parts if away]
        for tensor, kind in leaving:
            self.store.adopt(tensor, kind)
        self.store.release([tensor for tensor, _ in leaving])

    def _parts(self, state: ParameterState) -> Iterator[Part]:
        weight, away = state.parameter, self.placement.away
        is_trained = (weight, Kind.WEIGHT) in away or (
            weight.requires_grad and (weight, Kind.FROZEN) not in away
        )
        entries = [optimizer.state.get(weight) for optimizer in self._optimizers()]
        moments = [each for each in tensors_in(entries) if each.ndim]
        kinds: dict[Kind, list[Any]] = {
            Kind.WEIGHT if is_trained else Kind.FROZEN: [weight]
            * (not self.visits.is_here(weight)),
            Kind.STATE: [state.extra(), *moments, *state.averages],
            Kind.GRADIENT: self._sum_of(weight),
        }
        for kind, tensors in kinds.items():
            for tensor in tensors:
                if tensor is not None and internals.has_own_memory(tensor):
                    yield tensor, kind, (weight, kind) in away

    def _sum_of(self, weight: Tensor) -> list[Tensor]:
        """`.grad`, and its remainder if it has one."""
        grad = weight.grad
        if grad is None or grad.requires_grad or not internals.has_own_memory(grad):
            return []
        low = self._gradients.remainders.of(grad)
        return [grad] if low is None else [grad, low]

    def send_gradients(self, weights: Iterable[Tensor], complete: bool) -> None:
        """Backward has left their block. If it comes back, it adds to them where they are."""
        store, sent = self.store, []
        for weight in weights:
            sent += (parts := self._sum_of(weight))
            final = complete and weight in self.placement.written_once and len(parts) == 1
            if final and parts[0].is_cpu and not store.holds(parts[0]):
                squares = Kernels.sum_squares(self.kernels, parts)[0]
                store.adopt(parts[0], Kind.GRADIENT, final=True)
                self.kernels.note_squares(parts[0], squares)
            for part in parts:
                store.adopt(part, Kind.GRADIENT)
        store.release(sent)

    def zeros(
        self, weight: Tensor, kinds: Sequence[Kind], like: Tensor, dtype: torch.dtype, shape: Any
    ) -> Tensor | None:
        """In the store, if one of these kinds is placed there for the weight."""
        if Kind.FROZEN in kinds and weight in self.placement.shelved and weight.is_cpu:
            assert self.store.shelf is not None
            with storages.unobserved():
                return self.store.shelf.zeros(Kind.FROZEN, like, dtype, shape)
        for kind in kinds if weight.device == self.store.device else ():  # it may have yet to move
            if (weight, kind) in self.placement.away:
                with storages.unobserved():
                    return self.store.zeros(kind, like, dtype, shape)
        return None


class _Address(Home):
    """The home of one parameter's tensors, as the placement has it at the time."""

    def __init__(self, residence: Residence, state: ParameterState) -> None:
        self._residence, self._state = residence, state

    def is_away(self) -> bool:
        away, weight = self._residence.placement.away, self._state.parameter
        return (weight, Kind.WEIGHT) in away or (weight, Kind.FROZEN) in away

    def device_of(self, weight: Tensor) -> torch.device:
        residence = self._residence
        is_shelved = weight in residence.visits or weight in residence.placement.shelved
        return residence.store.device if is_shelved else weight.device

    def for_weight(self, like: Tensor, dtype: torch.dtype) -> Tensor | None:
        kinds = Kind.WEIGHT, Kind.FROZEN
        return self._residence.zeros(self._state.parameter, kinds, like, dtype, None)

    def for_gradient(self, like: Tensor, dtype: torch.dtype) -> Tensor | None:
        return self._residence.zeros(self._state.parameter, [Kind.GRADIENT], like, dtype, None)

    def for_state(
        self, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor | None:
        return self._residence.zeros(self._state.parameter, [Kind.STATE], like, dtype, shape)

    def shelves_moments(self) -> bool:
        return self._residence.shelf_for(self._state.parameter) is not None

    def for_moment(
        self, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor | None:
        if (shelf := self._residence.shelf_for(self._state.parameter)) is None:
            return self.for_state(like, dtype, shape)
        with storages.unobserved():
            return shelf.zeros(Kind.STATE, like, dtype, shape)

    def unshelve_moments(self) -> None:
        self._residence.move_moments(self._state, shelve=False)

    def put_away(self) -> None:
        self._residence.put_away(self._state)
