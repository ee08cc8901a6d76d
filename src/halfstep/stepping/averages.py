"""The moving averages of a run, which follow the masters after each applied step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from halfstep import devices, errors, internals
from halfstep.changes import Changes
from halfstep.devices import stand_ins
from halfstep.devices.late import moved_to
from halfstep.internals.foreach import copy_each
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels, Slot, formats, pieces
from halfstep.kernels.pieces import Row
from halfstep.kernels.rules.average import Blend
from halfstep.memory.footprint import Footprint
from halfstep.offload.attachment import Offload
from halfstep.optim.binding import BoundOptimizer
from halfstep.ranks.agreement import Ranks
from halfstep.ranks.fsdp import Shards
from halfstep.stepping.copies import ModelCopy
from halfstep.stepping.models import ModelGroup
from halfstep.stepping.state import StepState, plain_arithmetic
from halfstep.tensors import CASTABLE, total_bytes
from halfstep.weights import slices
from halfstep.weights.state import States

Decay = float | Callable[[int], float]

_READING = 32  # bytes at most for each element of a piece, while its masters are put together
_CURE = "It is the share of the average that a step keeps, such as 0.999."


class Owner(Protocol):
    """What the averages need of the engine, which imports this module."""

    states: States
    current: StepState
    ranks: Ranks
    groups: list[ModelGroup]
    optimizers: list[BoundOptimizer]
    shards: Shards | None
    offload: Offload | None

    def footprint(self, device: torch.device) -> Footprint: ...


class _Mark(NamedTuple):
    """Tells later whether a tensor has been given other values."""

    version: int
    fingerprint: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Mark":
        return cls(internals.version(tensor), slices.fingerprint(tensor))

    def differs(self, tensor: Tensor) -> bool:
        """Only a tensor that has been written to makes it wait for a device."""
        is_written = internals.version(tensor) != self.version
        return is_written and slices.fingerprint(tensor) != self.fingerprint


class Average:
    """One copy of the models, and how it moves.

    Attributes:
        decay: None if it has come from a file, and the user has not asked for it yet.
        steps: How many it has followed, by the optimizer's position.
        origin: Until its first step, the marks of each weight and its twin as it was copied.
        is_early: Whether it was made before the run had met its ranks.
    """

    def __init__(self, copy: ModelCopy, decay: Decay | None) -> None:
        self.copy, self.decay = copy, decay
        self.steps: defaultdict[int, int] = defaultdict(int)
        self.origin: dict[Tensor, tuple[_Mark, _Mark]] = {}
        self.is_early = False

    def rules(self, positions: Sequence[int]) -> dict[int, Blend]:
        """For the next step of each of these optimizers."""
        counts = {position: self.steps[position] for position in positions}
        rules = {count: Blend.at(count, self._decay_at(count)) for count in set(counts.values())}
        return {position: rules[count] for position, count in counts.items()}

    def _decay_at(self, step: int) -> float:
        if not callable(self.decay):
            assert self.decay is not None
            return self.decay
        cure = "No weight was changed. Have the function return a number from 0 to 1 at every step."
        try:
            value = self.decay(step)
        except Exception as error:
            raise ValueError(
                f"The decay function of run.average() raised {error!r} for step {step}. {cure}"
            ) from error
        return _checked(f"The decay of run.average() for step {step}", value, cure)

    def count(self, positions: Sequence[int], applied: Tensor) -> None:
        for position in positions:
            self.steps[position] += bool(applied)


class Averages(list[Average]):
    """In the order in which the user has asked for them."""

    def __init__(self, engine: Owner, changes: Changes) -> None:
        self._engine, self._changes = engine, changes
        self._kernels = Kernels()  # not those of offloading: a row here has three tensors to read
        self._due: list[tuple[Average, dict[int, Blend]]] = []

    def add(self, decay: Decay) -> list[nn.Module]:
        """Returns the copies of the models. If it raises, nothing has changed."""
        engine = self._engine
        decay = decay if callable(decay) else _checked("decay", decay, _CURE)
        if engine.shards is not None:
            raise RuntimeError(
                "run.average() cannot follow a model that FSDP has sharded. Use DDP, or average "
                "what run.export() returns."
            )
        if not engine.optimizers:
            raise RuntimeError(
                "This run has no optimizer, so an average would never move. Pass one to "
                "halfstep.prepare, or use copy.deepcopy(model) for a fixed fp32 copy."
            )
        engine.current.settle()
        engine.current.check_not_torn()
        if (average := next((each for each in self if each.decay is None), None)) is None:
            with Changes().all_or_nothing() as changes:
                average = self.new(changes)
                self._note_origin(average)
        average.decay = decay
        return average.copy.models

    def new(self, changes: Changes) -> Average:
        """One that equals the masters, and has no decay yet. `changes` learns how to undo that."""
        engine, memory = self._engine, self._engine.groups[0].memory
        with uninterrupted(), own_work():
            average = Average(ModelCopy(engine.groups, engine.states, engine.offload), None)
            self._changes.add(self._detach)
            changes.add(undo=partial(self.discard, average))
            self.append(average)
            average.copy.attach()
        count = engine.footprint if engine.offload is None else engine.offload.counted
        memory.check_state(count, trains=True)
        return average

    def discard(self, average: Average) -> None:
        self.remove(average)
        average.copy.discard()

    def _detach(self) -> None:
        while self:
            with own_work():
                self[-1].copy.detach()
            self.pop()

    def _note_origin(self, average: Average) -> None:
        if not devices.planned():
            average.origin = {w: (_Mark.of(w), _Mark.of(t)) for w, t in average.copy.own.items()}
            average.is_early = not self._engine.ranks.groups

    def _check_start(self, average: Average, rules: dict[int, Blend]) -> None:
        """A loop that resumes from its own checkpoint may have left the average behind."""
        origin, decay = average.origin, min((rule.decay for rule in rules.values()), default=1)
        if any(mark.differs(average.copy.own[w]) for w, (_, mark) in origin.items()):
            if callable(average.decay) and decay < 0.5:  # else it has no warm-up, or is past it
                errors.warn(
                    "The average has been loaded, but its count starts from 0, so this step "
                    f"keeps only {decay:.0%} of its values. Add the number of earlier steps in "
                    "the decay function, or resume with run.load(), which restores the count."
                )
        elif (
            0 < decay < 1
            and not (average.is_early and _has_ranks())  # `_meet_ranks` starts it again
            and any(mark.differs(weight) for weight, (mark, _) in origin.items())
        ):
            errors.warn(
                "The model's weights have been loaded or changed since run.average(), so the "
                "average starts from the old ones. Call run.average() after that, or load the "
                "average too."
            )

    def _meet_ranks(self, average: Average) -> None:
        """DDP has given all ranks the first one's weights, since this one copied its own."""
        if self._engine.ranks.groups and average.is_early:
            for weight, (_, mark) in average.origin.items():
                if slices.fingerprint(average.copy.own[weight]) == mark.fingerprint:
                    average.copy.restart(weight)  # else it has the user's values
            average.origin = {}

    def before_update(self, chosen: Sequence[BoundOptimizer]) -> None:
        """All that can refuse or allocate. The last step must have been settled."""
        self._due = []
        if not self:
            return
        positions = list(map(self._engine.optimizers.index, chosen))
        due = [(each, each.rules(positions)) for each in self if each.decay is not None]
        for average, _ in due:
            average.copy.check()
        if unasked := [each for each in self if each.decay is None]:
            errors.warn(
                "The run has loaded a moving average that no run.average() has asked for, so it "
                "is dropped, and later checkpoints will lack it. To keep it, call run.average() "
                "as the saved run did, before the first step."
            )
        for average in unasked:
            self.discard(average)
        with own_work():
            for average, rules in due:
                self._check_start(average, rules)
            for average in self:
                average.copy.loaded.clear()
                average.copy.catch_up()
                self._meet_ranks(average)
        self._due = due

    def follow(self, applied: Tensor) -> None:
        """After the update. A device decides itself whether anything moves."""
        due, self._due = self._due, []
        if not due or (applied.is_cpu and not applied):
            return
        with own_work():
            for average, rules in due:
                self._meet_ranks(average)  # a closure's backward may have been the first
                average.origin = {}
                for rule, rows in self._rows(average, rules).items():
                    self._blend(rule, rows, applied)
                if any(rule.decay < 1 for rule in rules.values()):
                    _copy_buffers(average.copy, applied)
                self._engine.current.unread.add(applied, partial(average.count, list(rules)))

    def _rows(self, average: Average, rules: dict[int, Blend]) -> dict[Blend, list[Row]]:
        """A weight moves when its own optimizer steps. One that has none moves with any."""
        engine, first, found = (
            self._engine,
            next(iter(rules.values())),
            defaultdict[Blend, list[Row]](list),
        )
        of_weight: dict[Tensor, Blend | None] = {}
        for position, bound in enumerate(engine.optimizers):
            for weight in bound.weights:
                of_weight[weight] = of_weight.get(weight) or rules.get(position)
        for weight, twin in average.copy.own.items():
            if (rule := of_weight.get(weight, first)) and rule.decay < 1 and twin.numel():
                found[rule].append((twin.detach(), weight.detach(), engine.states[weight].extra()))
        return found

    def _blend(self, rule: Blend, rows: list[Row], applied: Tensor) -> None:
        offload, one = self._engine.offload, torch.ones_like(applied, dtype=torch.float32)

        def launch(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
            slots = [Slot(twin, None, master, (), None) for twin, master in pairs]
            self._kernels.launch(rule, slots, one, applied)

        for batch in [rows] if offload is None else offload.in_batches(rows):
            whole, split = [], []
            for twin, weight, extra in batch:
                if twin.dtype is not torch.float32 or weight.dtype not in CASTABLE:
                    _blend_wide(twin, weight, extra, rule.decay, applied)
                elif extra is None:
                    whole.append((twin, weight))
                else:
                    split.append((twin, weight, extra))
            launch(whole)
            for twin, weight, extra in pieces.pieces(split, written=[0]):
                launch([(twin, formats.read_master(weight, extra))])

    def added_to(self, counted: Footprint, device: torch.device) -> Footprint:
        """It changes nothing, so a forward pass may call it."""
        if not self:
            return counted
        pairs = [(w, t) for each in self for w, t in each.copy.own.items() if w.device == device]
        buffers = [b for each in self for b in each.copy.own_buffers() if b.device == device]
        weights = list(dict(pairs))
        update = 0 if device == stand_ins.META else self._kernels.temporaries(weights)
        if sizes := [w.numel() for w in weights if self._engine.states[w].extra() is not None]:
            joined = min(sum(sizes), pieces.most_joined(sum(sizes), device))
            update += _READING * max(joined, min(max(sizes), devices.piece(device)))
        return counted._replace(
            averages=sum(w.numel() * twin.itemsize for w, twin in pairs) + total_bytes(buffers),
            update=max(counted.update, update),
            tensors=[*counted.tensors, *(twin for _, twin in pairs), *buffers],
        )


@contextmanager
def own_work() -> Iterator[None]:
    """Whatever context the user has called us in."""
    with torch.inference_mode(False), plain_arithmetic():
        yield


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _checked(name: str, decay: object, cure: str) -> float:
    try:
        return errors.number(name, decay, 0, 1)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} {cure}") from None


def _blend_wide(
    twin: Tensor, weight: Tensor, extra: Tensor | None, decay: float, applied: Tensor
) -> None:
    """For fp64 and complex weights, which the kernels do not serve."""
    for ours, high, low in pieces.cut((twin, weight, extra)):
        master = (high if low is None else formats.read_master(high, low)).to(ours.dtype)
        moved = torch.where(master == ours, ours, ours.lerp(master, 1 - decay))
        ours.copy_(torch.where(moved_to(ours.device, applied), moved, ours))


def _copy_buffers(copy: ModelCopy, applied: Tensor) -> None:
    rows = [(ours.detach(), theirs.detach()) for _, _, ours, theirs in copy.buffers()]
    if applied.is_cpu:
        return copy_each([row[0] for row in rows], [row[1] for row in rows])
    for ours, theirs in pieces.pieces(rows, written=[0]):
        ours.copy_(torch.where(moved_to(ours.device, applied), theirs, ours))
