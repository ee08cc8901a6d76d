"""`scale_loss`: run one backward pass at a scale, and leave true gradients behind."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from halfstep.compat.apex.amp._amp_state import _amp_state, disable_casts
from halfstep.compat.apex.amp._optimizers import stash_of
from halfstep.compat.apex.amp._stash import Stash
from halfstep.compat.apex.amp.scaler import LossScaler
from halfstep.internals import is_view, outside_graphs
from halfstep.kernels import Kernels
from halfstep.weights.gradient_values import real_values, times, true_gradient


@contextmanager
@outside_graphs
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the scaled loss. On leaving, unscale, and mark the optimizers if it overflowed."""
    if "opt_properties" not in vars(_amp_state):
        raise RuntimeError(
            "amp.scale_loss needs `model, optimizer = amp.initialize(model, optimizer)` first."
        )
    listed = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    memory = _amp_state.memory
    with (
        nullcontext() if memory is None else memory.around_backward(loss, listed),
        _scaled(loss, listed, loss_id, delay_unscale, delay_overflow_check) as scaled,
    ):
        yield scaled


@contextmanager
def _scaled(
    loss: Tensor, listed: list[Any], loss_id: int, delay_unscale: bool, delay_overflow_check: bool
) -> Iterator[Tensor]:
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    count = len(_amp_state.loss_scalers)
    if not -count <= loss_id < count:
        raise IndexError(
            f"loss_id={loss_id}, but amp has {count} loss scalers. Raise num_losses in "
            "amp.initialize."
        )
    scaler = _amp_state.loss_scalers[loss_id]
    scale = scaler.loss_scale()
    found = list(map(stash_of, listed))
    stashes = list(dict.fromkeys(filter(None, found)))
    busy = any(stash.with_masters or stash.params_have_scaled_gradients for stash in stashes)
    if scale == 1 and not (scaler.dynamic or busy or _amp_state.opt_properties.master_weights):
        yield loss.float()
        return
    if None in found:
        raise RuntimeError(
            "An optimizer given to amp.scale_loss has not been through amp.initialize, so its "
            "gradients would stay scaled. Pass it to amp.initialize with the model."
        )
    scaled = loss.float() * scale
    with ScaledPass(stashes, scaler, delay_unscale) as backward:
        yield scaled
    if not (delay_unscale or delay_overflow_check) and backward.update_scaler():
        for stash in stashes:
            if not stash.already_patched:
                stash.already_patched, stash.overflow = True, (loss_id, scaler)


class ScaledPass:
    """A context in which `.grad` holds only gradients that carry the scaler's current scale."""

    def __init__(self, stashes: Sequence[Stash], scaler: LossScaler, delayed: bool) -> None:
        self._stashes, self._scaler, self._delayed = stashes, scaler, delayed
        self._scale = scaler.loss_scale()
        self._holders: dict[Tensor, list[Stash]] = {}  # a weight may be in several optimizers
        self._aside: dict[Tensor, Tensor | None] = {}
        self._squares: Tensor | None = None

    def __enter__(self) -> "ScaledPass":
        with disable_casts():
            for stash in self._stashes:
                if stash.lazy_init_called or not self._delayed:
                    stash.catch_up(thorough=True)
                if stash.spot_check is not None:
                    stash.spot_check.before_backward()
            for stash in self._stashes:
                for weight in stash.weights():
                    self._holders.setdefault(weight, []).append(stash)
            for weight in self._holders:
                self._make_room(weight)
        return self

    def _with_master(self, weight: Tensor) -> list[Stash]:
        return [stash for stash in self._holders[weight] if weight in stash.masters]

    def _make_room(self, weight: Tensor) -> None:
        piles = [s for s in self._holders[weight] if s.params_have_scaled_gradients]
        grad, stashes = weight.grad, self._with_master(weight)
        if stashes and not piles:
            # The sum is on the master. The old `.grad` returns only if this pass leaves none.
            summed = any(stash.sum_of(weight) is not None for stash in stashes)
            if not self._delayed:
                self._aside[weight] = grad if summed else None
            placeholder = self._delayed and summed and grad is not None
            weight.grad = torch.zeros_like(grad) if placeholder else None  # type: ignore[arg-type]
        elif self._delayed and not piles and all(s.already_patched for s in self._holders[weight]):
            weight.grad = None  # its step is skipped, and an old inf must not pass for a new one
        elif piles or self._delayed:
            carried = piles[0].gradient_scale if piles else 1.0
            if grad is not None and carried != self._scale:
                weight.grad = _times(grad, _factor(self._scale, carried)).to(grad.dtype)
        else:
            # A view may be DDP's bucket, which this pass will write to.
            self._aside[weight] = grad.clone() if grad is not None and is_view(grad) else grad
            weight.grad = None

    def __exit__(self, kind: Any, *error: Any) -> None:
        with disable_casts():
            if kind is None and not self._delayed:
                self._unscale()
            else:
                for weight, grad in self._aside.items():
                    weight.grad = grad
                for stash in self._stashes:
                    stash.gradient_scale = self._scale
                    stash.params_have_scaled_gradients |= self._delayed
                    for weight in stash.masters if self._delayed else ():
                        stash.note_gradient(weight)
        self._aside.clear()

    def _unscale(self) -> None:
        fresh = {weight: weight.grad for weight in self._holders if weight.grad is not None}
        inverse = _factor(1.0, self._scale)
        squares: dict[Tensor, Tensor] = {}
        if fresh:
            with torch.no_grad():
                sums = Kernels().sum_squares([real_values(grad) for grad in fresh.values()])
            squares = dict(zip(fresh, sums, strict=True))
            self._squares = sums if inverse.isfinite() else inverse
        for weight in self._holders:
            new, old = fresh.get(weight), self._aside.pop(weight, None)
            stashes = self._with_master(weight)
            if new is None:
                weight.grad = old
            elif not stashes:
                total = _plus(_times(new, inverse), old)
                in_place = new.layout is torch.strided and not total.requires_grad
                weight.grad = new.copy_(total) if in_place else total.to(new.dtype)
            else:
                for stash in stashes:
                    stash.set_sum(weight, _plus(_times(new, inverse), stash.sum_of(weight)))
                    stash.note_gradient(weight, squares[weight])
        for stash in self._stashes:
            stash.params_have_scaled_gradients = False

    def update_scaler(self) -> bool:
        """Returns whether the step must be skipped."""
        scaler = self._scaler
        scaler.clear_overflow_state()
        if scaler.dynamic and self._squares is not None:
            scaler._has_overflow = not self._squares.isfinite().all()
        with disable_casts():
            skip = scaler.update_scale()
        scaler._has_overflow = False
        return skip


def _factor(wanted: float, carried: float) -> Tensor:
    return (wanted / torch.tensor(carried, dtype=torch.float64, device="cpu")).float()


def _times(grad: Tensor, factor: Tensor) -> Tensor:
    return (times if grad.layout is torch.strided else true_gradient)(grad, factor, reuse=True)


def _plus(total: Tensor, earlier: Tensor | None) -> Tensor:
    if earlier is None:
        return total
    if total.layout is not torch.strided or total.requires_grad:
        return earlier.float() + total
    return total.add_(earlier)
