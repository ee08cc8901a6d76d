"""A pass in progress: all the forward calls up to a backward."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.containers import tensors_in
from halfstep.internals.allocators import allocated
from halfstep.internals.generated import is_compiled_node, outputs_of
from halfstep.memory import planner, storages
from halfstep.memory.footprint import Footprint
from halfstep.memory.guard import Guard
from halfstep.memory.profiles import Inputs, Profile, Reach, Shapes
from halfstep.memory.replay import Replayer
from halfstep.memory.untaped import Stretch
from halfstep.weights import fp32_sums

_AMPLE = 16  # times what a pass needs if it keeps everything
_BARE_SHARE = 4  # bare calls may fill one such part of the room
_TURNS = 16  # passes, in one of which a region has its hooks again


@dataclass(eq=False)
class Graph:
    """Lives as long as the graph of a forward call.

    Attributes:
        waits: Whether the last backward is known to have missed it, or to have retained it.
        saved: Its outputs and what it has saved outside the regions, if it was likely to wait.
    """

    inputs: Inputs
    waits: bool = False
    saved: list[weakref.ref[UntypedStorage]] = field(default_factory=list)


@dataclass
class Pass:
    """The pass in progress. It has a profile to follow, or a profiler, or has given up on both."""

    footprint: Footprint
    profile: Profile | None = None
    profiler: Guard | None = None
    kept: planner.Plan = field(default_factory=dict)
    inherited: int = 0  # the size of the leftovers of earlier passes
    carried: int = 0  # the bytes that those keep by choice
    inputs: list[Inputs] = field(default_factory=list)
    counts: Counter[Hashable] = field(default_factory=Counter)  # of each region's calls
    replayers: dict[Hashable, weakref.ref[Replayer]] = field(default_factory=dict)
    graphs: list[weakref.ref[Graph]] = field(default_factory=list)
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
        # What waits for a later backward may have to make room for it.
        waiting = {key for key, call in calls.items() if call.end is None and call.sizes}
        replayed = in_part | waiting
        taped = {key[0] for key, call in calls.items() if key in replayed or call.saved is None}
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

    def note_outputs(self, outputs: list[Tensor]) -> None:
        """Of a call. The loss is whatever the graph has after them."""
        graph, nodes = Graph(self.inputs[-1]), {t.grad_fn for t in outputs if t.grad_fn}
        if self.profile is None or self.profile.reach.leaves_some:
            made = (each for each in outputs if each.grad_fn and storages.has_storage(each))
            graph.saved = [
                weakref.ref(t.untyped_storage()) for t in (*made, *saved_in(_after(nodes)))
            ]
        for node in nodes:
            node.metadata.setdefault(Graph, {})[graph.inputs.kind] = graph  # type: ignore[attr-defined]
        self.graphs.append(weakref.ref(graph))

    def is_plain(self) -> bool:
        """Whether it is one call, through which the measured backward has gone."""
        return len(self.graphs) == 1 and self.profile is not None and all(self.profile.reach.calls)

    def measured(self, reach: Reach, loss_bytes: int, loss_stretch: int) -> Profile:
        """What its profiler has found, once backward has ended."""
        assert self.profiler is not None
        self.profiler.allow_for_early_replays(loss_bytes)
        calls = self.profiler.calls
        for call in calls.values() if reach.retains else ():
            call.end = None
        planner.rank_options(list(calls.values()))
        peaks = self.profiler.with_gradients, self.profiler.without_gradients
        return Profile(self.inputs, self.inherited, reach, calls, *peaks, loss_bytes, loss_stretch)

    def is_alive(self) -> bool:
        """Whether a backward could still reach any of it."""
        refs: Iterable[weakref.ref[Any]]
        refs = chain(self.graphs, self.replayers.values(), self.stretches.values())
        return any(ref() for ref in refs)

    def agrees_with(self, profile: Profile) -> bool:
        """Whether its regions so far have run as they did there, on tensors that are no larger."""
        for key, reference in self.replayers.items():
            call, replayer = profile.calls.get(key), reference()
            if call is None or (replayer and not call.covers(replayer.structure, replayer.sizes)):
                return False
        return self.stretches.keys() <= profile.calls.keys() and self.bare.isdisjoint(self.counts)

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
        resident = storages.ids_of(self.footprint.tensors if leaving else ())
        for key in leaving:
            if (stretch := self.stretches[key]()) is not None:
                stretch.move_to_host(resident)
        return stays or bool(leaving)


def graphs_before(loss: Tensor) -> set[Graph]:
    """Of the forward calls that its backward will reach."""
    marks = (node.metadata.get(Graph) for node in fp32_sums.graph_of(loss))
    return {graph for mark in marks if mark for graph in mark.values()}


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
    return [node for node in nodes_of_loss(loss) if type(node) is internals.ReentrantCheckpoint]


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
    return sum({saved.data_ptr(): saved.nbytes for saved in saved_in(nodes_of_loss(loss))}.values())


def saved_in(nodes: list[Any]) -> list[Tensor]:
    """What these hold that is neither a weight nor left to a hook."""
    found = (each for node in nodes for each in internals.saved_by(node))
    plain = (each for each in found if isinstance(each, Tensor) and storages.has_storage(each))
    return [each for each in plain if not storages.is_weight(each)]


def scratch_of_loss(loss: Tensor) -> int:
    """The most that a loss outside the models has held and freed again, as far as it says so."""
    return max((getattr(node, "forward_bytes", 0) for node in nodes_of_loss(loss)), default=0)


def nodes_of_loss(loss: Tensor) -> list[Any]:
    """Those after the models' outputs."""
    return _after(filter(None, [loss.grad_fn]))


def _after(roots: Iterable[Any]) -> list[Any]:
    """The nodes that lead from the outputs of earlier calls to these."""
    nodes, _ = fp32_sums.reachable(roots, stops_at=lambda node: Graph in node.metadata)
    return [node for node in nodes if Graph not in node.metadata]
