"""The learning-rate schedulers of a run."""

from collections.abc import Container
from typing import Any

from halfstep import errors


class Schedulers(list[Any]):
    """Steps them after an update, and notices a loop that steps them too."""

    def __init__(self) -> None:
        self._positions: dict[int, tuple[int | None, int]] = {}

    def advance(self, idle: Container[object]) -> Exception | None:
        """All but those of the `idle` optimizers. Returns the error of one that refuses."""
        refusal = None
        for scheduler in self:
            if getattr(scheduler, "optimizer", None) in idle:
                continue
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
                refusal = error
            self._positions[id(scheduler)] = getattr(scheduler, "last_epoch", None), overtaken
        return refusal
