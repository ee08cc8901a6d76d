"""Count the bytes that are alive through a pass, for a budget and for the report.

Backward is watched by hooks on its nodes, because under a dispatch mode torch switches to other
gradient formulas, and the bits would change. Only a budget watches forward. The report starts from
the finished graph, because a dispatch mode would switch `torch.compile` off.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import internals
from halfstep.memory import formulas, stock_checkpoints, storages
from halfstep.memory.census import Census, Extent
from halfstep.memory.program import flatten, traits_of
from halfstep.memory.replay import Replayer, Storages
from halfstep.memory.scratch import Lstm, of_call
from halfstep.ops import sums, wide
from halfstep.tensors import size_of, total_bytes
from halfstep.weights import fp32_sums
from halfstep.weights.gradients import bytes_of_sum

_EARLY, _GAP = (1, 2, 3, 100), 1000  # the report measures these passes, and then every 1000th
_POINTS = 200  # of each half of the curve


class Meter(internals.TorchDispatchMode):
    """Counts each storage on one device for as long as it lives. Subclasses keep the samples."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, resident: Iterable[Tensor]) -> None:
        super().__init__()
        self.live = self.gradients = 0
        self.device = device
        self._resident = storages.ids_of(resident)
        self._summed: dict[Tensor, int] = {}  # the bytes of each `.grad` that is counted already
        self._tracked: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}
        self._at_unpacking = 0  # the live bytes, as a node takes what a stock checkpoint has made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = traits_of(func).call(*args, **(kwargs or {}))
        made = self.track_all(results := flatten(result))
        if self.device.type == "cpu":
            self.sample(of_call(func, args, results))
        else:  # cuDNN converts a convolution's operands to layouts of its own
            self.sample(made + _bytes(args[:2]) if "convolution" in str(func) else 0)
        return result

    def sample(self, scratch: int = 0) -> None:
        """Note the bytes that are alive, with `scratch` more that no tensor shows."""
        raise NotImplementedError

    def track(self, storage: UntypedStorage) -> int:
        """Count it for as long as it lives. Returns its size, if it is new or has grown."""
        key = id(storage)
        if (known := self._tracked.get(key)) is not None:
            if self.used_of(storage.nbytes()) <= known[1]:
                return 0
            self._untrack(key)  # `resize_`, or an `out=` argument
        if key in self._resident or storage.device != self.device:
            return 0
        if storages.counts_as_weight(storage):
            return 0
        size = self.used_of(storage.nbytes())
        self._tracked[key] = (weakref.ref(storage, partial(_freed, weakref.ref(self), key)), size)
        self.live += size
        return size

    def used_of(self, size: int) -> int:
        """Of a storage of this size, the bytes that take memory."""
        return size

    def track_all(self, values: Iterable[Any]) -> int:
        """Count the tensors among `values`. Returns the size of the new ones."""
        return sum(self.track(tensor.untyped_storage()) for tensor in _with_storage(values))

    def before_replay(self, replayer: Replayer) -> None:
        """Called as backward reaches a region that this meter observes."""

    def during_replay(self, replayer: Replayer, alive: Storages, scratch: int) -> None:
        """Called after each replayed operation."""
        self.count(alive.values(), scratch)

    def count(self, alive: Iterable[UntypedStorage], scratch: int) -> None:
        """Take a sample with these, which an operation has made unseen."""
        for storage in alive:
            self.track(storage)
        self.sample(scratch)

    def _untrack(self, key: int) -> None:
        self.live -= self._tracked.pop(key, (None, 0))[1]

    def watch_backward(self, loss: Tensor, hooks: ExitStack) -> None:
        """Take a sample after each backward node, until `hooks` closes."""
        self._watch(fp32_sums.graph_of(loss), hooks)

    def _watch(self, nodes: list[Any], hooks: ExitStack) -> None:
        terms: dict[Any, dict[int, _Sum]] = defaultdict(dict)  # by the node and its output
        for (target, _), feeds in fp32_sums.feeds(nodes).items():
            if len(feeds) > 1 and target is not None:
                total = _Sum(self)
                for node, output in feeds:
                    terms[node][output] = total
                hooks.enter_context(target.register_prehook(total.close))
        checkpoints: dict[Any, list[int]] = defaultdict(list)  # the creation orders of their nodes
        for node in nodes:
            saved = list(internals.saved_by(node))
            if any(map(internals.is_left_to_checkpoint, saved)):
                for checkpoint in internals.checkpoints_of(node):
                    checkpoints[checkpoint].append(internals.creation_order(node))
                hooks.enter_context(node.register_prehook(self._before_unpacking))
            self.track_all(saved)  # the loss is computed outside the model
            if isinstance(node, internals.AccumulateGrad):
                hooks.enter_context(node.register_prehook(self._accumulate))  # type: ignore[attr-defined]
            else:
                remade = sum(map(wide.remade_bytes, saved))
                after = partial(self._after_node, remade, terms.get(node, {}))
                hooks.enter_context(node.register_hook(after))
                stock_checkpoints.follow_reentrant(node, self, self._watch, hooks, self.rerunning)
        for checkpoint, orders in checkpoints.items():
            around = partial(self.rerunning, orders)
            stock_checkpoints.follow_non_reentrant(checkpoint, self.count_recomputed, hooks, around)
        self.sample()

    def rerunning(self, orders: Sequence[int] = ()) -> AbstractContextManager[None]:
        """The context for forward code that runs again, to fill nodes of these creation orders."""
        return nullcontext()

    def count_recomputed(self, tensors: list[Tensor]) -> None:
        """Count the saved tensors that a non-reentrant checkpoint has made."""
        self.track_all(tensors)
        self._at_unpacking = self.live
        self.sample()

    def _before_unpacking(self, _: object) -> None:
        self._at_unpacking = self.live

    def _after_node(
        self, remade: int, terms: dict[int, "_Sum"],
        made: tuple[Any, ...], given: tuple[Any, ...],
    ) -> None:  # fmt: skip
        # A stock checkpoint lets go of a tensor as it hands it out, so that is freed by now.
        unpacked, self._at_unpacking = max(0, self._at_unpacking - self.live), 0
        with internals.disable_function_modes():
            added = [(total, grad) for i, total in terms.items() for grad in self._own([made[i]])]
            fresh = {id(grad): size_of(grad) for _, grad in added if _is_fresh(grad, given)}
            self.track_all(each for each in (*made, *given) if id(each) not in fresh)
            node = internals.running_node()
            self._count_sums(sums.summed_by(node))
            # What a recipe made is freed by now. These have held it beside their temporaries.
            scratch, kind = self.scratch_of(node, made, given), _kind_of(node)
            scratch = scratch + remade if kind in ("Pow", "Convolution") else max(scratch, remade)
            self.sample(scratch + unpacked + sum(fresh.values()))
            for total, grad in added:
                total.add(size_of(grad), is_fresh=id(grad) in fresh)

    def _own(self, values: Iterable[Any]) -> list[Tensor]:
        return [tensor for tensor in _with_storage(values) if tensor.device == self.device]

    def scratch_of(self, node: Any, made: Any, given: Any) -> int:
        """What a backward node has held beside the gradients that it was given and has made.

        One of our own functions may state `scratch_bytes`, and `is_lean` if it needs no others.
        """
        stated = getattr(node, "scratch_bytes", 0)
        if getattr(node, "is_lean", False):
            return stated
        plain = ([next(iter(_with_storage([x])), None) for x in grads] for grads in (made, given))
        return stated + formulas.temporaries(node, *plain)

    def _count_sums(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            size = bytes_of_sum(weight, self.device)
            self.gradients += size - self._summed.get(weight, 0)
            self._summed[weight] = size
            for grad in _with_storage([weight.grad]):  # a deferred loss may have made it early
                self._untrack(id(grad.untyped_storage()))

    def _accumulate(self, grads: tuple[Any, ...]) -> None:
        with internals.disable_function_modes():
            if grads[0] is not None and storages.has_storage(grads[0]):
                self.track_all(grads)
                self.sample()
                if (leaf := internals.running_node().variable) in self._summed:
                    return  # counted already, and this term is freed once it is added
                # A part or a broadcast of another tensor lives on as that tensor.
                if _bytes(grads) == (storage := grads[0].untyped_storage()).nbytes():
                    self._untrack(id(storage))
                self._summed[leaf] = total_bytes(grads, self.device)
                self.gradients += self._summed[leaf]


class Level(NamedTuple):
    """The bytes in use at one moment of a pass."""

    activations: int  # with temporaries
    gradients: int


class Pass(NamedTuple):
    """What one forward and backward pass held, beside the weights and the optimizer's state."""

    regions: dict[int | None, Counter[str]]
    activations: int  # as backward began
    activations_in_fp32: int
    hidden: bool
    gradients: int
    forward: list[Level]
    backward: list[Level]
    planned_peak: int | None

    @property
    def peak(self) -> int:
        """The most bytes at any moment."""
        return max(map(sum, (*self.forward, *self.backward)), default=0)

    def beside(self, waiting: int) -> "Pass":
        """With the bytes of another graph, which was there all through its backward."""
        backward = [Level(live + waiting, gradients) for live, gradients in self.backward]
        return self._replace(activations=self.activations + waiting, backward=backward)


class _Budget(Protocol):
    """The side of a budget that a survey reads."""

    def planned_peak(self) -> int | None: ...
    def count_held(self, meter: Meter) -> None: ...


class Survey:
    """Measures the passes that are due, and keeps the one with the highest peak.

    A budget knows of the graphs that a backward does not reach. Without one they show only in a
    later backward, which adds them to the first.
    """

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._models, self._device = models, device
        self._passes = 0
        self.highest: Pass | None = None
        self._first: tuple[Pass, Extent] | None = None  # the pass that later ones may add to
        self._has_added = False

    @contextmanager
    def around(
        self,
        backward: AbstractContextManager[bool],
        loss: Tensor,
        budget: _Budget | None,
    ) -> Iterator[None]:
        """Enter `backward`, and measure if that is due or it says so."""
        self._passes += 1
        due = self._passes in _EARLY or self._passes % _GAP == 0 or self._has_added
        census, self._has_added = None, False
        try:
            with backward as is_new, ExitStack() as hooks:  # a budget may free tensors as it enters
                if (due or is_new) and not internals.is_transforming():
                    with storages.unobserved():
                        trace = _Trace(self._models, self._device)
                        earlier = self._first[1] if self._first and not budget else None
                        census = Census(loss, trace, budget is not None, earlier)
                        if budget is not None:
                            budget.count_held(trace)
                        trace.watch_backward(loss, hooks)
                yield
                if census is not None:
                    trace.after = trace.gradient_bytes()
        finally:  # a pass that ran out of memory is the one that people ask about
            if census is None:
                self._first = None
            else:
                self._note(trace.result(census, budget.planned_peak() if budget else None), census)

    def _note(self, found: Pass, census: Census) -> None:
        if self._first is not None and census.waited:
            first, extent = self._first
            first, self._has_added = first.beside(census.waited), True
        else:
            first, extent = found, census.extent
        self._first = first, extent
        self.highest = max(filter(None, (found, first, self.highest)), key=lambda each: each.peak)


class _Trace(Meter):
    """A meter that keeps every sample, and the size of the gradients before and after."""

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._weights = list({weight: None for model in models for weight in model.parameters()})
        self.resident = [*self._weights, *(each for model in models for each in model.buffers())]
        super().__init__(device, self.resident)
        self._samples: list[Level] = []
        self._has_met_checkpoint = False
        self.before = self.after = self.gradient_bytes()
        self._lstms: dict[int, Lstm] = {}  # by their nodes' order
        self._written: dict[int, int] = {}  # by the size of a workspace, which a replay makes anew

    def expect(self, node: Any, lstm: Lstm, workspace: int) -> None:
        self._lstms[internals.creation_order(node)], self._written[workspace] = lstm, lstm.written

    def used_of(self, size: int) -> int:
        return self._written.get(size, size)

    def count_recomputed(self, tensors: list[Tensor]) -> None:
        self._has_met_checkpoint = True  # one within a reentrant one is in no census
        super().count_recomputed(tensors)

    def scratch_of(self, node: Any, made: Any, given: Any) -> int:
        if self._lstms and (lstm := self._lstms.get(internals.creation_order(node))):
            return lstm.backward(given[0])
        # A budget keeps room for a GPU library's workspace. Whether it takes any is not known.
        if self.device.type != "cpu" and _kind_of(node) in (*formulas.PRODUCTS, "Convolution"):
            return 0
        return super().scratch_of(node, made, given)

    def sample(self, scratch: int = 0) -> None:
        self._samples.append(Level(self.live + scratch, self.gradients))

    def gradient_bytes(self) -> int:
        with storages.unobserved():
            return sum(bytes_of_sum(weight, self.device) for weight in self._weights)

    def result(self, census: Census, planned_peak: int | None) -> Pass:
        # Gradients that are added to earlier ones take little new room, or none.
        share = (self.after - self.before) / self.gradients if self.gradients and self.after else 1
        backward = [Level(live, self.before + int(made * share)) for live, made in self._samples]
        return Pass(
            dict(census.regions),
            census.total,
            census.in_fp32,
            census.hidden or self._has_met_checkpoint,
            self.after,
            _thinned([Level(size, self.before) for size in census.growth]),
            _thinned(backward),
            planned_peak,
        )


class _Sum:
    """A gradient that has several terms, counted by hand.

    Autograd adds in place only to a storage that Python has never seen, so tracking this one would
    cost a copy of what is often the largest tensor.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter, self._has_terms, self._size = meter, False, 0

    def add(self, size: int, *, is_fresh: bool) -> None:
        """A fresh first term becomes the sum. After any other, the second term makes a new one."""
        if not self._size and (is_fresh or self._has_terms):
            self._size = size
            self._meter.live += size
            if self._has_terms:
                self._meter.sample(size * is_fresh)
        self._has_terms = True

    def close(self, grads: tuple[Any, ...]) -> None:
        """It is complete, so it can be tracked like any other."""
        self._meter.live -= self._size
        self._has_terms, self._size = False, 0
        with internals.disable_function_modes():
            self._meter.track_all(grads)


def _kind_of(node: Any) -> str:
    return formulas.kind_of(node)[0]


def _is_fresh(grad: Tensor, given: tuple[Any, ...]) -> bool:
    return internals.view_base(grad) is grad and all(grad is not each for each in given)


def _thinned(levels: list[Level]) -> list[Level]:
    """The highest of each stretch, so that the peak survives."""
    width = -(-len(levels) // _POINTS) or 1
    return [max(levels[i : i + width], key=sum) for i in range(0, len(levels), width)]


def _freed(meter: "weakref.ref[Meter]", key: int, _: object) -> None:
    if (alive := meter()) is not None:
        alive._untrack(key)


def _with_storage(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and storages.has_storage(value)]


def _bytes(values: Iterable[Any]) -> int:
    return total_bytes(_with_storage(values))
