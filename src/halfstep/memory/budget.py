"""Hold each pass within a budget: measure a new shape once, then follow its plan.

A pass is all the forward calls up to a backward. One that is measured keeps nothing, so the budget
holds from the first step on.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.memory import planner, storages
from halfstep.memory.profiler import Profiler
from halfstep.memory.regions import can_record
from halfstep.memory.replay import Replayer
from halfstep.memory.untaped import Stretch
from halfstep.tensors import size_name, tensors_in
from halfstep.weights import fp32_sums
from halfstep.wrappers import Layer, Order

_CLOSE_ENOUGH = 0.75  # a batch at least this share of a measured one's size uses its plan
_MOST_PROFILES = 64
_BETWEEN_COUNTS = 16  # passes that may share a footprint
_COPIES_IN_TRAINING = 6  # of a weight in fp32: master, two moments, gradient and two temporaries
_PATIENCE = 4  # times as many passes stay taped, after an untaped one has outgrown its plan
_HEADROOM = 1.005  # on the size that a refusal recommends, for step counts and the like

Shapes = tuple[tuple[int, ...], ...]


class Footprint(NamedTuple):
    """The bytes of a step apart from its activations."""

    parameters: int
    buffers: int
    masters: int
    moments: int
    to_come: int  # masters and moments that the first update will make
    gradients: int
    update: int  # temporaries
    in_fp32: tuple[int, int, int]  # the parameters, the moments and the gradients
    widening: int  # beyond the gradients in fp32, while one is converted
    accumulating: bool  # whether there are gradients now
    tensors: Sequence[Tensor]  # the weights, buffers and state that exist

    @property
    def weights(self) -> int:
        """Buffers count twice, since a skipped step needs their old values."""
        return self.parameters + 2 * self.buffers

    @property
    def state(self) -> int:
        """The master weights and the optimizer's state, once they all exist."""
        return self.masters + self.moments + self.to_come

    @property
    def accumulated(self) -> int:
        """The gradients, when several backward calls add up. Sums of 24 bits take less."""
        return self.in_fp32[2] + self.widening


@dataclass(eq=False)
class _Profile:
    """The measurement of one pass, and the plans that were made from it."""

    shapes: list[Shapes]  # of the inputs of each forward call
    calls: dict[Any, planner.Call]  # by region, and the number of its call
    with_gradients: list[int]
    without_gradients: list[int]
    loss_bytes: int  # what is saved for backward after the last forward call
    loss_stretch: int
    plans: dict[tuple[bool, int], planner.Plan] = field(default_factory=dict)
    followed: int = 0  # by so many passes, from start to end

    @cached_property
    def droppable(self) -> int:
        """The bytes that a plan can keep at most."""
        return sum(sum(call.sizes.values()) for call in self.calls.values())

    def is_kept_whole(self, key: Hashable, kept: planner.Plan) -> bool:
        """Whether a plan replays nothing of this call."""
        return len(kept[key]) == len(self.calls[key].sizes)

    def covers(self, call: int, shapes: Shapes) -> bool:
        """Whether no input of this forward call is larger than it was."""
        if call >= len(self.shapes) or len(shapes) != len(self.shapes[call]):
            return False
        return all(
            len(new) == len(old) and all(a <= b for a, b in zip(new, old, strict=True))
            for new, old in zip(shapes, self.shapes[call], strict=True)
        )

    def peaks(self, footprint: Footprint) -> tuple[int, list[int]]:
        """The bytes that are there all through the pass, and the peaks on top of them."""
        fixed = footprint.weights + footprint.state
        if footprint.accumulating:
            return fixed + footprint.accumulated, self.without_gradients
        return fixed, self.with_gradients


@dataclass
class _Pass:
    """The pass in progress. It has a profile to follow, or a profiler, or has given up on both."""

    footprint: Footprint
    profile: _Profile | None = None
    profiler: Profiler | None = None
    kept: planner.Plan = field(default_factory=dict)
    shapes: list[Shapes] = field(default_factory=list)
    counts: Counter[Hashable] = field(default_factory=Counter)  # of each region's calls
    replayers: dict[Hashable, weakref.ref[Replayer]] = field(default_factory=dict)
    graphs: list[weakref.ref[Any]] = field(default_factory=list)
    untaped: set[Hashable] = field(default_factory=set)  # regions, of which the plan keeps all
    stretches: dict[Hashable, weakref.ref[Stretch]] = field(default_factory=dict)

    def next_key(self, region: object) -> Hashable:
        """For a call that has just ended."""
        self.counts[region] += 1
        return region, self.counts[region]

    def is_alive(self) -> bool:
        """Whether a backward could still reach any of it."""
        refs = chain(self.graphs, self.replayers.values(), self.stretches.values())
        return any(ref() for ref in refs)

    def follow(self, profile: _Profile | None, kept: planner.Plan) -> bool:
        """Change plans, and free what the regions so far have kept beyond the new one.

        Returns whether anything had to go to the host for that.
        """
        self.profile, self.kept, self.untaped = profile, kept, set()
        for key, ref in self.replayers.items():
            if (replayer := ref()) is not None:
                replayer.drop(replayer.sizes.keys() - kept.get(key, ()))
        leaving = [k for k in self.stretches if not (profile and profile.is_kept_whole(k, kept))]
        if leaving:
            plain = filter(storages.has_storage, self.footprint.tensors)
            resident = {id(tensor.untyped_storage()) for tensor in plain}
        for key in leaving:
            if (stretch := self.stretches[key]()) is not None:
                stretch.move_to_host(resident)
        return bool(leaving)


class _Token:
    """Lives as long as the graph of a call."""


class Budget:
    """Chooses what each region keeps, so that a pass stays within `limit` bytes."""

    def __init__(
        self, limit: int, device: torch.device, footprint: Callable[[Footprint | None], Footprint]
    ) -> None:
        """`footprint` counts, or hands back an earlier count if the model has not moved since."""
        self.limit, self._device, self._footprint = limit, device, footprint
        self._profiles: list[_Profile] = []
        self.measurements = 0
        self.has_met_a_pass = False
        self._pass: _Pass | None = None
        self._trial = 1  # passes that must follow a profile with the tape before one does without
        self._roomy: tuple[Shapes, Footprint] | None = None  # of the latest pass, if it was
        self._is_inside = False  # a call of a model or a region
        self._followed: tuple[_Profile, planner.Plan, Footprint] | None = None

    def move(self, limit: int, device: torch.device) -> None:
        """The weights are now on another device, for which no measurement holds."""
        self.limit, self._device, self._profiles = limit, device, []

    def call(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a model or a region as a part of the current pass."""
        if self._is_inside or not can_record() or internals.in_backward():
            return forward(*args, **kwargs)
        self.has_met_a_pass = True
        with storages.unobserved():
            inputs = tensors_in((args, kwargs))
            shapes = tuple(tuple(tensor.shape) for tensor in inputs if not tensor.is_nested)
            current = self._pass
            if current is None or not current.is_alive():
                current = self._pass = self._begin(shapes)
            if current.profile and not current.profile.covers(len(current.shapes), shapes):
                self._give_up_plan(current)
            current.shapes.append(shapes)
            if current.profiler is not None:
                current.profiler.track_all(inputs)
        self._is_inside = True
        try:
            with current.profiler or nullcontext():
                result = forward(*args, **kwargs)
        finally:
            self._is_inside = False
        with storages.unobserved():
            for node in {t.grad_fn for t in tensors_in(result)} - {None}:
                token = node.metadata.setdefault(_Token, _Token())  # type: ignore[union-attr]
                current.graphs.append(weakref.ref(token))
        return result

    def _begin(self, shapes: Shapes) -> _Pass:
        # Counting takes the host a while, so where there is room to spare it is done less often.
        roomy, self._roomy = self._roomy, None
        earlier = None if roomy is None or roomy[0] != shapes else roomy[1]
        footprint = self._footprint(earlier)
        covering = [profile for profile in self._profiles if profile.covers(0, shapes)]
        if covering:
            profile = min(covering, key=lambda each: _volume(each.shapes[0]))
            kept = self._plan(profile, footprint)
            in_part = {key for key in profile.calls if not profile.is_kept_whole(key, kept)}
            if not in_part or _volume(shapes) >= _CLOSE_ENOUGH * _volume(profile.shapes[0]):
                current = _Pass(footprint, profile, kept=kept)
                if self._device.type != "cpu" and profile.followed >= self._trial:
                    calls = profile.calls.items()
                    taped = {key[0] for key, call in calls if key in in_part or call.saved is None}
                    current.untaped = {region for region, _ in profile.calls} - taped
                return current
        footprint = self._footprint(None) if footprint is earlier else footprint
        return _Pass(footprint, profiler=Profiler(self._device, footprint.tensors))

    def _plan(self, profile: _Profile, footprint: Footprint) -> planner.Plan:
        fixed, peaks = profile.peaks(footprint)
        key = footprint.accumulating, fixed
        if key not in profile.plans:
            if len(profile.plans) > 4:
                profile.plans.clear()
            profile.plans[key] = planner.plan([*profile.calls.values()], peaks, self.limit - fixed)
        return profile.plans[key]

    def wants_timings(self) -> bool:
        """Whether a pass is being measured."""
        return self._is_inside and self._pass is not None and self._pass.profiler is not None

    def keeps_all(self, region: object) -> bool:
        """Whether the plan keeps all that the region saves, so that it needs no tape."""
        return self._is_inside and self._pass is not None and region in self._pass.untaped

    def admit(self, region: object, stretch: Stretch) -> None:
        """Hold what an untaped region has just saved against what was measured."""
        current = self._pass
        if current is None:  # the region has called backward itself
            return
        key = current.next_key(region)
        current.stretches[key] = weakref.ref(stretch)
        call = None if current.profile is None else current.profile.calls.get(key)
        if call is None or not call.covers_untaped(stretch.sizes):
            with storages.unobserved():
                self._give_up_plan(current)

    def choose(self, region: object, replayer: Replayer, saved: list[int] | None) -> None:
        """Drop what the plan does not keep of a region that has just run."""
        sizes = {v: size for v, size in replayer.sizes.items() if v not in replayer.dropped}
        current = self._pass
        if current is None or not self._is_inside:
            replayer.drop(sizes.keys())
            return
        key = current.next_key(region)
        current.replayers[key] = weakref.ref(replayer)
        if current.profile is not None:
            call = current.profile.calls.get(key)
            if call is None or not call.covers(replayer.structure, sizes):
                self._give_up_plan(current)
        replayer.drop(sizes.keys() - current.kept.get(key, ()))
        if current.profiler is not None:
            current.profiler.add_call(key, replayer, sizes).saved = saved

    def _give_up_plan(self, current: _Pass) -> None:
        """The pass has outgrown its measurement: free all now, and measure the next one."""
        self._profiles = [profile for profile in self._profiles if profile is not current.profile]
        self._change_plan(current, None, {})

    def _change_plan(self, current: _Pass, profile: _Profile | None, kept: planner.Plan) -> None:
        was_untaped = bool(current.untaped)
        if was_untaped:  # its count may be an earlier one
            current.footprint = self._footprint(None)
        if current.follow(profile, kept) and was_untaped:  # slow, so make it ever rarer
            self._trial *= _PATIENCE

    def _make_room_for_loss(self, current: _Pass, profile: _Profile, loss_bytes: int) -> None:
        """A loss can grow while the model's inputs do not. Plan for the largest so far."""
        # Its backward holds two gradients beside each tensor that it has saved.
        for peaks in (profile.with_gradients, profile.without_gradients):
            peaks[profile.loss_stretch] += 3 * (loss_bytes - profile.loss_bytes)
        profile.loss_bytes = loss_bytes
        profile.plans.clear()
        current.footprint = self._footprint(None)
        fixed, peaks = profile.peaks(current.footprint)
        if fixed + max(peaks) > self.limit:
            self._give_up_plan(current)
        else:
            self._change_plan(current, profile, self._plan(profile, current.footprint))

    @contextmanager
    def backward(self, loss: Tensor, retained: bool) -> Iterator[None]:
        """The context for the backward that ends the pass."""
        current, self._pass, self._followed = self._pass, None, None
        if current is None:
            yield
            return
        with ExitStack() as hooks:
            with storages.unobserved():
                loss_bytes, profiler = _saved_by_loss(loss), current.profiler
                if profiler is not None:
                    stretch = profiler.mark()
                    profiler.watch_backward(loss, hooks)
                elif current.profile is not None and loss_bytes > current.profile.loss_bytes:
                    self._make_room_for_loss(current, current.profile, loss_bytes)
            yield
        if profiler is not None:
            for call in profiler.calls.values() if retained else ():
                call.end = None
            planner.rank_options(list(profiler.calls.values()))
            peaks = profiler.with_gradients, profiler.without_gradients
            current.profile = _Profile(current.shapes, profiler.calls, *peaks, loss_bytes, stretch)
            self._profiles = [*self._profiles[1 - _MOST_PROFILES :], current.profile]
            self.measurements += 1
        elif current.profile is not None:
            current.profile.followed += 1
            if current.untaped and current.profile.followed % _BETWEEN_COUNTS:
                self._note_room(current, current.profile)
        if current.profile is not None:
            self._followed = current.profile, current.kept, current.footprint

    def _note_room(self, current: _Pass, profile: _Profile) -> None:
        """Whether all would fit even if every weight were unfrozen, and the buffers doubled."""
        footprint = current.footprint
        fixed, peaks = profile.peaks(footprint)
        growth = _COPIES_IN_TRAINING * footprint.in_fp32[0] + footprint.weights
        if fixed + max(peaks) + profile.droppable + growth <= self.limit:
            self._roomy = current.shapes[0], footprint._replace(tensors=())

    def planned_peak(self) -> int | None:
        """What the plan of the latest pass expected, up to the end of backward."""
        if self._followed is None:
            return None
        profile, kept, footprint = self._followed
        fixed, peaks = profile.peaks(footprint)
        return fixed + planner.peak(list(profile.calls.values()), peaks, kept)

    def refusal(self) -> Exception | None:
        """The error for the latest pass, if no plan could have made it fit."""
        if self._followed is None:
            return None
        profile, _, footprint = self._followed
        fixed, peaks = profile.peaks(footprint)
        gradients = footprint.accumulated if footprint.accumulating else footprint.gradients
        at_update = footprint.weights + footprint.state + gradients + footprint.update
        least = max(fixed + max(peaks), at_update)
        if least <= self.limit:
            return None
        self._profiles = [each for each in self._profiles if each is not profile]
        rest = least - footprint.weights - footprint.state - gradients
        # Accelerate and Lightning go by the words of the last sentence, not by the type.
        return torch.OutOfMemoryError(
            f"The memory budget of {size_name(self.limit)} cannot be met: this step needs at "
            f"least {size_name(least * _HEADROOM, round_up=True)}. Weights take "
            f"{size_name(footprint.weights)}, masters and optimizer state "
            f"{size_name(footprint.state)}, gradients {size_name(gradients)}, and activations "
            f"and temporaries {size_name(rest)} more. No weight was changed, and the gradients "
            "are discarded. Raise memory=, use smaller batches, or choose a 16-bit precision. "
            "print(run.report()) shows where the bytes go, and what each region has to keep. "
            "The limit is the budget's and not the device's, but batch-size finders treat it like "
            "'CUDA out of memory.'"
        )

    def before_update(self) -> None:
        """End a pass that no `run.backward` has ended."""
        unfinished = self._pass is not None and self._pass.profiler is not None
        if unfinished and not self.measurements:
            errors.warn(
                "The memory budget is planned during run.backward(), which this step did not call, "
                "so every step recomputes all that it can. Replace `loss.backward()` with it.",
            )
        self._pass = None


class Entry(Layer):
    """Makes a call of a model or a region a part of the budget's current pass."""

    order = Order.BUDGET

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.budget.call(self.inner, args, kwargs)


def _saved_by_loss(loss: Tensor) -> int:
    """The bytes that the graph holds between the models' outputs and the loss."""
    nodes = fp32_sums.graph_of(loss, stops_at=lambda node: _Token in node.metadata)
    sizes = {
        saved.data_ptr(): 0 if storages.is_weight(saved) else saved.nbytes
        for node in nodes
        if _Token not in node.metadata
        for saved in internals.saved_by(node)
        if isinstance(saved, Tensor) and storages.has_storage(saved)
    }
    return sum(sizes.values())


def _volume(shapes: Shapes) -> int:
    return max((math.prod(shape) for shape in shapes), default=0)
