"""The one stack on which a run notes all that it does to the user's objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from halfstep.wrappers import Layer, wrap

Action = Callable[[], object] | None


class Changes:
    """Takes changes back, the latest first: all at the run's end, or those of a failed set-up."""

    def __init__(self) -> None:
        self._stack: list[tuple[Action, Action]] = []

    def add(self, detach: Action = None, *, undo: Action = None) -> None:
        """`detach` ends the change. After a failure, `undo` is called in its place, if given."""
        self._stack.append((detach, undo or detach))

    def wrap(self, module: nn.Module, layer: Layer, name: str = "forward") -> None:
        self.add(layer.remove)
        wrap(module, layer, name)

    @contextmanager
    def all_or_nothing(self) -> Iterator["Changes"]:
        start = len(self._stack)
        try:
            yield self
            # What only an undo needs, such as the bits that a conversion dropped, can be freed now.
            self._stack[start:] = [(detach, None) for detach, _ in self._stack[start:]]
        except BaseException:
            while len(self._stack) > start:
                if (undo := self._stack.pop()[1]) is not None:
                    undo()
            raise

    def detach(self) -> None:
        """If it is interrupted, a second call finishes the work."""
        while self._stack:
            if (detach := self._stack[-1][0]) is not None:
                detach()
            self._stack.pop()
