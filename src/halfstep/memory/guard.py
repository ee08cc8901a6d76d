"""Notice that a measured pass is going far over its budget, before it has the memory.

A pass that is only a little over runs to its end, so that its error can say what would be enough.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import internals
from halfstep.containers import map_nested
from halfstep.internals.generated import LineWatch, is_compiled_node
from halfstep.memory import storages
from halfstep.memory.footprint import Footprint
from halfstep.memory.heap import Heap
from halfstep.memory.profiler import Profiler
from halfstep.memory.program import flatten, traits_of
from halfstep.tensors import total_bytes

_SHARE, _BYTES = 0.15, 32 << 20


def far_over(limit: int) -> int:
    """The count of bytes at which a pass is not left to finish."""
    return int((1 + _SHARE) * limit) + _BYTES


def guard_of_pass(
    device: torch.device,
    footprint: Footprint,
    heap: Heap,
    limit: int | None,
    may_compile: Callable[[], bool],
) -> "Guard":
    """One that leaves a pass of training when that is far over `limit`, if there is one."""
    # A rank that left its pass would leave the others waiting in a collective, and FSDP
    # with a unit that is still gathered.
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    ceiling = math.inf if limit is None or has_peers or footprint.gathered else far_over(limit)
    least = footprint.smallest or footprint
    guard = Guard(device, least, least.fixed, heap, ceiling, _leave_pass, may_compile)
    guard.peak = max(guard.peak, least.at_update)
    return guard


def _leave_pass() -> None:
    raise torch.OutOfMemoryError("This pass is far over its memory budget.")


class Guard(Profiler):
    """A profiler that raises the alarm, and has the heap checked as it goes.

    Attributes:
        peak: The most bytes so far, with the `fixed` ones.
        is_blind: Whether some compiled code has not shown its buffers.
    """

    def __init__(
        self,
        device: torch.device,
        footprint: Footprint,
        fixed: int,
        heap: Heap,
        ceiling: float,
        alarm: Callable[[], None],
        may_compile: Callable[[], bool],
    ) -> None:
        """`alarm` is called at every sample once `peak` has passed `ceiling`."""
        super().__init__(device, footprint.tensors)
        self.peak = self._fixed = fixed
        self.ceiling, self._heap, self._alarm, self._latest = ceiling, heap, alarm, 0
        self._with_gradients, self._gathers = not footprint.has_all_gradients, footprint.gathered
        self._foreseen: dict[str, int] = {}
        self.is_blind, self._before_line = False, 0
        self._may_compile, self._is_watching = may_compile, False
        self._watched: list[range] = []  # the creation orders of the nodes that it has seen made

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A measured pass runs the same code as any other."""
        return True

    @contextmanager
    def watching_forward(self) -> Iterator[None]:
        """The context for a call of a model."""
        if self._is_watching:
            yield
            return
        self._is_watching, start = True, internals.next_creation_order()
        try:
            with self, self._line_watch() if self._may_compile() else nullcontext():
                yield
        finally:
            self._is_watching = False
            self._watched.append(range(start, internals.next_creation_order()))

    def rerunning(self, orders: Sequence[int] = ()) -> AbstractContextManager[None]:
        """Watched only if its first run was: under a mode, some operations save other tensors."""
        was_watched = all(any(order in each for each in self._watched) for order in orders)
        return self.watching_forward() if was_watched else nullcontext()

    def _line_watch(self) -> LineWatch:
        return LineWatch(self._after_line, reads=True)

    def _after_line(self, values: list[Any]) -> None:
        """What a line of compiled code has freed was still there as it made its results."""
        with storages.unobserved():
            tensors = flatten(values)
            if self._gathers:
                self._leave_out_weights(tensors)
            made = self.track_all(tensors)
        self.sample(max(0, self._before_line + made - self.live) if made else 0)

    def _after_graph(self, watch: LineWatch, *_: Any) -> None:
        self.is_blind |= not watch.has_seen

    def scratch_of(self, node: Any, made: Any, given: Any) -> int:
        """A compiled graph's has been counted line by line."""
        is_counted = is_compiled_node(node) and not self.is_blind
        return 0 if is_counted else super().scratch_of(node, made, given)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._gathers:
            self._leave_out_weights(args)
        # A device refuses what it does not have. The host grants it, and then kills the process.
        if self.device.type == "cpu" and (coming := self._foresee(func, args, kwargs or {})):
            self._note_peak(coming)
            self._note_rise(coming)
            self._heap.check()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def sample(self, scratch: int = 0) -> None:
        super().sample(scratch)
        self._note_rise(scratch)
        self._latest, self._before_line = self.live + self.gradients, self.live
        self._heap.check()

    @property
    def freed(self) -> int:
        """Since the last sample."""
        return max(0, self._before_line - self.live)

    def begin_backward(
        self, loss: Tensor, scratch: int, compiled: list[Any], hooks: ExitStack
    ) -> int:
        """Count the loss, which took `scratch` more for a while. Returns its stretch's number.

        The alarm waits for the first node, from where an error unwinds the backward pass.
        `compiled`: the nodes of compiled graphs.
        """
        ceiling, self.ceiling = self.ceiling, math.inf
        stretch = self.mark()
        for node in compiled:
            (watch := self._line_watch()).around(node, hooks)
            hooks.enter_context(node.register_hook(partial(self._after_graph, watch)))
        self.watch_backward(loss, hooks)
        self.sample(scratch)
        self.ceiling = ceiling
        if loss.grad_fn is not None:
            hooks.enter_context(loss.grad_fn.register_prehook(lambda _: self.sample()))
        return stretch

    def _leave_out_weights(self, args: Any) -> None:
        """FSDP makes a unit's whole weights in its first call. The footprint has room for them."""
        with storages.unobserved():
            for weight in flatten([*args]):
                if type(weight) is nn.Parameter:
                    self._resident.add(key := id(weight.untyped_storage()))
                    self._untrack(key)

    def _note_level(self, more: int) -> None:
        super()._note_level(more)
        self._note_peak(more)

    def _note_peak(self, more: int) -> None:
        self.peak = max(
            self.peak, self._fixed + self.live + more + self.gradients * self._with_gradients
        )
        if self.peak > self.ceiling:
            self._alarm()

    def _note_rise(self, more: int) -> None:
        self._heap.allow_for(self.live + self.gradients + more - self._latest)

    def _foresee(self, func: Any, args: Any, kwargs: dict[str, Any]) -> int:
        """The bytes that an operation will return, if its arguments' shapes say that."""
        traits = traits_of(func)
        if traits.view or traits.writes or not (traits.replayable and traits.makes_tensors):
            return 0
        given = flatten([*args, *kwargs.values()])
        if kwargs.get("device") not in (None, self.device):
            return 0
        with storages.unobserved():
            tensors = (each for each in given if isinstance(each, Tensor))
            if not all(storages.is_plain(each) and each.is_cpu for each in tensors):
                return 0
            key = repr((func, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in given]))
            if key not in self._foreseen:
                self._foreseen[key] = _on_meta(func, args, kwargs)
            return self._foreseen[key]


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    args, kwargs = map_nested(lambda each: torch.empty_like(each, device="meta"), (args, kwargs))
    given = {id(x.untyped_storage()) for x in flatten([*args]) if isinstance(x, Tensor)}
    others = {"device": torch.device("meta"), "generator": None}
    if not given and "device" not in kwargs:
        return 0
    try:
        result = func(*args, **{name: others.get(name, value) for name, value in kwargs.items()})
    except Exception:  # the size depends on values, or the real call is about to say what is wrong
        return 0
    made = (x for x in flatten([result]) if isinstance(x, Tensor) and storages.has_storage(x))
    return total_bytes(x for x in made if id(x.untyped_storage()) not in given)
