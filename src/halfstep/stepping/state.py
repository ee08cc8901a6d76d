"""The step that is under way: its phase, its loss scale and the verdict on its gradients."""

import enum
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import internals
from halfstep.devices.late import Readings, moved_to
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels
from halfstep.weights.gradient_values import real_values
from halfstep.wrappers import Layer, Order

_CLIP_EPSILON = 1e-6  # as in `clip_grad_norm_`
_FP32_MAX = torch.finfo(torch.float32).max


class Phase(enum.Enum):
    """What the run's `.grad` hold, and whether a failure has left it unable to go on."""

    IDLE = "nothing from this run"
    ACCUMULATING = "sums that carry the step's scale"
    UNSCALED = "true gradients, which the user may edit"
    SPOILED = "part of a call that failed, which only clearing them removes"
    TORN = "anything: the weights or the optimizer's state are half changed, until a load"


class Verdict(NamedTuple):
    """What the update needs to know of the gradients. It stays on the device."""

    weights: list[Tensor]  # those with a gradient
    squares: Tensor  # for each of them
    norm: Tensor
    finite: Tensor
    multiplier: Tensor  # unscales, and after `clipped` also clips

    def clipped(self, limit: float | None) -> "Verdict":
        multiplier = self.multiplier
        if limit:
            multiplier = multiplier * (limit / (self.norm + _CLIP_EPSILON)).clamp(max=1)
        return Verdict(*self[:4], multiplier.float())


class Spent:
    """The gradients that an update has used, and has left for the loop to zero.

    Attributes:
        kept: By weight, whether the loop zeroed the last of them in place, or set it to None.
    """

    def __init__(self) -> None:
        self._marks: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        self.kept: dict[Tensor, bool] = {}

    def add(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if (grad := weight.grad) is not None:
                self._marks[weight] = weakref.ref(grad), internals.version(grad)

    def covers(self, weight: Tensor) -> bool:
        """Whether its gradient is one of them, and has not been written since."""
        if weight not in self._marks or (grad := weight.grad) is None:
            return False
        ref, version = self._marks[weight]
        return ref() is grad and version == internals.version(grad)

    def weights(self) -> list[Tensor]:
        return list(filter(self.covers, self._marks))

    def note_kept(self) -> None:
        self.kept |= {w: w.grad is not None for w in self._marks if not self.covers(w)}

    def drop_written(self) -> None:
        """After a backward, or `renew` would take what that has added for zeros."""
        self._marks = {weight: self._marks[weight] for weight in self.weights()}

    def renew(self) -> None:
        """Before a backward: what the loop has zeroed in place holds nothing new either."""
        self.note_kept()
        marks, self._marks = self._marks, {}
        self.add(weight for weight, (ref, _) in marks.items() if ref() is weight.grad)

    def to_be_zeroed(self) -> list[Tensor]:
        """The weights whose gradients will stay as zeros, if the loop does as it has done."""
        usual = any(self.kept.values())
        return [weight for weight in self.weights() if self.kept.get(weight, usual)]

    def clear(self) -> None:
        self._marks = {}


class StepState:
    """All that a run remembers between a step's first forward pass and its update.

    Attributes:
        scale: Of this step's losses; None if they are not scaled.
        overflows: NaN for each gradient that was not finite when it was unscaled, else 0. An edit
            may hide that, but the scale was too high all the same.
        stamps: Each gradient's identity and version, as the last backward left it.
        unscaled: The weights whose gradients are true ones, though the phase is ACCUMULATING: a
            scaler unscales one optimizer at a time.
        checked: The optimizers for which the loop has asked for that.
        spent: Gradients that belong to no step any more.
        buffers: By a module's position and a name: the buffer, and its value before this step.
        has_scaled: Whether the scaler has scaled a loss since its last update.
        stepped: The optimizers that it has stepped since then, with the verdict if there was one.
        agreed: Whether this rank has taken part in the step's collective.
        failed_call: The name of the one that left the phase SPOILED or TORN.
        refusal: An error that the next `step` raises, where the other ranks can hear of it.
        unread: What the last step has left to do once a GPU's results have reached the host.
    """

    def __init__(self) -> None:
        self.buffers: dict[tuple[int, str], tuple[Tensor, Tensor]] | None = None
        self.agreed, self.unread, self.spent = False, Readings(), Spent()
        self.has_scaled, self.stepped = False, dict[object, Verdict | None]()
        self.refusal: Exception | None = None
        self.phase, self.failed_call = Phase.IDLE, ""
        self.enter(Phase.IDLE, None)

    def enter(self, phase: Phase, scale: Tensor | None) -> None:
        self.phase, self.scale = Phase.TORN if self.phase is Phase.TORN else phase, scale
        self.overflows: dict[Tensor, Tensor] = {}
        self.stamps: dict[Tensor, tuple[int, int]] = {}
        self.unscaled: set[Tensor] = set()
        self.checked: set[object] = set()

    def fail(self, phase: Phase, call: str) -> None:
        if self.phase is not Phase.TORN:
            self.phase, self.failed_call = phase, call

    def settle(self, *, quietly: bool = False) -> None:
        """Complete the last step, before the next update or a look at what it has left.

        `quietly`: if it turns out to have ruined the weights, only the phase says so.
        """
        while self.unread:
            with uninterrupted():
                try:
                    self.unread.finish()
                except BaseException as error:
                    if not isinstance(error, Warning):  # a filter has raised it, at the very end
                        self.fail(Phase.TORN, "step")
                    if not (quietly and isinstance(error, FloatingPointError)):
                        raise

    def check_not_torn(self) -> None:
        if self.phase is Phase.TORN:
            cure = "Resume with run.load() from the last checkpoint."
            if self.failed_call == "detach":
                cure = "Call run.detach() again."
            raise RuntimeError(
                f"run.{self.failed_call}() failed when it had changed part of the run's state, so "
                f"the run can neither go on nor be saved. {cure}"
            )

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Around the part of a load that cannot be taken back. It ends a TORN phase."""
        self.phase = Phase.IDLE
        try:
            yield
        except BaseException:
            self.fail(Phase.TORN, "load")
            raise

    @property
    def carried(self) -> Tensor | None:
        """The factor by which the gradients are now too large, if any."""
        return self.scale if self.phase is Phase.ACCUMULATING else None

    @property
    def takes_assigned(self) -> bool:
        """Whether any gradients are what `torch.autograd.grad` has made of a scaled loss."""
        return self.has_scaled and self.phase is Phase.IDLE

    def carried_by(self, weights: Iterable[Tensor]) -> Tensor | None:
        """The same for some gradients, of which all or none have been unscaled."""
        return None if self.unscaled and not self.unscaled.isdisjoint(weights) else self.carried

    def measure(self, weights: list[Tensor], kernels: Kernels) -> Verdict:
        """This rank's own verdict."""
        grads: list[Any] = [weight.grad for weight in weights]
        forms = {(type(grad), grad.layout, grad.dtype) for grad in grads}
        if any(form[:2] != (Tensor, torch.strided) or form[2].is_complex for form in forms):
            grads = list(map(real_values, grads))
        squares = kernels.sum_squares(grads)
        if self.overflows:
            none = squares.new_zeros(())
            marks = [self.overflows.get(weight, none).to(none.device) for weight in weights]
            squares = squares + torch.stack(marks)
        norm = squares.sum().sqrt()
        if (carried := self.carried_by(weights)) is None:
            multiplier = torch.ones_like(norm)
        else:
            multiplier = moved_to(norm.device, carried).to(norm.dtype).reciprocal()
            norm = norm * multiplier
        finite = norm < torch.inf
        if self.scale is not None:  # a scale below 1 can hide an overflow of fp32
            largest = squares.max().sqrt()
            finite &= largest * multiplier <= largest.clamp(min=_FP32_MAX)
        return Verdict(weights, squares, norm, finite, multiplier)


class RefusesIfTorn(Layer):
    """On a model's `state_dict`, by which trainers save."""

    def __init__(self, current: StepState) -> None:
        self.current = current

    def __call__(self, destination: Any, prefix: str, keep_vars: bool) -> Any:
        if not keep_vars:  # with it, `run.load` reads the shapes
            self.current.settle()
            self.current.check_not_torn()
        return self.inner(destination, prefix, keep_vars)


class HoldsSignals(Layer):
    """On a model's `forward`: Ctrl-C in the code that leaves a mode would leave the mode on."""

    order = Order.SIGNALS

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        with uninterrupted():
            return self.inner(*args, **kwargs)


def stamp(grad: Any) -> tuple[int, int]:
    return id(grad), internals.version(grad)


def plain_arithmetic(grad: bool = False) -> ExitStack:
    """Keeps the caller's autocast and cast policy, if any, away from the optimizer's own maths."""
    stack = ExitStack()
    stack.enter_context(internals.disable_autocast())
    if not grad:
        stack.enter_context(torch.no_grad())
    return stack
