"""Know which gradients carry the loss scale, and take it off or put it on."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.internals import fsdp
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels
from halfstep.kernels.layout import is_dense
from halfstep.stepping.state import Phase, StepState, plain_arithmetic
from halfstep.tensors import HALF, overlapping
from halfstep.weights import slices
from halfstep.weights.fp32_sums import leaves_of
from halfstep.weights.gradient_values import inverse_of, times, true_gradient
from halfstep.weights.gradients import Gradients


class Unfinished(NamedTuple):
    """What a checkpoint holds of a step.

    Attributes:
        unscaled: Whether all the gradients are true ones, though the step has a `scale`.
        were_unscaled: The weights of the optimizers that a scaler has unscaled. Unless `unscaled`,
            their gradients are saved with the scale.
        is_scaling: Whether the run scales its losses, whether or not this step has begun to.
        zeros: The dtypes of further gradients, which an update has used and the loop would zero.
    """

    grads: Mapping[Tensor, Tensor]
    scale: Tensor | None
    unscaled: bool
    were_unscaled: Collection[Tensor]
    is_scaling: bool
    zeros: Mapping[Tensor, torch.dtype]


class Unscaling:
    """Moves a run's gradients between the phases of its step.

    Attributes:
        by_optimizer: Whether the loop unscales and steps through the scaler, as with torch's.
    """

    def __init__(self, current: StepState, gradients: Gradients) -> None:
        self._current, self._gradients = current, gradients
        self.by_optimizer = False

    def pending(self) -> list[Tensor]:
        """The weights with a gradient that no update has used."""
        return [w for w in self._gradients.present() if not self._current.spent.covers(w)]

    def check_origin(self, scaling: bool) -> None:
        """Under loss scaling, refuse gradients that do not carry the scale."""
        gradients = self._gradients
        if scaling:
            unexplained = self.pending() if self._current.phase is Phase.IDLE else ()
            if stray := gradients.nonzero(gradients.stray.union(unexplained)):
                raise RuntimeError(
                    f"The gradients of {errors.listing(sorted(stray), 3)} did not come from a "
                    "backward of this run, so they lack the loss scale, or carry another. Write "
                    "`run.backward(loss)`, or `scaler.scale(loss).backward()` with "
                    "`scaler = run.scaler` and outside any compiled function. Discard these with "
                    "zero_grad()."
                )
        gradients.stray.clear()

    def before_backward(self, loss: Tensor, sharded: bool) -> None:
        """Refuse to add scaled gradients to true ones that have yet to be used."""
        current, gradients = self._current, self._gradients
        current.spent.renew()
        if current.phase is Phase.UNSCALED:
            if gradients.nonzero(self.pending()):
                raise RuntimeError(
                    "run.backward() came after run.unscale(), and would add scaled gradients to "
                    "unscaled ones. Call run.unscale() after the step's last backward, or discard "
                    "the gradients with zero_grad()."
                )
            self.clear()
        waiting = current.unscaled.intersection(self.pending() if current.unscaled else ())
        if waiting:
            leaves, is_complete = leaves_of(loss)
            reached = waiting & leaves if is_complete and not sharded else waiting
            if names := gradients.nonzero(reached):
                raise RuntimeError(
                    f"This backward came after scaler.unscale_(), and would add scaled gradients "
                    f"to the unscaled ones of {errors.listing(sorted(names), 3)}. Unscale after "
                    "the last backward before the step, or discard them with zero_grad()."
                )
            waiting -= reached
        current.unscaled = waiting

    def note_overflows(self, weights: Sequence[Tensor], kernels: Kernels) -> None:
        """Before they are unscaled, since an edit may then hide one."""
        current = self._current
        if current.carried is not None and (scaled := self._scaled_among(weights)):
            with plain_arithmetic():
                squares = current.measure(scaled, kernels).squares
                current.overflows.update(zip(scaled, squares * 0, strict=True))

    def unscale(self, weights: Sequence[Tensor] | None = None) -> None:
        """All, or only these, whose gradients are true ones from now on, if assigned later too.

        Grad mode stays as it is: `create_graph` may have left a graph.
        """
        current, chosen = self._current, self._gradients.present() if weights is None else weights
        with uninterrupted():
            if current.carried is not None:
                factor = inverse_of(current.carried)
                self._multiply(self._scaled_among(chosen), factor, in_place=True)
                current.unscaled.update(weights or ())
            if weights is None and current.phase is not Phase.TORN:
                current.phase, current.unscaled = Phase.UNSCALED, set()
            for weight in chosen:
                if weight.grad is not None and weight.grad.dtype in HALF:
                    self._gradients.watched[weight].allow_any_gradient()

    def carry(self, scale: Tensor | None) -> None:
        """Have the pending gradients carry this scale, so that a backward can add to them."""
        current = self._current
        with uninterrupted():
            if scale is not None:
                factor = scale if current.carried is None else scale / current.carried
                if not (factor.is_cpu and factor == 1 and current.carried is not None):
                    self._multiply(self.pending(), factor, current.carried is not None)
            current.enter(Phase.ACCUMULATING, scale)

    def unfinished(self, in_force: Tensor | None) -> Unfinished:
        """`in_force`: the scaler's scale, if it is on."""
        current, gradients = self._current, self._gradients
        grads: dict[Tensor, Any] = {weight: weight.grad for weight in self.pending()}
        if current.phase is not Phase.IDLE:  # the step takes zeros that no backward has reached too
            spent = [weight for weight in gradients.present() if weight not in grads]
            grads |= {weight: weight.grad for weight in spent if not gradients.nonzero([weight])}
        scale, unscaled = current.scale, current.phase is Phase.UNSCALED
        some: Collection[Tensor] = ()
        if current.takes_assigned and not gradients.stray:
            scale = in_force if gradients.nonzero(grads) else None
        elif current.carried is not None and not current.unscaled.isdisjoint(grads):
            some, unscaled = current.unscaled, current.unscaled.issuperset(grads)
            true = () if unscaled else some.intersection(grads)
            grads |= {weight: times(grads[weight].detach(), current.carried) for weight in true}
        zeros = {w: w.grad.dtype for w in current.spent.to_be_zeroed() if w not in grads}  # type: ignore[union-attr]
        return Unfinished(grads, scale, unscaled, some, in_force is not None, zeros)

    def resume(self, step: Unfinished, in_force: Tensor | None) -> None:
        """Take up a step that was saved halfway, perhaps by a run in another precision."""
        self.clear()
        (grads, scale, unscaled, *_), scaling = step, in_force is not None
        factor = None if scale is None or scaling or unscaled else inverse_of(scale)
        for weight, saved in grads.items():
            grad, home = saved, self._gradients.watched[weight].home
            if grad.dtype is not weight.dtype or factor is not None:
                self._gradients.widen(weight)
                grad = true_gradient(grad, factor)
            weight.grad = grad.to(weight.device, copy=True)
            if factor is None and not (unscaled and scaling):
                self._gradients.resume_in_24_bits(weight)
            home.put_away()
            slices.hand_back(saved)
            home.put_away()
        if scaling and scale is None and not unscaled:  # else the next backward would be unscaled
            # Zeros, as `zero_grad` can leave, begin no step. Nor does what the saved run refused.
            if not step.is_scaling and self._gradients.nonzero(grads):
                self.carry(in_force)
        elif grads:
            scale = torch.ones(()) if scale is None else scale.clone()
            is_whole = unscaled and not (scaling and step.were_unscaled)
            phase = Phase.UNSCALED if is_whole else Phase.ACCUMULATING
            self._current.enter(phase, scale if scaling else None)
            if not unscaled:
                self.unscale(list(step.were_unscaled))
            elif not is_whole:
                self._current.unscaled.update(step.were_unscaled)
        self._resume_zeros(step.zeros)

    def _resume_zeros(self, zeros: Mapping[Tensor, torch.dtype]) -> None:
        """With a zero, a weight that the next step does not use still moves by its momentum."""
        for weight, dtype in zeros.items():
            is_wide = dtype is not weight.dtype and self._gradients.widen(weight)
            weight.grad = torch.zeros_like(weight, dtype=torch.float32 if is_wide else None)
            self._gradients.watched[weight].home.put_away()
        self._current.spent.add(zeros)
        self._current.spent.kept.update(dict.fromkeys(zeros, True))

    def clear(self) -> None:
        self._gradients.clear()
        self._current.spent.clear()
        self._current.enter(Phase.IDLE, None)

    def _scaled_among(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [w for w in weights if w.grad is not None and w not in self._current.unscaled]

    def _multiply(self, weights: Sequence[Tensor], factor: Tensor, in_place: bool) -> None:
        try:
            with self._gradients.stale.replacing(weights):
                self._gradients.multiply(weights, factor, _unshared(weights) if in_place else set())
        except BaseException:
            self._current.fail(Phase.SPOILED, "unscale")
            raise


def _unshared(weights: Sequence[Tensor]) -> set[Tensor]:
    """Those whose gradient may be written over. Autograd can leave two as views of one tensor."""
    grads: dict[Tensor, Any] = {weight: fsdp.local(weight.grad) for weight in weights}  # type: ignore[arg-type]
    views = {w: grad.detach() for w, grad in grads.items() if internals.has_own_memory(grad)}
    shared = overlapping(views.values())
    return {weight for weight, view in views.items() if view not in shared and is_dense(view)}
