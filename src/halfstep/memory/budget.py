"""Hold each pass within a budget: measure a new shape once, then follow its plan.

A pass that is measured keeps nothing, so the budget holds from the first step on.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.containers import tensors_in
from halfstep.memory import planner, refusals, storages
from halfstep.memory.evaluation import Evaluations
from halfstep.memory.footprint import Footprint
from halfstep.memory.guard import Guard, guard_of_pass
from halfstep.memory.heap import Heap
from halfstep.memory.leftovers import Leftovers
from halfstep.memory.meter import Meter
from halfstep.memory.passes import (
    Pass,
    compiled_nodes,
    inputs_of,
    reentrant_nodes,
    returned_by,
    saved_by_loss,
    scratch_of_loss,
    shapes_of_graphs,
)
from halfstep.memory.profiles import Inputs, Profile, Profiles, volume
from halfstep.memory.regions import can_record
from halfstep.memory.replay import Replayer
from halfstep.memory.untaped import Stretch
from halfstep.memory.verification import Count

_CLOSE_ENOUGH = 0.75  # a batch at least this share of a measured one's size uses its plan
_BETWEEN_COUNTS = 16  # passes that may share a footprint
_COPIES_IN_TRAINING = 6  # of a weight in fp32: master, two moments, gradient and two temporaries
_PATIENCE = 4  # times as many passes stay taped, after an untaped one has outgrown its plan


class Budget:
    """Chooses what each region keeps, so that a pass stays within `limit` bytes."""

    def __init__(
        self,
        limit: int,
        device: torch.device,
        footprint: Callable[[Footprint | None], Footprint],
        refuse: Callable[[Exception], None],
        may_compile: Callable[[], bool],
    ) -> None:
        """Nothing is counted yet.

        Args:
            footprint: Counts, or hands back an earlier count if the model has not moved since.
            refuse: Discards the step, for an error that a forward pass is about to raise.
            may_compile: Whether a forward pass may run compiled code.
        """
        self._footprint, self._refuse, self._may_compile = footprint, refuse, may_compile
        self.move(limit, device)
        self.stops_early = True
        self._stopped: Exception | None = None  # for the latest backward
        self.measurements = 0
        self._was_blind = self._has_warned = False
        self._pass: Pass | None = None
        self._trial = 1  # passes that must follow a profile with the tape before one does without
        self._roomy: tuple[Inputs, Footprint] | None = None  # of the latest pass, if it was
        self._in_backward: Guard | None = None  # that of the backward that is being measured now
        self._is_inside = False  # a call of a model or a region
        self._followed: tuple[Profile, planner.Plan, Footprint, int] | None = None

    def move(self, limit: int, device: torch.device) -> None:
        """The weights are now on this device, for which no measurement holds."""
        self.limit, self._device = limit, device
        self._profiles, self._leftovers = Profiles(), Leftovers(device)
        self._heap = Heap(limit, on_host=device.type == "cpu")
        count = partial(self._footprint, None)
        self._evaluations = Evaluations(limit, device, self._heap, count, self._may_compile)

    def call(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a model or a region as a part of the current pass."""
        if internals.is_transforming() or torch.jit.is_tracing():
            return forward(*args, **kwargs)
        if internals.in_backward():  # as a stock checkpoint calls it again
            self._heap.check()
            with nullcontext() if self._in_backward is None else self._in_backward.rerunning():
                return forward(*args, **kwargs)
        if not (self._is_inside or torch.is_grad_enabled()):
            return self._evaluations.call(forward, args, kwargs)
        if self._is_inside and self._pass is not None and self._pass.is_watched:
            with self._heap.in_region(self._pass.regions):
                self._heap.check()
                return forward(*args, **kwargs)
        if self._is_inside or not can_record():
            self._heap.check()
            return forward(*args, **kwargs)
        inputs, shapes = inputs_of(args, kwargs)
        with storages.unobserved():
            is_alive = self._pass is not None and self._pass.is_alive()
            # A first call may belong to another run's backward, and so never be measured itself.
            tracked = [each.requires_grad for each in inputs if is_alive]
            given = Inputs((id(forward), *tracked), shapes)
            current = self._pass = self._extend(self._pass if is_alive else None, given)
            if current.profiler is not None:
                current.profiler.track_all(inputs)
        self._is_inside = True
        try:
            if not current.is_stopped:
                with self._watching_forward(current):
                    result = forward(*args, **kwargs)
        except Exception:
            if not current.is_stopped:
                raise
        finally:
            self._is_inside = False
        if current.is_stopped:  # raised here, so that no traceback holds the activations
            self._pass = result = None
            self._refuse(self._stop(current))
            raise self._stop(current)
        with storages.unobserved():
            current.note_outputs(tensors_in(result))
        self._heap.check(current.profile.loss_bytes if current.profile else 0)
        return result

    def _extend(self, current: Pass | None, inputs: Inputs, held: int = 0) -> Pass:
        """Add a call to a pass, or begin one with it. `held`: the bytes that it has made by now."""
        if current is None:
            current = self._begin(inputs, self._leftovers.size(partial(self._footprint, None)))
            self._leftovers.make_room(current, self.limit)
            held += current.carried + current.inherited
            self._heap.begin(current.footprint.existing + held, current.footprint.reserved)
            self._leftovers.show_to(current.profiler or self._heap)
        current.inputs.append(inputs)
        if current.profile and not current.profile.covers(len(current.inputs) - 1, inputs):
            other = self._profiles.serving(current.inputs, current.inherited)
            room = current.inherited, current.footprint, self.limit
            if other and current.agrees_with(other) and other.allow_for_inherited(*room):
                self._plan_again(current, other)
            else:
                self._profiles.note_miss(current.inputs)
                self._give_up_plan(current)
        return current

    def _watching_forward(self, current: Pass) -> AbstractContextManager[object]:
        current.is_watched = current.profiler is not None or self._heap.is_near
        if current.profiler is None:
            return self._heap.watching_forward()
        return current.profiler.watching_forward()

    def _add_graphs(self, current: Pass | None, graphs: list[Any], loss: Tensor) -> Pass:
        """Nodes that each stand for a graph count as one more call.

        They are all of a pass that was traced whole, or that a reentrant checkpoint encloses.
        """
        inputs = Inputs(None, shapes_of_graphs(graphs))
        if current is not None:
            return self._extend(current, inputs)
        returned = returned_by(graphs)  # which the caller may still hold
        current = self._extend(None, inputs, returned + saved_by_loss(loss))
        if current.profiler is not None:
            current.profiler.live += returned
        return current

    def _begin(self, inputs: Inputs, inherited: int) -> Pass:
        # Counting takes the host a while, so where there is room to spare it is done less often.
        roomy, self._roomy = self._roomy, None
        earlier = None if roomy is None or roomy[0] != inputs else roomy[1]
        footprint = self._footprint(earlier)
        profile = self._profiles.serving([inputs], inherited)
        if profile is not None and profile.allow_for_inherited(inherited, footprint, self.limit):
            kept = profile.plan(footprint, self.limit)
            in_part = {key for key in profile.calls if not profile.is_kept_whole(key, kept)}
            if not in_part or volume(inputs.shapes) >= _CLOSE_ENOUGH * profile.volume:
                current = Pass(footprint, profile, kept=kept, inherited=inherited)
                if self._device.type != "cpu" and profile.followed >= self._trial:
                    current.leave_tape(in_part, self.limit, self._device)
                return current
        footprint = self._footprint(None) if footprint is earlier else footprint
        limit = self.limit if self.stops_early else None
        guard = guard_of_pass(self._device, footprint, self._heap, limit, self._may_compile)
        return Pass(footprint, profiler=guard, inherited=inherited)

    def _stop(self, current: Pass) -> Exception:
        assert current.profiler is not None
        peak, waiting = current.profiler.peak, current.inherited
        return refusals.cannot_be_met(self.limit, peak, current.footprint, waiting, whole=False)

    @property
    def profiler(self) -> Guard | None:
        """That of the forward pass that is being measured now."""
        return self._pass.profiler if self._is_inside and self._pass is not None else None

    def wants_timings(self) -> bool:
        """Whether a pass is being measured."""
        return self.profiler is not None

    def peaks(self) -> tuple[int, int]:
        """The most that any measured pass has added, with its gradients and without."""
        return (
            max((max(each.with_gradients) for each in self._profiles), default=0),
            max((max(each.without_gradients) for each in self._profiles), default=0),
        )

    def keeps_all(self, region: object) -> bool:
        """Whether the plan keeps all that the region saves, so that it needs no tape."""
        return self._is_inside and self._pass is not None and region in self._pass.untaped

    def runs_bare(self, region: object) -> bool:
        """Whether there is so much room that what it saves will never have to move."""
        return self._pass is not None and region in self._pass.bare

    def admit(self, region: object, stretch: Stretch | None) -> None:
        """Hold what an untaped region has just saved against what was measured."""
        current = self._pass
        if current is None:  # the region has called backward itself
            return
        key = current.next_key(region)
        call = None if current.profile is None else current.profile.calls.get(key)
        if stretch is None:
            fits = call is not None and current.has_room(self._device)
        else:
            current.stretches[key] = weakref.ref(stretch)
            fits = call is not None and call.covers_untaped(stretch.sizes)
        if not fits:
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
        self.watch(replayer)

    def watch(self, replayer: Replayer) -> None:
        """Show its replay to the profiler, or else to the heap if that is near the limit."""
        if self.profiler is not None:
            replayer.observers.append(weakref.ref(self.profiler))
        elif self._heap.is_near:
            replayer.observers.append(weakref.ref(self._heap))

    def before_verifying(self) -> Count:
        """No plan covers new operations, so they get its room. Returns what counts the replay."""
        current = self._pass if self._is_inside else None
        if current is not None and current.profile is not None:
            self._give_up_plan(current)
        return self._heap.during_replay if self.profiler is None else self.profiler.count

    def _give_up_plan(self, current: Pass) -> None:
        """The pass has outgrown its measurement: free all now, and measure the next one."""
        self._profiles.remove(current.profile)
        self._change_plan(current, None, {})

    def _change_plan(self, current: Pass, profile: Profile | None, kept: planner.Plan) -> None:
        was_untaped = bool(current.untaped)
        if was_untaped:  # its count may be an earlier one
            current.footprint = self._footprint(None)
        if current.follow(profile, kept) and was_untaped:  # slow, so make it ever rarer
            self._trial *= _PATIENCE
        self._leftovers.make_room(current, self.limit)

    def _make_room_for_loss(self, current: Pass, profile: Profile, loss_bytes: int) -> None:
        """A loss can grow while the model's inputs do not. Plan for the largest so far."""
        profile.grow_loss(loss_bytes)
        current.footprint = self._footprint(None)
        self._plan_again(current, profile)

    def _make_room_for_gathering(self, current: Pass) -> None:
        """FSDP may have been told since the forward pass to hold on to its gradients."""
        if (footprint := self._footprint(None)).gathered > current.footprint.gathered:
            current.footprint = footprint
            if current.profile is not None:
                self._plan_again(current, current.profile)

    def _plan_again(self, current: Pass, profile: Profile) -> None:
        fixed, peaks = profile.peaks(current.footprint)
        if fixed + max(peaks) > self.limit:
            self._give_up_plan(current)
        else:
            self._change_plan(current, profile, profile.plan(current.footprint, self.limit))

    @contextmanager
    def backward(self, loss: Tensor, retained: bool) -> Iterator[bool]:
        """The context for the backward that ends the pass. It gives whether the plan is untried."""
        current, self._pass, self._followed, self._stopped = self._pass, None, None, None
        compiled = compiled_nodes(loss)
        with storages.unobserved():
            if graphs := compiled or (reentrant_nodes(loss) if current is None else []):
                current = self._add_graphs(current, graphs, loss)
            earlier, reach = self._leftovers.begin_backward(current, loss, retained)
            if earlier is not None:  # what it reaches of other passes counts as one more call
                current = self._extend(current, earlier)
            if current is not None and current.profile and not current.profile.reach.covers(reach):
                self._give_up_plan(current)
        if current is None:
            yield False
            return
        with ExitStack() as hooks:
            with storages.unobserved():
                loss_bytes, profiler = saved_by_loss(loss), current.profiler
                if current.footprint.gathered:
                    self._make_room_for_gathering(current)
                if profiler is not None:
                    # An old graph may have lived until this loss took its place in a variable.
                    scratch = scratch_of_loss(loss) + profiler.freed * bool(current.inherited)
                    stretch = profiler.begin_backward(loss, scratch, compiled, hooks)
                    hooks.callback(setattr, self, "_in_backward", self._in_backward)
                    self._in_backward = profiler
                else:
                    if current.profile is not None and loss_bytes > current.profile.loss_bytes:
                        self._make_room_for_loss(current, current.profile, loss_bytes)
                    self._heap.check(2 * loss_bytes)
                is_measured = profiler is not None
                self._heap.watch_backward(loss, current.regions, hooks, is_measured=is_measured)
            self._leftovers.add(current)
            try:
                yield current.profile is not None and not current.profile.followed
            except Exception:
                if not current.is_stopped:
                    raise
        if current.is_stopped:
            self._stopped = self._stop(current)
            return
        if profiler is not None:
            current.profile = current.measured(reach, loss_bytes, stretch)
            self._profiles.add(current.profile)
            self.measurements += 1
            self._was_blind |= profiler.is_blind
        elif current.profile is not None:
            current.profile.followed += 1
            if current.untaped and current.profile.followed % _BETWEEN_COUNTS:
                self._note_room(current, current.profile)
        if current.profile is not None:
            self._leftovers.end_backward(current.profile)
            self._followed = current.profile, current.kept, current.footprint, current.carried

    def _note_room(self, current: Pass, profile: Profile) -> None:
        """Whether all would fit even if every weight were unfrozen, and the buffers doubled."""
        footprint = current.footprint
        fixed, peaks = profile.peaks(footprint)
        growth = _COPIES_IN_TRAINING * footprint.in_fp32[0] + footprint.weights
        if fixed + max(peaks) + profile.droppable + growth <= self.limit:
            self._roomy = current.inputs[0], footprint._replace(tensors=())

    def planned_peak(self) -> int | None:
        """What the plan of the latest pass expected, up to the end of backward."""
        if self._followed is None:
            return None
        profile, kept, footprint, carried = self._followed
        return profile.peak_of(kept, footprint) + carried

    def count_held(self, meter: Meter) -> None:
        """Have it count what the graphs of all passes hold, as a backward begins."""
        self._leftovers.count_in(meter)

    def refusal(self) -> Exception | None:
        """The error for the latest pass, if no plan could have made it fit."""
        if self._was_blind and not self._has_warned:
            self._has_warned = True
            errors.warn(refusals.COMPILED_UNSEEN)
        if self._followed is None:
            stopped, self._stopped = self._stopped, None
            return stopped
        profile, _, footprint, _ = self._followed
        if (least := profile.least(footprint.smallest or footprint)) <= self.limit:
            return None
        self._profiles.remove(profile)
        return refusals.cannot_be_met(self.limit, least, footprint, profile.inherited)

    def before_update(self, backward: str) -> None:
        """End a pass that no backward has ended. `backward` names the call that would have."""
        unfinished = self._pass is not None and self._pass.profiler is not None
        if unfinished and not self.measurements:
            errors.warn(
                f"The memory budget is planned during {backward}, which this step did not call, "
                "so every step recomputes all that it can. Replace `loss.backward()` with it.",
            )
        if self._pass is not None:
            self._leftovers.add(self._pass)
        self._pass = None
        if self._leftovers.refresh():
            self._leftovers.make_room_for_update(self._footprint(None), self.limit)
        if self._followed is not None:
            footprint = self._followed[2]  # the update fills the room for blocks too
            self._heap.check(footprint.update + footprint.to_come + footprint.absent)
