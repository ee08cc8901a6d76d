"""Hand freed host memory back to the system, when the process is about to outgrow its budget.

glibc keeps freed blocks of up to 32 MiB, and tensors of other sizes often cannot use them. Its
settings for that cannot be restored once they are changed, so the heap is trimmed instead. Trimmed
pages must be faulted in again, so that happens only near the limit.
"""

import ctypes
import functools
import mmap
import os
import sys
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from halfstep import internals
from halfstep.internals.generated import LineWatch, is_compiled_node
from halfstep.memory import stock_checkpoints
from halfstep.memory.program import traits_of
from halfstep.weights import fp32_sums

_TOLERANCE, _SPARE = 0.05, 12 << 20  # the share of the budget, and the bytes, that may lie unused
_LEAST_GAIN = 4 << 20  # bytes of growth since the last trim, below which another is not worth it
_PAUSE = 2e-4  # seconds between two looks; no more than a few MiB can be touched in that time
_BETWEEN_BASES = 16  # passes


@functools.cache
def _malloc_trim() -> Callable[[Any], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim() -> None:
    """Give the heap's free pages back. With a C library other than glibc this does nothing."""
    if (release := _malloc_trim()) is not None:
        release(ctypes.c_size_t(0))


def _resident() -> int:
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(file, 128).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(file)


class Heap:
    """Keeps resident memory near `limit` bytes above what the process holds for other purposes."""

    def __init__(self, limit: int, on_host: bool) -> None:
        self._limit = limit
        self._largest = 0  # bytes that one operation is known to add
        # A loss can add many times as much as any layer. To keep that room all through a pass
        # would leave the layers little heap, and have it trimmed in each of them.
        self._largest_in_region, self._is_in_region = 0, False
        self._ceiling = 0.0  # the bytes over the base at which it is trimmed
        self._on = on_host and _malloc_trim() is not None and os.path.exists("/proc/self/statm")
        self._base: int | None = None  # resident bytes that the budget does not count
        self._lowest = 0  # resident bytes since the last trim
        self._passes, self._near_until = 0, -1
        self._next_look = 0.0

    @property
    def is_near(self) -> bool:
        """Whether this pass or the last came close, so that every operation needs a look."""
        return self._passes <= self._near_until

    def begin(self, held: int, reserved: int = 0) -> None:
        """A pass starts, and `held` of the budget's bytes exist.

        A plan that has `reserved` some bytes leaves room below those, and so needs no tolerance.
        """
        tolerated = (1 + _TOLERANCE) * self._limit + _SPARE
        self._ceiling = self._limit - reserved if reserved else tolerated
        self._passes += 1
        # The first steps load libraries and kernels, and later the program may grow or shrink.
        is_due = self.is_near and (self._passes <= 3 or self._passes % _BETWEEN_BASES == 0)
        if self._on and (self._base is None or is_due):
            trim()
            self._lowest = _resident()
            self._base = self._lowest - held

    def allow_for(self, rise: int) -> None:
        """Keep room for an operation that adds so many bytes. The last look may have kept less."""
        if rise > self._largest:
            self._largest, self._next_look = rise, 0.0
        if self._is_in_region and rise > self._largest_in_region:
            self._largest_in_region, self._next_look = rise, 0.0

    def _move(self, *, into_region: bool) -> None:
        if self._is_in_region and not into_region:
            self._next_look = 0.0
        self._is_in_region = into_region

    @contextmanager
    def in_region(self, regions: list[int]) -> Iterator[None]:
        """Around a region's forward, if each operation of the pass is checked.

        Adds to `regions` the creation orders at which its backward nodes start and stop.
        """
        if self._is_in_region:
            yield
            return
        start = internals.next_creation_order()
        self._move(into_region=True)
        try:
            yield
        finally:
            self._move(into_region=False)
            regions += start, internals.next_creation_order()

    def check(self, coming: int = 0) -> None:
        """Trim if the next operation, or `coming` more bytes, could pass the limit."""
        if self._base is None or (not coming and time.monotonic() < self._next_look):
            return
        now = _resident()
        self._lowest = min(self._lowest, now)
        if 2 * (now - self._base + max(coming, self._largest) - _SPARE) > self._limit:
            self._near_until = self._passes + 1
        rise = self._largest_in_region if self._is_in_region else self._largest
        expected = now - self._base + max(coming, rise)
        if expected > self._ceiling and now - self._lowest >= _LEAST_GAIN:
            trim()
            self._lowest = _resident()
        self._next_look = time.monotonic() + _PAUSE

    def watching_forward(self) -> AbstractContextManager[object]:
        """Check after each operation, if the limit is near."""
        return _Checking(self) if self.is_near else nullcontext()

    def watch_backward(
        self, loss: Tensor, regions: Sequence[int], hooks: ExitStack, *, is_measured: bool
    ) -> None:
        """Check before each backward node until `hooks` closes, if the limit is near.

        A measured pass always needs to know where it is, and watches compiled lines itself.
        """
        if not (self.is_near or (is_measured and self._on)):
            return
        hooks.callback(self._move, into_region=False)
        self._watch(regions, is_measured, fp32_sums.graph_of(loss), hooks)

    def _watch(
        self, regions: Sequence[int], is_measured: bool, nodes: list[Any], hooks: ExitStack
    ) -> None:
        watch = functools.partial(self._watch, regions, is_measured)
        for node in nodes:
            stock_checkpoints.follow_reentrant(node, self, watch, hooks, self.watching_forward)
            if not isinstance(node, internals.AccumulateGrad):
                is_in_region = bisect_right(regions, internals.creation_order(node)) % 2 == 1
                before = functools.partial(self._before_node, is_in_region)
                hooks.enter_context(node.register_prehook(before))
            if is_compiled_node(node) and not is_measured:
                LineWatch(self.before_replay, reads=False).around(node, hooks)

    def _before_node(self, is_in_region: bool, _: object) -> None:
        self._move(into_region=is_in_region)
        self.check()

    def before_replay(self, _: object) -> None:
        """As the observer of a replay."""
        self.check()

    def during_replay(self, *_: object) -> None:
        """As the observer of a replay."""
        self.check()


def steady() -> Callable[[], None]:
    """What to call between the slices of a long walk, so that their temporaries do not pile up.

    Each may land in another free block, and a step can leave several budgets' worth of those.
    """
    heap = Heap(0, on_host=True)
    heap.begin(0)
    return heap.check


class _Checking(internals.QuickDispatchMode):
    """Has the heap checked before each operation of a forward pass."""

    supports_higher_order_operators = True

    def __init__(self, heap: Heap) -> None:
        super().__init__()
        self._heap = heap

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._heap.check()
        return traits_of(func).call(*args, **(kwargs or {}))
