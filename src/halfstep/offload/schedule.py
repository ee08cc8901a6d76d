"""Bring each block's tensors in ahead of its use, and let them go behind it.

The order of a model's blocks is taken from its last forward pass. A wrong guess costs only time.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.containers import tensors_in
from halfstep.memory import storages
from halfstep.offload.inventory import Block
from halfstep.offload.placement import Kind, Placement
from halfstep.offload.store import Store
from halfstep.offload.visits import Visits
from halfstep.tensors import HALF, total_bytes
from halfstep.wrappers import Layer, Order

Use = tuple[int, bool]  # a block, and whether it is its backward

_MOST_CALLS = 64  # of each block in one pass; more show that they are called without their model


class Schedule:
    """Keeps the blocks that are in memory within the placement's window."""

    def __init__(
        self, store: Store, visits: Visits, send: Callable[[Sequence[Tensor], bool], None]
    ) -> None:
        """`send` takes weights whose gradients may leave, and whether those seem complete."""
        self._store, self.visits, self._send = store, visits, send
        self._orders: dict[nn.Module | None, list[int]] = {}
        self._model: nn.Module | None = None
        self._calls: list[int] = []
        self._present: dict[Tensor, None] = {}  # that have been asked for, and not released
        self._sums: list[tuple[Tensor, Tensor]] = []  # of those, each with its memory as it came
        self._in_backward: int | None = None  # the block that it has reached
        self._met: set[int] = set()  # blocks that have been called, other than in compiled code
        self.follow((), Placement())

    def follow(self, blocks: Sequence[Block], placement: Placement) -> None:
        def away(block: Block, *kinds: Kind) -> list[Tensor]:
            return [w for w in block.weights if any((w, kind) in placement.away for kind in kinds)]

        self._blocks, self._window, self._present = list(blocks), placement.window, {}
        self._weights = [away(block, Kind.WEIGHT, Kind.FROZEN) for block in blocks]
        self._summed = [away(block, Kind.GRADIENT) for block in blocks]
        self._tables = [i for i, each in enumerate(blocks) if isinstance(each.module, nn.Embedding)]

    def weights_of(self, block: int) -> Sequence[Tensor]:
        return self._blocks[block].weights if block < len(self._blocks) else ()

    def has_missed_most(self) -> bool:
        """Whether most blocks whose weights are away have never told it of a call."""
        away = {index for index, weights in enumerate(self._weights) if weights}
        return len(away - self._met) > len(away & self._met)

    def begin_forward(self, model: nn.Module | None) -> None:
        if self._calls:
            self._orders[self._model] = self._calls
        self._model, self._calls, self._in_backward = model, [], None

    def enter(self, block: int) -> tuple[list[int], int]:
        """A block's forward begins. Returns the call, for `reach`."""
        order, place = self._orders.get(self._model, []), len(self._calls)
        self._met.add(block)
        if block not in order:
            owner = self._blocks[block].model
            order = [index for index, each in enumerate(self._blocks) if each.model is owner]
        if internals.in_backward():  # a stock checkpoint runs it again
            return order, order.index(block)
        if order[place : place + 1] != [block]:
            place = order.index(block)
        self._calls.append(block)
        ahead = ((each, False) for each in order[place + 1 :])
        back = ((each, True) for each in reversed(order) if torch.is_grad_enabled())
        self._use((block, False), chain(ahead, back))
        call = self._calls, len(self._calls) - 1
        if len(self._calls) > _MOST_CALLS * len(self._blocks):
            self.begin_forward(None)
        return call

    def leave(self) -> None:
        """A block's forward has returned."""
        if self._window:
            self._store.arrive()

    def reach(self, block: int, calls: list[int], place: int) -> None:
        """Backward has come to a block."""
        left, self._in_backward = self._in_backward, block
        if left == block or not self._window:
            return
        if left is None:  # the model's own code may have used weights outside their blocks
            self._release(chain(*self._weights))
        else:
            self._send(self._summed[left], True)
        # A head may use a table's weight without calling any module.
        tables = [each for each in self._tables if each not in (block, left)]
        self._send([w for each in tables for w in self._summed[each] if w.grad is not None], False)
        self._release(weight for each in tables for weight in self._weights[each])
        self._use((block, True), ((each, True) for each in reversed(calls[:place])))

    def end_backward(self, *, complete: bool) -> None:
        self._in_backward = None
        if complete:
            self._send(list(chain(*self._summed)), True)
        self.sweep()

    def sweep(self) -> None:
        """Release all that is away, whoever has used it."""
        self._present, self._sums = {}, []
        if not internals.in_backward():  # one that has failed may have left them
            self.visits.end_backward()
        grads = (weight.grad for weight in chain(*self._summed))
        self._release(chain(*self._weights, (grad for grad in grads if grad is not None)))

    def _release(self, tensors: Iterable[Tensor]) -> None:
        if unwanted := [tensor for tensor in tensors if tensor not in self._present]:
            self._store.release(unwanted)

    def _needs(self, block: int, backward: bool) -> tuple[list[Tensor], list[Tensor], int]:
        """What it reads, what it adds to, and the bytes of the gradients that it will make."""
        if not backward:
            return self._weights[block], [], 0
        sums = [weight.grad for weight in self._summed[block] if weight.grad is not None]
        new = total_bytes(weight for weight in self._summed[block] if weight.grad is None)
        # On a device the second pass widens a 16-bit sum, which is then there in both forms.
        new += 2 * total_bytes(each for each in sums if each.dtype in HALF and not each.is_cpu)
        return [] if block in self._tables else self._weights[block], sums, new

    def _use(self, now: Use, coming: Iterable[Use]) -> None:
        if not self._window:
            return
        weights, sums, new = self._needs(*now)
        wanted = dict.fromkeys((*weights, *sums))
        flying = self._store.in_flight  # one arrives, and any others are still leaving
        leaving = self._window * (flying - 1) // (flying + 1)
        room, ahead = self._window - leaving - total_bytes(wanted) - new, []
        for use in coming:
            read, added, _ = self._needs(*use)
            read, added = ([t for t in each if t not in wanted] for each in (read, added))
            # The gradients that it makes take the room of those that leave before it begins.
            if (room := room - total_bytes((*read, *added))) < 0:
                break
            wanted |= dict.fromkeys((*read, *added))
            ahead.append((read, added))
        store, before, self._present = self._store, self._present, wanted
        # A sum that has moved to fp32 is the same object, and has left its old memory here.
        store.release([old for grad, old in self._sums if grad.dtype is not old.dtype])
        self._sums = [(grad, grad.detach()) for grad in chain(sums, *(x for _, x in ahead))]
        self._release(before)
        store.fetch(weights)
        store.fetch(sums, write=True)
        for read, added in ahead:
            store.prefetch([tensor for tensor in read if tensor not in before])
            store.prefetch([tensor for tensor in added if tensor not in before], write=True)


class Streams(Layer):
    """On a block's `forward`: tells the schedule of the call, and later of its backward."""

    order = Order.BUFFERS

    def __init__(self, schedule: Schedule, block: int, before: Callable[[], None]) -> None:
        self.schedule, self.block, self.before = schedule, block, before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schedule = self.schedule
        if internals.is_transforming():
            schedule.visits.refuse_tracing(schedule.weights_of(self.block))
            return self.inner(*args, **kwargs)
        with storages.unobserved():
            self.before()
            call = schedule.enter(self.block)
            given = {tensor.grad_fn for tensor in tensors_in((args, kwargs))}
        with schedule.visits.forward(schedule.weights_of(self.block)) as visitors:
            result = self.inner(*args, **kwargs)
        schedule.leave()
        if torch.is_grad_enabled():
            with storages.unobserved():
                nodes: set[Any] = {tensor.grad_fn for tensor in tensors_in(result)}
                for node in nodes - given - {None}:
                    node.register_prehook(partial(self._reached, call, visitors))
        return result

    def _reached(
        self, call: tuple[list[int], int], visitors: Sequence[Tensor], grads: object
    ) -> None:
        visits, is_recorded = self.schedule.visits, torch.is_grad_enabled()
        with storages.unobserved(), torch.no_grad():
            visits.backward([each for each in visitors if visits.is_here(each)])
            self.before()
            self.schedule.reach(self.block, *call)
            visits.backward(visitors, is_recorded=is_recorded)
