"""What `Run.step` returns. Pickles name this module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Step:
    """The outcome of one step. Each value is read from the device only when it is asked for."""

    __slots__ = ("_applied", "_grad_norm", "_loss_scale", "_settle")
    _settle: Callable[[], None] | None

    def __init__(self, applied: Tensor, grad_norm: Tensor, loss_scale: Tensor | None) -> None:
        self._applied, self._grad_norm, self._loss_scale = applied, grad_norm, loss_scale

    @property
    def applied(self) -> bool:
        """False if a gradient was not finite, and the step was skipped."""
        self._complete()
        return bool(self._applied)

    @property
    def grad_norm(self) -> float:
        """The 2-norm over all that was stepped: unscaled, and before clipping."""
        self._complete()
        return float(self._grad_norm)

    @property
    def loss_scale(self) -> float:
        """The factor that this step's losses were multiplied by."""
        return 1.0 if self._loss_scale is None else float(self._loss_scale)

    def _complete(self) -> None:
        if (settle := getattr(self, "_settle", None)) is not None:
            self._settle = None
            settle()

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {name: getattr(self, name) for name in self.__slots__ if name != "_settle"}

    def __repr__(self) -> str:
        return (
            f"Step(applied={self.applied}, grad_norm={self.grad_norm:.6g}, "
            f"loss_scale={self.loss_scale:g})"
        )


def on_reading(step: Step, settle: Callable[[], None]) -> None:
    """Have `settle` called before anybody learns whether the step was applied."""
    step._settle = settle


def applied_on_device(step: Step) -> Tensor:
    return step._applied


def norm_on_device(step: Step) -> Tensor:
    """For a trainer that logs it later. A function, because every member of the class is public."""
    return step._grad_norm
