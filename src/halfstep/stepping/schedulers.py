"""The learning-rate schedulers of a run, which move only with the updates that are applied.

Whether a GPU has applied one is known only later. So they move at once, and are put back before
the next update if it was skipped. Where that might not restore everything, the host waits.
"""

import copy
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from halfstep import errors
from halfstep.devices.late import Readings
from halfstep.internals.optim import alive
from halfstep.stepping.formulas import may_keep_state

_ABSENT = object()


class Schedulers(list[Any]):
    """Steps them after an update, and notices a loop that steps them too."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = weakref.WeakMethod(settle)
        self._positions: dict[int, tuple[int | None, int]] = {}
        self._left: dict[int, _Place] = {}  # by the id of a scheduler: where it last was
        self._is_alone: dict[int, bool] = {}  # by the same: whether nothing else sets its rates

    def take_on(self, schedulers: Sequence[Any]) -> None:
        self.extend(schedulers)
        self._left.update({id(each): _Place(each) for each in schedulers if _can_go_back(each)})

    def advance(self, idle: Container[object], applied: Tensor, later: Readings) -> Any:
        """All but those of the `idle` optimizers. Returns the error of one that refuses."""
        refusals: list[Exception] = []
        for scheduler in self:
            if getattr(scheduler, "optimizer", None) not in idle:
                step, known = partial(self._step, scheduler, refusals), len(refusals)
                try:
                    self.unless_skipped(scheduler, step, applied, later)
                except Exception as error:
                    if error not in refusals:  # ours, so the step is not whole
                        raise
                else:
                    del refusals[known:]  # of a step that was skipped
        return refusals[-1] if refusals else None

    def _step(self, scheduler: Any, refusals: list[Exception]) -> None:
        position = getattr(scheduler, "last_epoch", None)
        left_at, overtaken = self._positions.get(id(scheduler), (None, 0))
        overtaken = overtaken + 1 if left_at is not None and position == left_at + 1 else 0
        try:
            scheduler.step()
            if overtaken == 2:  # once could be a loaded state
                errors.warn(
                    f"{type(scheduler).__name__} moves twice for each update: run.step() steps "
                    "it, and so does your loop. Remove the `scheduler.step()`."
                )
        except Exception as error:
            refusals.append(error)
            raise
        finally:
            self._positions[id(scheduler)] = getattr(scheduler, "last_epoch", None), overtaken

    def unless_skipped(
        self, scheduler: Any, step: Callable[[], object], applied: Tensor, later: Readings
    ) -> None:
        """Have `step` move the scheduler, for good only if the update was `applied`."""
        if applied.is_cpu or not _can_go_back(scheduler):
            if applied:
                step()
            return
        before = _Place(scheduler)
        if not self._is_undisturbed(scheduler):
            try:
                if applied:
                    step()
            finally:
                self._left[id(scheduler)] = _Place(scheduler)
            return
        go_back = partial(self._go_back, scheduler, before, dict(self._positions))
        try:
            step()
        except Exception:
            self._left[id(scheduler)] = _Place(scheduler)
            if applied:
                raise
            go_back()
        else:
            self._left[id(scheduler)] = _Place(scheduler)
            for part in _with_parts(scheduler):
                if getattr(vars(part), "settle", None) is not self._settle:
                    part.__dict__ = _Attributes(vars(part), self._settle)
            later.add(applied, lambda was: was or go_back())

    def _is_undisturbed(self, scheduler: Any) -> bool:
        """Whoever else sets the rates may compute them from the ones that we would take back."""
        key = id(scheduler)
        if key not in self._is_alone:
            own = set(map(id, _with_parts(scheduler)))
            others = (each for each in alive(LRScheduler) if id(each) not in own)
            optimizers = [vars(each).get("optimizer") for each in others]
            self._is_alone[key] = not any(each is scheduler.optimizer for each in optimizers)
        if key not in self._left or self._left[key].has_moved():  # as by a load
            return False
        self._is_alone[key] &= not self._left[key].were_rates_edited()
        return self._is_alone[key]

    def _go_back(self, scheduler: Any, before: "_Place", positions: dict[int, Any]) -> None:
        key = id(scheduler)
        left = self._left[key]
        self._is_alone[key] &= left.has_moved() or not left.were_rates_edited()
        if key in positions:
            self._positions[key] = positions[key]
        else:
            self._positions.pop(key, None)
        kept = before.restore(left)
        self._left[key] = _Place(scheduler)
        if kept:
            errors.warn(
                f"The optimizer's {errors.listing(sorted(kept))} was set after a skipped step, "
                f"while {type(scheduler).__name__} was still one step ahead. Your value stays, so "
                "it is one step ahead too if you computed it from the old one. Read "
                "`step.applied` before you read or set it."
            )


class _Attributes(dict[str, Any]):
    """A scheduler's `__dict__`, which completes the last step before it is saved or copied.

    Schedulers take no hooks, and their `state_dict` would save a method that we gave the instance.
    """

    def __init__(self, entries: dict[str, Any], settle: Callable[[], Any]) -> None:
        super().__init__(entries)
        self.settle = settle  # a weak reference

    def items(self) -> Any:
        if (settle := self.settle()) is not None:
            settle()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _Place:
    """The attributes of a scheduler and its parts, and its optimizer's settings, as they are."""

    def __init__(self, scheduler: Any) -> None:
        self._parts = [(each, _copied(vars(each))) for each in _with_parts(scheduler)]
        self._groups = [(group, dict(group)) for group in scheduler.optimizer.param_groups]

    def has_moved(self) -> bool:
        return any(part.last_epoch != old["last_epoch"] for part, old in self._counting())

    def _counting(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        return ((part, old) for part, old in self._parts if "last_epoch" in old)

    def were_rates_edited(self) -> bool:
        return any(group["lr"] != old["lr"] for group, old in self._groups)

    def restore(self, left: "_Place") -> set[str]:
        """Undo what led from here to `left`. Returns the settings that others have set since."""
        if not left.has_moved():
            for (part, old), (_, new) in zip(self._parts, left._parts, strict=True):
                _undo(vars(part), old, new)
        pairs = zip(self._groups, left._groups, strict=True)
        return {key for (group, old), (_, new) in pairs for key in _undo(group, old, new)}


def _undo(table: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Where it still holds the new value. Returns the keys that changed, and then again."""
    kept = []
    for key, value in new.items():
        if _same(before := old.get(key, _ABSENT), value):
            continue
        now = table.get(key)
        if not (now is value or (type(value) in (list, dict) and _same(now, value))):
            kept.append(key)
        elif before is _ABSENT:
            del table[key]
        else:
            table[key] = before
    return kept


def _same(first: Any, second: Any) -> bool:
    if type(first) is list and type(second) is list and len(first) == len(second):
        return all(map(_same, first, second))
    if type(first) is dict and type(second) is dict and first.keys() == second.keys():
        return all(_same(value, second[key]) for key, value in first.items())
    return first is second or (
        isinstance(first, float) and isinstance(second, float) and first == second
    )


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in dict.items(attributes)}


def _with_parts(scheduler: Any) -> list[Any]:
    """Itself, and those that it holds, as a `SequentialLR` does."""
    found = [scheduler]
    for each in found:
        for value in vars(each).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, LRScheduler) and item not in found:
                    found.append(item)
    return found


def _can_go_back(scheduler: Any) -> bool:
    """Whether stepping it changes only attributes, and numbers in its optimizer's groups."""
    if not isinstance(scheduler, LRScheduler):
        return False
    for part in _with_parts(scheduler):
        if "step" in vars(part) or type(part).step.__module__ != LRScheduler.__module__:
            return False
        if type(part).state_dict.__module__ != LRScheduler.__module__:  # we would not see it saved
            return False
        formulas = [*getattr(part, "lr_lambdas", ()), *filter(callable, vars(part).values())]
        if type(part).get_lr.__module__ != LRScheduler.__module__:
            formulas.append(part.get_lr)
        if any(map(may_keep_state, formulas)):
            return False
    return not any(isinstance(group["lr"], Tensor) for group in scheduler.optimizer.param_groups)
