"""A pass in progress, and the profile that a measured one leaves.

A pass is all the forward calls up to a backward.
"""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals.allocators import allocated
from halfstep.internals.generated import is_compiled_node, outputs_of
from halfstep.memory import planner, storages
from halfstep.memory.footprint import Footprint
from halfstep.memory.guard import Guard
from halfstep.memory.replay import Replayer
from halfstep.memory.untaped import Stretch
from halfstep.tensors import tensors_in
from halfstep.weights import fp32_sums

Shapes = tuple[tuple[int, ...], ...]

_AMPLE = 16  # times what a pass needs if it keeps everything
_BARE_SHARE = 4  # bare calls may fill one such part of the room
_TURNS = 16  # passes, in one of which a region has its hooks again


@dataclass(eq=False)
class Profile:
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
        peaks = self.without_gradients if footprint.has_all_gradients else self.with_gradients
        return footprint.fixed, peaks

    def least(self, footprint: Footprint) -> int:
        """The smallest budget that the step fits."""
        fixed, peaks = self.peaks(footprint)
        return max(fixed + max(peaks), footprint.at_update)


@dataclass
class Pass:
    """The pass in progress. It has a profile to follow, or a profiler, or has given up on both."""

    footprint: Footprint
    profile: Profile | None = None
    profiler: Guard | None = None
    kept: planner.Plan = field(default_factory=dict)
    shapes: list[Shapes] = field(default_factory=list)
    counts: Counter[Hashable] = field(default_factory=Counter)  # of each region's calls
    replayers: dict[Hashable, weakref.ref[Replayer]] = field(default_factory=dict)
    graphs: list[weakref.ref[Any]] = field(default_factory=list)
    untaped: set[Hashable] = field(default_factory=set)  # regions, of which the plan keeps all
    stretches: dict[Hashable, weakref.ref[Stretch]] = field(default_factory=dict)
    bare: set[Hashable] = field(default_factory=set)  # those of them that need no hooks
    most_allocated: int | None = None  # after a bare call, if the allocator keeps count
    is_watched: bool = False  # whether each operation of its latest forward call checks the heap
    regions: list[int] = field(default_factory=list)  # as `Heap.in_region` notes them

    @property
    def is_stopped(self) -> bool:
        """Whether it has gone so far over the budget that it was not left to finish."""
        return self.profiler is not None and self.profiler.peak > self.profiler.ceiling

    def leave_tape(self, in_part: set[Hashable], limit: int, device: torch.device) -> None:
        """Choose the regions that run untaped, and those that run bare.

        Args:
            in_part: The calls of which the plan replays something.
        """
        assert self.profile is not None
        calls = self.profile.calls
        taped = {key[0] for key, call in calls.items() if key in in_part or call.saved is None}
        self.untaped = {region for region, _ in calls} - taped
        fixed, peaks = self.profile.peaks(self.footprint)
        room = limit - fixed
        if _AMPLE * (max(peaks) + self.profile.droppable) > room:
            return
        # A cut finds its region by the hooks, so one with a second stretch needs them.
        turns = enumerate(calls, self.profile.followed)
        self.bare = {r for turn, (r, _) in turns if turn % _TURNS and (r, 2) not in calls} - taped
        if (now := allocated(device)) is not None:
            self.most_allocated = now + room // _BARE_SHARE

    def has_room(self, device: torch.device) -> bool:
        """For what the bare calls so far have saved."""
        return self.most_allocated is None or (allocated(device) or 0) <= self.most_allocated

    def next_key(self, region: object) -> Hashable:
        """For a call that has just ended."""
        self.counts[region] += 1
        return region, self.counts[region]

    def note_outputs(self, outputs: Iterable[Tensor]) -> None:
        """Of a call. The loss is whatever the graph has after them."""
        for node in {t.grad_fn for t in outputs} - {None}:
            token = node.metadata.setdefault(_Token, _Token())  # type: ignore[union-attr]
            self.graphs.append(weakref.ref(token))

    def is_alive(self) -> bool:
        """Whether a backward could still reach any of it."""
        refs = chain(self.graphs, self.replayers.values(), self.stretches.values())
        return any(ref() for ref in refs)

    def follow(self, profile: Profile | None, kept: planner.Plan) -> bool:
        """Change plans, and free what the regions so far have kept beyond the new one.

        Returns whether untaped regions had kept any of that.
        """
        stays = profile is None and not self.bare.isdisjoint(self.counts)
        self.profile, self.kept, self.untaped, self.bare = profile, kept, set(), set()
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
        return stays or bool(leaving)


class _Token:
    """Lives as long as the graph of a call."""


def inputs_of(args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], Shapes]:
    """The tensors that a call is given, and their shapes."""
    with storages.unobserved():
        inputs = tensors_in((args, kwargs))
        return inputs, tuple(tuple(tensor.shape) for tensor in inputs if not tensor.is_nested)


def compiled_nodes(loss: Tensor) -> list[Any]:
    """The backward nodes of the compiled graphs that lead to it, in the order of their calls."""
    nodes = fp32_sums.graph_of(loss) if internals.has_compiled() else ()
    return sorted(filter(is_compiled_node, nodes), key=internals.creation_order)


def reentrant_nodes(loss: Tensor) -> list[Any]:
    """Of the reentrant checkpoints outside the models. A model in one is called without a graph."""
    return [node for node in _nodes_of(loss) if type(node) is internals.ReentrantCheckpoint]


def shapes_of_graphs(nodes: list[Any]) -> Shapes:
    """Of what they have saved and returned, from which all their other sizes follow."""
    saved = (each for node in nodes for each in internals.saved_by(node))
    shapes = [tuple(t.shape) for t in saved if isinstance(t, Tensor) and not t.is_nested]
    return (*shapes, *(shape for node in nodes for shape, _ in outputs_of(node)))


def returned_by(nodes: list[Any]) -> int:
    """The bytes of their results."""
    return sum(math.prod(shape) * kind.itemsize for n in nodes for shape, kind in outputs_of(n))


def saved_by_loss(loss: Tensor) -> int:
    """The bytes that the graph holds between the models' outputs and the loss."""
    sizes = {
        saved.data_ptr(): 0 if storages.is_weight(saved) else saved.nbytes
        for node in _nodes_of(loss)
        for saved in internals.saved_by(node)
        if isinstance(saved, Tensor) and storages.has_storage(saved)
    }
    return sum(sizes.values())


def scratch_of_loss(loss: Tensor) -> int:
    """The most that a loss outside the models has held and freed again, as far as it says so."""
    return max((getattr(node, "forward_bytes", 0) for node in _nodes_of(loss)), default=0)


def _nodes_of(loss: Tensor) -> list[Any]:
    nodes = fp32_sums.graph_of(loss, stops_at=lambda node: _Token in node.metadata)
    return [node for node in nodes if _Token not in node.metadata]


def volume(shapes: Shapes) -> int:
    return max((math.prod(shape) for shape in shapes), default=0)
