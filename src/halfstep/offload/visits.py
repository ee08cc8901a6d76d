"""Frozen weights of a GPU's model that wait in files, and visit the device while their block runs.

No kernel can address a file, so between visits such a weight is a CPU tensor. It can be read and
edited as one, and torch refuses to combine it with the device's tensors.

What a forward pass has saved of it refers to one storage on the device, which gets the values again
for the block's backward. In between that storage holds NaN, so a use that nothing has foreseen
neither crashes nor gives a plausible number.
"""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import internals
from halfstep.devices.pinned import Feed
from halfstep.memory import storages
from halfstep.memory.storages import as_bytes
from halfstep.offload.placement import Kind
from halfstep.offload.store import Store
from halfstep.weights import fp32_sums, slices
from halfstep.weights.state import ParameterState

_WAY_OUT = "Use offload='cpu', which keeps them in the host's memory as tensors of the device."
_MOST_CALLS = 1 << 14  # that are remembered


class _Call(NamedTuple):
    """Of a block: the places of its backward nodes in their order, and what those need."""

    start: int
    stop: int
    weights: Sequence[Tensor]


class _Visit(NamedTuple):
    """A weight on the device."""

    home: Tensor
    storage: UntypedStorage


class Visits:
    """The weights that are on a store's shelf, and those of them that are on its device now."""

    def __init__(self, store: Store) -> None:
        self._device, self._shelf = store.device, store.shelf
        self._shelved: dict[Tensor, ParameterState] = {}
        self._saved_on: dict[Tensor, UntypedStorage] = {}
        self._here: dict[Tensor, _Visit] = {}
        self._callers: list[Tensor] = []  # the weights of the blocks whose forward is running
        self._in_backward: Sequence[Tensor] = ()
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS)
        self._feed = None if store.shelf is None else Feed(store.device)
        self._lock = threading.RLock()  # backward runs on the device's thread and on the caller's

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._shelved

    def is_here(self, weight: Tensor) -> bool:
        return weight in self._here

    def shelve(self, state: ParameterState) -> None:
        """Also if the user has moved or replaced its data. A mapped checkpoint keeps it."""
        weight, shelf = state.parameter, self._shelf
        assert shelf is not None
        if weight not in self._here:
            if weight.is_cpu:
                shelf.adopt(weight, Kind.FROZEN)
            if not shelf.holds(weight):
                weight.data = slices.copy(shelf.zeros(Kind.FROZEN, weight, weight.dtype), weight)
            self._shelved[weight] = state

    def unshelve(self, weight: Tensor) -> None:
        if weight in self._shelved and weight not in self._here:
            if weight.is_cpu:
                weight.data = slices.copy(torch.empty_like(weight, device=self._device), weight)
            del self._shelved[weight]

    def move_newcomers(self, blocks: Iterable[nn.Module]) -> None:
        """A new adapter is made on the device of its base weight, which was the CPU just then."""
        for block in blocks if self._shelved else ():
            weights = list(block.parameters())
            if any(map(self._shelved.__contains__, weights)):
                for tensor in (*weights, *block.buffers()):
                    if tensor.is_cpu and tensor not in self._shelved:
                        tensor.data = tensor.data.to(self._device)

    def refuse_tracing(self, weights: Iterable[Tensor]) -> None:
        if self._shelved and any(w in self._shelved and w.is_cpu for w in weights):
            raise RuntimeError(
                "torch.compile and torch.func cannot bring frozen weights from a folder to the "
                f"GPU. {_WAY_OUT}"
            )

    @contextmanager
    def forward(self, weights: Iterable[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Around a block's forward. Gives what its backward needs, for `backward`."""
        before, start = self._callers, internals.next_creation_order()
        self._callers = [*before, *filter(self._shelved.__contains__, weights)]
        try:
            self._follow()
            yield self._callers
            if self._callers and (stop := internals.next_creation_order()) > start:
                self._calls.append(_Call(start, stop, self._callers))
        finally:
            self._callers = before
            self._follow()

    def watch_backward(self, loss: Tensor, hooks: ExitStack) -> None:
        """Find every way into a block: a cache or an auxiliary loss passes by what it returns."""
        if not self._calls:
            return
        nodes = sorted(fp32_sums.graph_of(loss), key=internals.creation_order)
        orders, call_of = list(map(internals.creation_order, nodes)), dict[Any, _Call]()
        for call in reversed(self._calls):  # so a block within another comes later
            inside = nodes[bisect_left(orders, call.start) : bisect_left(orders, call.stop)]
            call_of.update(dict.fromkeys(inside, call))
        entries: set[Any] = {loss.grad_fn}
        for node in nodes:
            ahead = (each for each, _ in node.next_functions)
            entries.update(each for each in ahead if call_of.get(each) is not call_of.get(node))
        for node in entries & call_of.keys():
            hooks.enter_context(node.register_prehook(partial(self._entered, call_of[node])))

    def _entered(self, call: _Call, grads: object) -> None:
        self.backward(call.weights, is_recorded=torch.is_grad_enabled())

    def backward(self, weights: Sequence[Tensor], *, is_recorded: bool = False) -> None:
        """Backward has come to a block that needs these. `is_recorded`: it makes a graph."""
        if weights and is_recorded:
            raise RuntimeError(
                "create_graph=True would use frozen weights after they have gone back from the GPU "
                f"to their folder. {_WAY_OUT}"
            )
        if weights and not self._in_backward:  # it need not be `run.backward`
            internals.after_backward(self.end_backward)
        self._in_backward = weights
        self._follow()

    def end_backward(self) -> None:
        self.backward(())

    def _follow(self) -> None:
        wanted = dict.fromkeys((*self._in_backward, *self._callers))
        if not (wanted or self._here):
            return
        is_saved = torch.is_grad_enabled() or internals.in_backward()
        with self._lock, storages.unobserved(), torch.inference_mode(False), torch.no_grad():
            for weight in [each for each in self._here if each not in wanted]:
                self._dismiss(weight)
            if coming := [w for w in wanted if w not in self._here and self._is_wanted(w)]:
                self._bring(coming, is_saved)

    def _is_wanted(self, weight: Tensor) -> bool:
        """A graph may have saved a weight that has come back to the device for good since."""
        return weight.is_cpu or weight in self._saved_on

    def _bring(self, weights: list[Tensor], is_saved: bool) -> None:
        assert self._feed is not None
        homes = [weight.data for weight in weights]
        for weight, home, data in zip(weights, homes, self._feed.bring(homes), strict=True):
            storage = data.untyped_storage()
            if is_saved:
                kept = self._saved_on.get(weight)
                if kept is not None and kept.nbytes() == storage.nbytes():
                    internals.swap_memory(kept, storage)
                    storage = kept
                self._saved_on[weight] = storage
            storages.count_as_weight(storage)
            weight.data = storages.view(storage, (home.dtype, 0, tuple(home.shape), home.stride()))
            self._here[weight] = _Visit(home, storage)
            internals.mark_unwritten(as_bytes(storage))

    def _dismiss(self, weight: Tensor) -> None:
        assert self._feed is not None
        home, storage = self._here[weight]
        if (state := self._shelved.get(weight)) is not None:
            state.loans.recall()
        was_written = internals.was_written(as_bytes(storage))
        is_same = weight.untyped_storage() is storage and weight.shape == home.shape
        if is_same and was_written:
            slices.copy(home, weight)
        if is_same:
            weight.data = home
        elif weight.untyped_storage() is storage:  # the block has given it other data
            weight.data = weight.data.clone()
        del self._here[weight]
        if storage is self._saved_on.get(weight):
            self._feed.free(storage)
