"""Use offloaded tensors outside the schedule, and leave none of them in memory afterwards.

A moving average does so twice: when it follows the masters, and when it is called as a teacher.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from halfstep import devices, internals
from halfstep.devices.late import moved_to
from halfstep.kernels.pieces import Row
from halfstep.memory import storages
from halfstep.offload.store import Store
from halfstep.weights import slices
from halfstep.wrappers import Layer, Order

_SHARE = 48  # bytes of the window for each element of a slice: a row has 10, and two are there
_SMALLEST, _LARGEST = 1 << 15, 1 << 21  # elements of a slice


def in_batches(store: Store, window: int, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """The rows that are in memory, then the others a slice at a time, with the next on its way."""
    here, away, size = list[Row](), list[Row](), min(max(window // _SHARE, _SMALLEST), _LARGEST)
    for row in rows:  # a device's kernels use pinned memory where it is
        if row[0].is_cpu and any(map(store.holds, _tensors(row))):
            away += slices.cut(tuple(row), size)
        else:
            here.append(row)
    yield here
    for row, following in pairwise([*away, ()]):
        store.prefetch(_tensors(following))
        yield [row]
        store.release(_tensors(row))


def _tensors(row: Row) -> list[Tensor]:
    return [tensor for tensor in row if tensor is not None]


class Fetches(Layer):
    """On a `forward` of the copy: releases the module's weights after the call.

    That of a block also fetches them before.
    """

    order = Order.BUFFERS

    def __init__(self, store: Store, *, is_block: bool) -> None:
        self.store, self.is_block = store, is_block

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if internals.is_transforming() or devices.planned():
            return self.inner(*args, **kwargs)
        weights = list(self.wrapper.module.parameters())
        with ExitStack() as stack:
            stack.callback(self._release, weights)
            if self.is_block:
                with storages.unobserved():
                    self.store.fetch(weights)
                    self._bring_shelved(stack)
            return self.inner(*args, **kwargs)

    def _bring_shelved(self, stack: ExitStack) -> None:
        """Copies stand in for those that wait as CPU tensors, and a graph may keep the copies."""
        for module in () if self.store.shelf is None else self.wrapper.module.modules():
            table, _ = internals.member_tables(module)
            for name, weight in internals.own_parameters(module).items():
                if weight.is_cpu:
                    stack.callback(table.__setitem__, name, weight)
                    table[name] = nn.Parameter(moved_to(self.store.device, weight.data), False)

    def _release(self, weights: list[nn.Parameter]) -> None:
        with storages.unobserved():
            self.store.release(weights)
