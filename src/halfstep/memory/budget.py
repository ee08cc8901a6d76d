"""Hold each pass within a budget: measure a new shape once, then follow its plan.

A pass is all the forward calls up to a backward. One that is measured keeps nothing, so the budget
holds from the first step on.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.memory import planning, storages
from halfstep.memory.closing import Closed
from halfstep.memory.holders import Resident
from halfstep.memory.meter import Meter
from halfstep.memory.saved import Inspector, Replayer
from halfstep.tensors import size_name, tensors_in
from halfstep.weights import fp32_sums

_CLOSE_ENOUGH = 0.75  # a batch at least this share of a measured one's size uses its plan
_MOST_PROFILES = 64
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
    accumulating: bool  # whether there are gradients now
    tensors: Sequence[Tensor]  # the weights, buffers and state that exist

    @property
    def weights(self) -> int:
        return self.parameters + 2 * self.buffers  # a skipped step needs their old values

    @property
    def state(self) -> int:
        return self.masters + self.moments + self.to_come

    @property
    def accumulated(self) -> int:
        """The gradients, when several backward calls add up."""
        return self.in_fp32[2]


@dataclass
class Profile:
    shapes: list[Shapes]  # of the inputs of each forward call
    calls: dict[Hashable, planning.Call]
    with_gradients: list[int]
    without_gradients: list[int]
    loss_bytes: int  # what is saved for backward after the last forward call
    loss_stretch: int
    plans: dict[tuple[bool, int], dict[Hashable, set[int]]] = field(default_factory=dict)

    def covers(self, call: int, shapes: Shapes) -> bool:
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
    footprint: Footprint
    shapes: list[Shapes] = field(default_factory=list)
    profile: Profile | None = None
    kept: dict[Hashable, set[int]] = field(default_factory=dict)
    meter: Meter | None = None
    calls: dict[Hashable, planning.Call] = field(default_factory=dict)
    loss_bytes: int = 0
    loss_stretch: int = 0
    counts: Counter[Hashable] = field(default_factory=Counter)
    replayers: dict[Hashable, weakref.ref[Replayer]] = field(default_factory=dict)
    graphs: list[weakref.ref[Any]] = field(default_factory=list)


class _Token:
    """Lives as long as the graph of a call."""


class Budget:
    def __init__(
        self, limit: int, device: torch.device, footprint: Callable[[], Footprint]
    ) -> None:
        self.limit, self._device, self._footprint = limit, device, footprint
        self.profiles: list[Profile] = []
        self.measurements = 0
        self.has_met_a_pass = False
        self._pass: _Pass | None = None
        self._depth = 0
        self._followed: tuple[Profile, dict[Hashable, set[int]], Footprint] | None = None

    def call(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a model or a region as a part of the current pass."""
        if self._depth or internals.in_backward():
            return forward(*args, **kwargs)
        self.has_met_a_pass = True
        with storages.unobserved():
            inputs = tensors_in((args, kwargs))
            shapes = tuple(tuple(tensor.shape) for tensor in inputs if not tensor.is_nested)
            current = self._pass
            if current is None or not any(
                ref() for ref in (*current.graphs, *current.replayers.values())
            ):
                current = self._pass = self._begin(shapes)
            if current.profile and not current.profile.covers(len(current.shapes), shapes):
                self._give_up_plan(current)
            current.shapes.append(shapes)
        with ExitStack() as stack:
            if current.meter is not None:
                stack.enter_context(current.meter).track_all(inputs)
            self._depth += 1
            try:
                result = forward(*args, **kwargs)
            finally:
                self._depth -= 1
        with storages.unobserved():
            for node in {t.grad_fn for t in tensors_in(result)} - {None}:
                token = node.metadata.setdefault(_Token, _Token())  # type: ignore[union-attr]
                current.graphs.append(weakref.ref(token))
        return result

    def _begin(self, shapes: Shapes) -> _Pass:
        current = _Pass(self._footprint())
        covering = [profile for profile in self.profiles if profile.covers(0, shapes)]
        profile = min(covering, key=lambda each: _volume(each.shapes[0]), default=None)
        if profile is not None:
            current.profile, current.kept = profile, self._plan(profile, current.footprint)
            complete = all(len(current.kept[k]) == len(c.sizes) for k, c in profile.calls.items())
            if complete or _volume(shapes) >= _CLOSE_ENOUGH * _volume(profile.shapes[0]):
                return current
        return _Pass(current.footprint, meter=Meter(self._device, current.footprint.tensors))

    def _plan(self, profile: Profile, footprint: Footprint) -> dict[Hashable, set[int]]:
        fixed, peaks = profile.peaks(footprint)
        key = footprint.accumulating, fixed
        if key not in profile.plans:
            if len(profile.plans) > 4:
                profile.plans.clear()
            calls = list(profile.calls.values())
            profile.plans[key] = planning.plan(calls, peaks, self.limit - fixed)
        return profile.plans[key]

    def wants_timings(self) -> bool:
        return self._depth > 0 and self._pass is not None and self._pass.meter is not None

    def choose(self, region: object, closed: Closed) -> None:
        current, replayer = self._pass, closed.replayer
        if current is None or not self._depth:
            replayer.drop(closed.sizes)
            return
        current.counts[region] += 1
        key = region, current.counts[region]
        current.replayers[key] = weakref.ref(replayer)
        if current.profile is not None and not _as_measured(current.profile.calls.get(key), closed):
            self._give_up_plan(current)
        replayer.drop(closed.sizes.keys() - current.kept.get(key, ()))
        if current.meter is not None:
            self._note(current, current.meter, key, closed)

    def _give_up_plan(self, current: _Pass) -> None:
        """The pass has outgrown its measurement: free all now, and measure the next one."""
        self.profiles = [profile for profile in self.profiles if profile is not current.profile]
        current.profile, current.kept = None, {}
        for ref in current.replayers.values():
            if (replayer := ref()) is not None:
                replayer.drop(replayer.users)

    def _make_room_for_loss(self, current: _Pass, profile: Profile) -> None:
        """A loss can grow while the model's inputs do not. Plan for the largest so far."""
        if current.loss_bytes <= profile.loss_bytes:
            return
        # Its backward holds two gradients beside each tensor that it has saved.
        for peaks in (profile.with_gradients, profile.without_gradients):
            peaks[profile.loss_stretch] += 3 * (current.loss_bytes - profile.loss_bytes)
        profile.loss_bytes = current.loss_bytes
        profile.plans.clear()
        fixed, peaks = profile.peaks(current.footprint)
        if fixed + max(peaks) > self.limit:
            self._give_up_plan(current)
            return
        kept = current.kept = self._plan(profile, current.footprint)
        for key, ref in current.replayers.items():
            if (replayer := ref()) is not None:
                replayer.drop(replayer.users.keys() - kept[key])

    def _note(self, current: _Pass, meter: Meter, key: Hashable, closed: Closed) -> None:
        replayer = closed.replayer
        for holder in replayer.holders.values():
            if isinstance(holder, Resident):
                meter.track(holder.storage)
        seconds = closed.seconds or []
        call = planning.Call(
            key, closed.structure, closed.sizes, replayer.program, seconds, meter.mark()
        )
        current.calls[key] = call
        targets, metered = set(replayer.dropped), weakref.ref(meter)

        def on_backward() -> Inspector | None:
            meter = metered()
            if meter is None:
                return None
            call.end = meter.mark()

            def inspect(_: int, alive: dict[int, UntypedStorage]) -> None:
                for storage in alive.values():
                    meter.track(storage)
                # Under a plan, those yet to be made may have been kept, and be here already.
                meter.sample(sum(call.sizes.get(value, 0) for value in targets - alive.keys()))

            return inspect

        replayer.on_backward = on_backward

    @contextmanager
    def backward(self, loss: Tensor, retained: bool) -> Iterator[None]:
        """End the pass."""
        current, self._pass, self._followed = self._pass, None, None
        with ExitStack() as hooks:
            if current is not None:
                with storages.unobserved():
                    current.loss_bytes = _saved_by_loss(loss)
                    if current.meter is not None:
                        current.loss_stretch = current.meter.mark()
                        current.meter.watch_backward(loss, hooks)
                    elif current.profile is not None:
                        self._make_room_for_loss(current, current.profile)
            yield
        if current is None:
            return
        if current.meter is not None:
            current.profile = self._learn(current, current.meter, retained)
        if current.profile is not None:
            self._followed = current.profile, current.kept, current.footprint

    def planned_peak(self) -> int | None:
        """What the plan of the latest pass expected, up to the end of backward."""
        if self._followed is None:
            return None
        profile, kept, footprint = self._followed
        fixed, peaks = profile.peaks(footprint)
        return fixed + planning.peak(list(profile.calls.values()), peaks, kept)

    def _learn(self, current: _Pass, meter: Meter, retained: bool) -> Profile:
        for call in current.calls.values() if retained else ():
            call.end = None
        planning.rank_options(list(current.calls.values()))
        profile = Profile(
            current.shapes,
            current.calls,
            meter.with_gradients,
            meter.without_gradients,
            current.loss_bytes,
            current.loss_stretch,
        )
        self.profiles = [*self.profiles[1 - _MOST_PROFILES :], profile]
        self.measurements += 1
        return profile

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
        self.profiles = [each for each in self.profiles if each is not profile]
        rest = least - footprint.weights - footprint.state - gradients
        return torch.OutOfMemoryError(
            f"The memory budget of {size_name(self.limit)} cannot be met: this step needs at "
            f"least {size_name(least * _HEADROOM, round_up=True)}. Weights take "
            f"{size_name(footprint.weights)}, masters and optimizer state "
            f"{size_name(footprint.state)}, gradients {size_name(gradients)}, and activations "
            f"and temporaries {size_name(rest)} more. No weight was changed, and the gradients "
            "are discarded. Raise memory=, use smaller batches, or choose a 16-bit precision. "
            "print(run.report()) shows where the bytes go, and what each region has to keep."
        )

    def before_update(self) -> None:
        unfinished = self._pass is not None and self._pass.meter is not None
        if unfinished and not self.measurements:
            errors.warn(
                "The memory budget is planned during run.backward(), which this step did not call, "
                "so every step recomputes all that it can. Replace `loss.backward()` with it.",
            )
        self._pass = None


def _saved_by_loss(loss: Tensor) -> int:
    """The bytes that the graph holds between the models' outputs and the loss."""

    def is_output(node: Any) -> bool:
        return _Token in node.metadata

    nodes = fp32_sums.graph_of(loss, stops_at=is_output)
    sizes = {
        saved.data_ptr(): 0 if storages.is_weight(saved) else saved.nbytes
        for node in filterfalse(is_output, nodes)
        for saved in internals.saved_by(node)
        if isinstance(saved, Tensor) and storages.has_storage(saved)
    }
    return sum(sizes.values())


def _as_measured(call: planning.Call | None, closed: Closed) -> bool:
    if call is None or call.structure != closed.structure:
        return False
    return all(size <= call.sizes.get(value, 0) for value, size in closed.sizes.items())


def _volume(shapes: Shapes) -> int:
    return max((math.prod(shape) for shape in shapes), default=0)
